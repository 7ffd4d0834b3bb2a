import dataclasses
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, contents
from numpy.testing import assert_allclose, assert_array_equal
from planted import stories
from toy_transformer import TOKENS, reference, write_tokenizer
from transformers import PreTrainedTokenizerFast

import jaxbil
from jaxbil import plots, sweep
from jaxbil.cli import main
from jaxbil.language.circuits.eigenpairs import stored_spectrum
from jaxbil.language.circuits.pages.compare import comparison_page
from jaxbil.language.saes.training import SAETrainer
from jaxbil.language.training import negation, study, task, twins
from jaxbil.language.training.inputs import unigram_loss
from jaxbil.language.training.page import make_page

MLPS = ("bilinear", "swiglu", "gelu")
TOY = jaxbil.LanguageConfig(layers=2, width=8, heads=2, context=12, batch_size=2)


def toy_twin(mlp):
    shape = task.architecture(TOY, 20, mlp)
    return shape, task.make_task(TOY, shape, rows=8)


def first_weights(mlp):
    return toy_twin(mlp)[1].init(jax.random.key(3), {})


@pytest.mark.parametrize(
    ("mlp", "options"), [("bilinear", {}), ("swiglu", {"gate": "silu"}), ("gelu", {"gate": "gelu", "bilinear": False})]
)
def test_a_twin_matches_float64_also_when_exported(mlp, options, tmp_path):
    weights = {name: 2 * array for name, array in first_weights(mlp).items()}
    write_tokenizer(tmp_path)
    lm = task.build(toy_twin(mlp)[0], weights, PreTrainedTokenizerFast.from_pretrained(tmp_path))
    expected = reference(weights, TOKENS[0], **options)[0]
    assert_allclose(lm(TOKENS[0]), expected, atol=2e-5)
    exported = jaxbil.load_transformer(jaxbil.export_model(lm, tmp_path / "exported"))
    assert_allclose(exported(TOKENS[0]), expected, atol=2e-5)


def test_twins_have_one_size_and_start_from_the_weights_that_they_have_in_common():
    weights = {mlp: first_weights(mlp) for mlp in MLPS}
    for mlp in MLPS:
        size = sum(array.size for array in weights[mlp].values())
        assert size == task.weight_count(toy_twin(mlp)[0]) == 2 * 20 * 8 + 2 * (4 + 12) * 8**2
    for name, array in weights["bilinear"].items():
        assert_array_equal(weights["swiglu"][name], array)
        if ".mlp." not in name:
            assert_array_equal(weights["gelu"][name], array)


@pytest.mark.slow
def test_twins_of_one_seed_share_their_batches():
    def spelling_rows(mlp):
        """Each step is an epoch, whose loss spells out its rows."""
        return dataclasses.replace(
            toy_twin(mlp)[1],
            loss=lambda weights, tokens, hyper: 100.0 + 10 * tokens[0, 0] + tokens[1, 0],
            evaluate=lambda weights, data, hyper: {},
            epochs=4,
            parts=4,
        )

    rows = np.arange(8)[:, None]
    trained = sweep.train(
        spelling_rows, sweep.grid(mlp=["bilinear", "gelu"], seed=[0, 1]), (rows, rows), shapes=["mlp"]
    )
    batches = [trained.history(index)["loss"].tolist() for index in range(4)]
    assert batches[:2] == batches[2:]
    assert batches[0] != batches[1]


def test_the_baseline_counts_only_the_tokens_that_are_predicted():
    train, valid = np.array([[2, 0, 0], [2, 0, 1]]), np.array([[1, 0, 2]])
    assert unigram_loss(train, valid, 3) == pytest.approx(-np.log([4 / 7, 1 / 7]).mean())


def table_of(**losses):
    rows = [
        {"mlp": mlp, "seed": seed, "parameters": 1200, "loss": loss, "diverged": np.isnan(loss)}
        for mlp, by_seed in losses.items()
        for seed, loss in enumerate(by_seed)
    ]
    return pd.DataFrame(rows)


