"""Files that released versions wrote must keep opening. Never regenerate the fixtures."""

import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, contents
from numpy.testing import assert_allclose, assert_array_equal
from toy_task import toy_task, train
from toy_transformer import TOKENS, reference

import jaxbil
from jaxbil import sweep
from jaxbil.cli import main
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.storage.stage import Stage
from jaxbil.storage.store import FORMAT_VERSION
from jaxbil.study.registry import STUDIES, config_class


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "format-1")


def config_of(runs, stored):
    settings = {key: value for key, value in runs.config.items() if key in jaxbil.VisionConfig.model_fields}
    return jaxbil.VisionConfig(**settings).replace(dataset=stored / "images")


def train_toy(path, seeds):
    members = sweep.grid(seed=seeds, noise=[0.2], rate=[0.05], width=[2, 3])
    with sweep.claim(path, {"task": "toy"}) as folder:
        return train(
            members, lambda width: dataclasses.replace(toy_task(width), keep=[0, 2]), shapes=["width"], folder=folder
        )


def test_a_finished_run_opens_and_reports(stored):
    runs, (x, y) = jaxbil.load_runs(stored / "finished"), jaxbil.load_dataset(stored / "images").test
    for row in runs.table.itertuples():
        model = runs.model(seed=row.seed)
        assert np.mean(np.asarray(model(x)).argmax(1) == y) == row.accuracy
        rank = jaxbil.effective_rank(jaxbil.decompose(model.interaction())).mean()
        assert float(rank) == pytest.approx(row.effective_rank_input, rel=1e-3)
    assert main(["report", str(runs.path)]) == 0


@pytest.mark.both_stacks
def test_an_interrupted_run_resumes_to_the_same_weights(stored):
    finished = jaxbil.load_runs(stored / "finished")
    resumed = jaxbil.run_experiment(config_of(finished, stored), stored / "interrupted")
    assert resumed.results["resumed_from_step"] == 6
    for name, weight in finished.model(seed=2).weights().items():
        assert_allclose(resumed.model(seed=2).weights()[name], weight, atol=1e-4)


def test_a_finished_run_is_known_as_finished_and_grows(stored, trained_members):
    old = jaxbil.load_runs(stored / "finished")
    config = config_of(old, stored)
    assert jaxbil.run_experiment(config, old.path).results == old.results
    grown = jaxbil.run_experiment(config.replace(seeds=(0, *config.seeds)), old.path)
    assert (sum(trained_members), len(grown)) == (config.epochs, len(old) + 1)
    for name, weight in old.weights(seed=2).items():
        assert_array_equal(grown.weights(seed=2)[name], weight)


@pytest.mark.slow
def test_a_run_whose_members_name_no_width_grows_by_widths(stored, trained_members):
    old = jaxbil.load_runs(stored / "finished")
    config, weights = config_of(old, stored), old.weights(seed=2)
    for widths in ((2, config.width), (2, 3, config.width)):
        grown = jaxbil.run_experiment(config.replace(width=widths), old.path)
    assert sum(trained_members) == 2 * len(old) * config.epochs
    assert [member["width"] for member in grown.snapshot.members] == grown.table["width"].tolist()
    assert_array_equal(grown.weights(seed=2, width=config.width)["embed.weight"], weights["embed.weight"])


def test_a_users_own_sweep_opens_resumes_and_grows(stored):
    old = jaxbil.load_runs(stored / "own-sweep")
    assert main(["report", str(old.path)]) == 0
    assert old.kept(seed=1, width=3)["w"].shape == (2, 5, 3)
    resumed = train_toy(stored / "own-interrupted", [0, 1, 2])
    assert resumed.resumed_from_step == 4
    assert_allclose(resumed.weights(3)["w"], old.weights(seed=1, width=3)["w"], atol=1e-5)
    assert_array_equal(train_toy(old.path, [0, 1, 2]).weights(3)["w"], old.weights(seed=1, width=3)["w"])


def test_kept_epochs_that_format_1_lacks_come_from_the_task(stored):
    def to_model(weights):
        return jaxbil.Interaction(weights["w"].T, weights["w"].T, np.ones((1, weights["w"].shape[1])))

    with pytest.raises(jaxbil.StorageError, match=r"format 1.*Repeat its call of sweep\.train"):
        jaxbil.spectra_over_training(jaxbil.load_runs(stored / "own-sweep"), to_model)
    repeated = train_toy(stored / "own-sweep", [0, 1])
    assert repeated.resumed_from_step == repeated.step
    assert jaxbil.spectra_over_training(repeated, to_model, where={"seed": 0}).models["epoch"].tolist() == [0, 2, 4] * 2