def test_differences_are_paired_and_set_against_the_seeds_spread():
    table = table_of(gelu=[2.5, 2.7, np.nan], bilinear=[2.0, 2.2, 3.0], swiglu=[1.9, 2.1, 2.9])
    cells = twins.loss_table(table, 6.0).set_index("MLP")
    assert cells["Difference from bilinear"].tolist() == ["0.5000 ± 0.0000", "", "-0.1000 ± 0.0000", ""]
    assert cells["Held-out loss"].tolist() == ["2.6000 ± 0.1414", "2.4000 ± 0.5292", "2.3000 ± 0.5292", "6.0000"]
    assert cells["Seeds"].tolist() == ["2", "3", "3", ""]
    gelu, swiglu = twins.verdicts(table)
    assert all(part in gelu for part in ("0.5000 nats a token higher", "2 of 2 seeds", "That exceeds", "0.1414"))
    assert all(part in swiglu for part in ("0.1000 nats a token lower", "3 of 3 seeds", "does not exceed", "0.5292"))


def test_no_verdict_rests_on_one_seed_or_on_a_twin_that_diverged():
    lost, gelu = twins.verdicts(table_of(bilinear=[np.nan], swiglu=[2.0], gelu=[2.5]))
    assert "both bilinear and SwiGLU, so they cannot be compared" in lost
    assert "higher than the SwiGLU twin's. One seed has no spread" in gelu


@pytest.mark.parametrize(
    ("mlp", "message"), [("bilinear,relu", "'bilinear', 'swiglu' or 'gelu'; got 'relu'"), ("gelu,gelu", "each once")]
)
def test_a_bad_mlp_is_named(mlp, message):
    with pytest.raises(jaxbil.ConfigError, match=message):
        jaxbil.LanguageConfig(mlp=mlp)