def test_weights_that_format_1_saved_under_brackets_are_recovered():
    recovered, twin = (jaxbil.load_runs(FIXTURES / "format-1" / name) for name in ("saved-under-brackets", "own-sweep"))
    assert not list(recovered.path.glob("checkpoint/*/arrays/manifest.ocdbt"))
    assert_array_equal(recovered.weights(seed=1, width=3)["w"], twin.weights(seed=1, width=3)["w"])


@pytest.mark.both_stacks
def test_converted_models_open(stored):
    lm = jaxbil.load_transformer(stored / "transformer")
    assert_allclose(lm(TOKENS[0]), reference(lm.weights(), TOKENS[0])[0], atol=1e-4)
    assert lm.tokenizer("a b")["input_ids"] == [1, 3, 4, 2]
    expected = np.load(stored / "expected.npz")
    assert_allclose(jaxbil.load_sae(stored / "sae")(expected["sae_x"]), expected["sae_y"], atol=1e-4)
    assert_allclose(jaxbil.load_classifier(stored / "classifier")(expected["images"]), expected["logits"], atol=1e-4)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format-*/runs/*")), ids=lambda path: f"{path.parts[-3]}-{path.name}"
)
def test_a_run_of_each_kind_opens_and_reports(path, tmp_path):
    run = shutil.copytree(path, tmp_path / "run")
    assert main(["report", str(run)]) == 0
    runs = jaxbil.load_runs(run)
    assert len(pd.read_csv(run / "runs.csv")) == len(runs)
    row = runs.table.iloc[-1]
    if path.name in ("circuits", "tokens"):
        features = pd.read_csv(run / "features.csv")
        assert features["r_rank_2"].mean() == pytest.approx(row["mean_r_rank_2"])
        assert_allclose(features["strength"], np.abs(runs.analysis["values"][:, :2]).sum(1), rtol=1e-5)
        return
    if path.name == "quadratic":
        assert pd.read_csv(run / "layers.csv")["unexplained"].item() == pytest.approx(0.0733, abs=1e-4)
        return
    if path.name == "attribution":
        assert pd.read_csv(run / "units.csv")["share"][:2].tolist() == pytest.approx([0.75, 0.25])
        assert 'id="neuron-1-4"' in (run / "report.html").read_text()
        return
    if path.name == "grokking":
        spectra = jaxbil.spectra_over_training(runs)
        assert_allclose(spectra.outputs, runs.tables["spectra_outputs"], atol=1e-3)
        return
    model = runs.model(**row[row.index.intersection(["regime", "seed", "source", "variant"])])
    if path.name == "language":
        assert runs.history()["valid_loss"].iloc[-1] == pytest.approx(row["loss"], abs=0.1)
        assert float(model.loss(model.tokenizer("The cake was very good. :)")["input_ids"])) < 2 * row["loss"]
        assert jaxbil.load_sae(run / "models" / "seed-0" / "sae-out").config.point == "mlp-out"
    elif path.name == "boolean":
        assert (
            jaxbil.recover_formula(model)
            == jaxbil.Formula.parse(row["recovered"])
            == jaxbil.Formula.parse("x0 & x1 | ~x2")
        )
    elif path.name in ("table", "transfer", "challenge"):  # their inputs or labels are not those of the images
        assert np.isfinite(jaxbil.frobenius_norm(model.interaction())).all()
    else:
        x, y = jaxbil.load_dataset(path.parents[1] / "images").test
        assert np.mean(np.asarray(model(x)).argmax(1) == y) == pytest.approx(row["accuracy"])


def test_every_study_has_a_fixture_of_the_present_format():
    stored = {jaxbil.load_runs(path).results["experiment"] for path in FIXTURES.glob(f"format-{FORMAT_VERSION}/runs/*")}
    assert stored == set(STUDIES)


def repeat(run):
    """Measures a stored run again, with the stages that it has."""
    stored = jaxbil.load_runs(run)
    assert stored.analysis  # which is read on first use
    kind = config_class(stored.results["experiment"])
    (run / "results.json").unlink()
    config = kind(**{key: value for key, value in stored.config.items() if key in kind.model_fields})
    return stored, jaxbil.run_experiment(config, run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["noise", "sizes", "challenge", "masks", "cp", "boolean", "classifier", "deep"])
def test_a_run_of_format_2_is_measured_again_under_its_stored_names(name, stored, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2", stored.with_name("format-2")))
    old, new = repeat(Path("runs", name))
    assert new.results["resumed_from_step"] == old.results["steps"]
    assert new.analysis.keys() >= {name for name in old.analysis if not name.startswith("table/")}
    assert new.tables.keys() >= old.tables.keys()
    assert set(new.table) >= set(old.table)
    assert_allclose(new.table["accuracy"], old.table["accuracy"])


# The stages that each stored run lacks.
LACKING = {
    "features": {"size-limits", "scored-profiles-0"},
    "tokens": {"fit-activations", "outputs"},
    "trained-saes": {"scored-profiles-0"},
    "language": {"seed-0"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LACKING)
def test_every_stage_of_a_circuit_analysis_is_found_under_its_stored_name(name, stored, monkeypatch):
    shutil.unpack_archive(FIXTURES / "format-2" / "with-stages.tar.xz", stored.with_name("format-2"), filter="data")
    monkeypatch.chdir(stored.with_name("format-2"))
    stages = Path(name, "checkpoint")
    before = contents(stages)
    old, new = repeat(Path(name))
    added = {path.relative_to(stages).parts[0] for path in contents(stages).keys() - before.keys()}
    assert before.items() <= contents(stages).items()
    assert {re.sub("-[0-9a-f]{16}$", "", stage) for stage in added} == LACKING[name]
    assert new.analysis.keys() >= old.analysis.keys()
    if name != "tokens":  # whose direction and positions have changed, so that only the fit is reused
        assert_array_equal(new.tables["features"]["r_rank_2"], old.tables["features"]["r_rank_2"])


def without(archive, *names):
    arrays = dict(np.load(archive))
    np.savez(archive, **{name: array for name, array in arrays.items() if not name.startswith(names)})


def test_an_optional_part_is_absent_only_if_all_of_it_is(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1" / "circuit-stages" / "finished", tmp_path / "run")
    whole = jaxbil.load_runs(run).record(CircuitAnalysis)
    assert whole.contexts_in is not None and whole.profiles is None and whole.token_count is None
    without(run / "analysis.npz", "contexts_in_values")
    with pytest.raises(jaxbil.StorageError, match="is damaged: it lacks 'contexts_in_values'"):
        jaxbil.load_runs(run).record(CircuitAnalysis)
    without(run / "analysis.npz", "contexts_in_tokens")
    assert jaxbil.load_runs(run).record(CircuitAnalysis).contexts_in is None


def test_a_stage_that_lacks_a_field_is_computed_again(tmp_path):
    @dataclasses.dataclass
    class Part:
        old: np.ndarray
        renamed: np.ndarray
        added: np.ndarray | None = None

    @dataclasses.dataclass
    class Whole:
        part: Part | None

    stage = Stage(tmp_path / "stage")
    stage.save_record({"part_old": np.ones(1), "part_before_the_rename": np.ones(1)})
    assert stage.once(Whole, lambda: Whole(Part(np.ones(1), np.full(1, 2.0)))).part.renamed == 2
    part = stage.latest_record(Whole)[1].part
    assert (part.renamed, part.added) == (2, None)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda text: text.replace("own_sweep", "own"), "_jaxbil is incomplete"),
        ("config.json", lambda text: "[" * 10**5, "nested too deeply"),
        ("results.json", lambda text: "[" + "{}," * 2_000_000 + "{}]", "6,000,000 values"),
    ],
)
def test_damaged_json_is_named(file, damage, message, tmp_path):
    run = shutil.copytree(FIXTURES / "format-2" / "runs" / "quadratic", tmp_path / "run")
    (run / file).write_text(damage((run / file).read_text()))
    with pytest.raises(jaxbil.StorageError, match=message):
        jaxbil.load_runs(run)


def test_an_archive_that_unpacks_to_far_more_than_its_size_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxbil.study.runs._MOST_INFLATION", 10**5)
    run = shutil.copytree(FIXTURES / "format-2" / "runs" / "quadratic", tmp_path / "run")
    np.savez(run / "analysis.npz", zeros=np.zeros(10**5))
    assert jaxbil.load_runs(run).analysis["zeros"].size == 10**5
    np.savez_compressed(run / "analysis.npz", zeros=np.zeros(10**5))
    with pytest.raises(jaxbil.StorageError, match="unpacks to 800.1 kB"):
        jaxbil.load_runs(run).record(CircuitAnalysis)