def test_too_little_text_for_a_fit_is_refused_before_training(tmp_path):
    config = jaxbil.load_config("language.py:quick", mlp="bilinear,gelu", width=128)
    with pytest.raises(jaxbil.DataError, match="Too little text for the fit.*lower width"):
        jaxbil.run_experiment(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run from before the key `mlp` existed, and its config."""
    shutil.unpack_archive(FIXTURES / "format-2" / "with-stages.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    runs = jaxbil.load_runs("language")
    keys = runs.config.keys() & jaxbil.LanguageConfig.model_fields
    return runs, jaxbil.LanguageConfig(**{key: runs.config[key] for key in keys})


@pytest.mark.slow
def test_a_stored_run_grows_by_twins_that_are_analysed_through_their_fit(stored, trained_members, monkeypatch):
    old, config = stored
    weights = old.weights()
    before = {**contents(old.path / "models"), **contents(old.path / "checkpoint")}
    assert jaxbil.run_experiment(config, old.path).results == old.results
    grown = jaxbil.run_experiment(config.replace(mlp=MLPS), old.path)
    assert grown.results["resumed_from_step"] == old.results["steps"] == grown.results["steps"] / 3
    assert {path: path.read_bytes() for path in before} == before
    jax.tree.map(assert_array_equal, grown.weights(mlp="bilinear"), weights)

    table = pd.read_csv(grown.path / "runs.csv", index_col="mlp")
    assert tuple(table.index) == MLPS
    assert table["loss"]["bilinear"] == pytest.approx(old.table["loss"][0])
    assert table["fit_tokens"].notna().tolist() == [False, True, True]
    assert [len(claim["values"]) for claim in grown.results["claims"][1:4]] == [1, 1, 1]
    assert pd.read_csv(grown.path / "twins-features.csv")["mlp"].unique().tolist() == list(MLPS)
    assert "quadratic fit to the MLP" not in str(page := make_page(grown))
    assert page.exhibit[0].rows["MLP"].tolist() == ["bilinear", "SwiGLU", "GELU", "unigram baseline"]
    assert len(plots.training_curves(grown).legends[0].texts) == 3
    with pytest.raises(jaxbil.InputError, match="Narrow it down by mlp"):
        grown.model(seed=0)

    lm = grown.model(mlp="gelu", seed=0)
    fit = jaxbil.fit_quadratic(lm, 0, negation.sentences(8000, 0)["text"].tolist())
    errors = fit.error(negation.held_out()["text"][: config.documents].tolist())
    assert table["fit_unexplained"]["gelu"] == pytest.approx(errors["unexplained"], rel=0.01)
    assert table["fit_unexplained_linear"]["gelu"] == pytest.approx(errors["unexplained_linear"], rel=0.01)
    saved = grown.path / "models" / "seed-0-gelu"
    form = jaxbil.Circuits(lm, 0, jaxbil.load_sae(saved / "sae-out"), fit=fit).form
    assert_allclose(stored_spectrum(grown, mlp="gelu").values, jaxbil.decompose(form, 2).values, atol=1e-4)

    assert main(["export", str(grown.path), "exported", "--where", "mlp=gelu", "seed=0"]) == 0
    assert_array_equal(jaxbil.load_transformer("exported")(TOKENS), lm(TOKENS))
    (grown.path.parent / "text.txt").write_text("\n".join(stories(200)))
    arguments = ["--layer", "0", "--sae-out", str(saved / "sae-out"), "--text", "text.txt", "--ablations", "0"]
    assert main(["circuits", str(saved / "transformer"), *arguments, "--out", "circuits"]) == 0

    trained_members.clear()
    monkeypatch.setattr(study, "validation_loss", lambda *_: pytest.fail("measured again"))
    monkeypatch.setattr("jaxbil.language.quadratic.fitting.sum_over_text", lambda *_: pytest.fail("fitted again"))
    turned = jaxbil.run_experiment(config.replace(mlp=MLPS[::-1]), old.path)
    assert not trained_members
    assert turned.results["runs"] == grown.results["runs"][::-1]
    assert turned.results["claims"] == grown.results["claims"]
    assert "of the GELU transformer of seed 0" in (page := make_page(turned)).subtitle
    assert "quadratic fit to the MLP" in str(page)


@pytest.mark.slow
def test_a_twin_that_diverges_loses_no_other(stored, monkeypatch):
    _, config = stored
    make_task = task.make_task

    def unstable_if_bilinear(config, shape, rows):
        sound = make_task(config, shape, rows)
        return sound if shape.gate else dataclasses.replace(sound, loss=lambda *given: np.nan * sound.loss(*given))

    monkeypatch.setattr(task, "make_task", unstable_if_bilinear)
    runs = jaxbil.run_experiment(config.replace(mlp="bilinear,gelu", explore=False), "run")
    assert runs.table["diverged"].tolist() == [True, False]
    assert runs.table["loss"][1] < runs.results["data"]["unigram_loss"]
    assert runs.results["claims"] == []
    assert "The bilinear transformer of seed 0 diverged" in make_page(runs).warnings[0]
    assert "the fit misses" in str(comparison_page({"twins": runs}, []))
    with pytest.raises(jaxbil.InputError, match=r"mlp 'bilinear', which diverged.*Choose from: \['gelu'\]"):
        stored_spectrum(runs, mlp="bilinear")

    jaxbil.run_experiment(config.replace(explore=False, mlp="swiglu"), "run", overwrite=True)
    assert [folder.name for folder in (runs.path / "models").iterdir()] == ["seed-0-swiglu"]


@pytest.mark.slow
def test_a_twin_whose_sae_diverges_keeps_its_loss_and_loses_no_other(stored, monkeypatch):
    old, config = stored
    train = SAETrainer.run

    def too_fast_if_gelu(trainer, lm, layer, text, stage, folder, **options):
        if "gelu" in folder.name:
            trainer = dataclasses.replace(trainer, settings=config.replace(sae_learning_rate=30.0))
        train(trainer, lm, layer, text, stage, folder, **options)

    monkeypatch.setattr(SAETrainer, "run", too_fast_if_gelu)
    runs = jaxbil.run_experiment(config.replace(mlp="gelu,bilinear"), old.path)
    assert not runs.table["diverged"].any()
    assert runs.table["features"].notna().tolist() == [False, True]
    assert runs.table["loss"][0] < runs.results["data"]["unigram_loss"]
    assert runs.model(mlp="gelu")(TOKENS).shape[:2] == TOKENS.shape
    assert not list(runs.path.rglob("activations"))
    page = make_page(runs)
    assert "An SAE of the GELU transformer of seed 0 diverged" in page.warnings[0]
    assert "of the bilinear transformer of seed 0" in page.subtitle
    assert page.exhibit[0].rows["Seeds"].tolist() == ["1", "1", ""]
    assert_array_equal(stored_spectrum(runs).values, runs.analysis["values"])
    with pytest.raises(jaxbil.InputError, match=r"or whose SAEs did. Choose from: \['bilinear'\]"):
        stored_spectrum(runs, mlp="gelu")

    again = jaxbil.run_experiment(config.replace(mlp="bilinear,gelu"), old.path)
    assert again.results["runs"] == runs.results["runs"][::-1]
    with pytest.raises(jaxbil.InputError, match="diverged.*Lower sae_learning_rate"):
        jaxbil.run_experiment(config.replace(mlp="gelu"), "alone")
