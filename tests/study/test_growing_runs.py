"""The same command with more seeds, regimes or grid values."""

import shutil

import pandas as pd
import pytest
from helpers import contents
from toy_task import interrupted

import jaxbil
from jaxbil import StorageError
from jaxbil.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run.path, tmp_path / "run")


def assert_same_models(old, new, keys):
    for where in old.table[keys].to_dict("records"):
        for name, weight in old.weights(**where).items():
            assert new.weights(**where)[name].tobytes() == weight.tobytes()


def test_more_seeds_and_regimes(tiny_config, tiny_run, copy, trained_members):
    assert main(["report", str(copy), "--figures", "svg"]) == 0
    (copy / "figures" / "mine.png").write_text("mine")
    opened_before = jaxbil.load_runs(copy)
    larger = tiny_config.replace(seeds=(0, 1, 2), regimes=["none", "wd", "full"])
    grown = jaxbil.run_experiment(larger, copy)

    assert sum(trained_members) == (9 - 4) * tiny_config.epochs
    assert grown.table[["regime", "seed"]].values.tolist() == [[r, s] for r in larger.regimes for s in larger.seeds]
    assert_same_models(opened_before, grown, ["regime", "seed"])
    old_rows = grown.table.query("seed > 0 and regime != 'wd'").reset_index(drop=True)
    means_over_other_seeds = [
        "seed_similarity",
        "seed_similarity_control",
        "model_similarity",
        "model_similarity_control",
    ]
    unaffected = old_rows.columns.drop(means_over_other_seeds)
    pd.testing.assert_frame_equal(old_rows[unaffected], tiny_run.table[unaffected], check_exact=True)
    assert (old_rows[means_over_other_seeds] != tiny_run.table[means_over_other_seeds]).all(axis=None)

    assert len(pd.read_csv(copy / "runs.csv")) == 9
    assert (copy / "figures" / "eigenvectors_1_wd.svg").exists()
    assert [path.stem for path in copy.glob("figures/eigenvectors*full.png")] == ["eigenvectors_2_full"]
    assert (copy / "figures" / "mine.png").read_text() == "mine"
    before = contents(copy)
    jaxbil.run_experiment(larger, copy)
    assert contents(copy) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": (1, 3)}, r"seeds is \[1, 2\] there and \[1, 3\] here"),
        ({"regimes": ["full", "wd"]}, "regimes.none is"),
        ({"seeds": (1, 2, 3), "regimes.full.noise": 0.4}, r"\(regimes.full.noise is 0.5 there and 0.4 here\)"),
        ({"seeds": (1, 2, 3), "epochs": 7}, r"\(epochs is 6 there and 7 here\)"),
    ],
)
def test_a_change_to_finished_numbers_is_refused(change, message, tiny_config, copy):
    before = contents(copy)
    with pytest.raises(StorageError, match=message):
        jaxbil.run_experiment(tiny_config.replace(**change), copy)
    assert contents(copy) == before


def test_a_run_stays_finished_until_it_has_grown(tiny_config, tiny_run, copy):
    larger = tiny_config.replace(seeds=(1, 2, 3))
    with interrupted():
        jaxbil.run_experiment(larger, copy)
    assert jaxbil.run_experiment(tiny_config, copy).results == tiny_run.results
    grown = jaxbil.run_experiment(larger, copy)
    assert grown.results["resumed_from_step"] == tiny_run.results["steps"] + 6
    assert_same_models(tiny_run, grown, ["regime", "seed"])


def test_a_run_whose_weights_were_deleted_does_not_grow(tiny_config, copy):
    shutil.rmtree(copy / "checkpoint")
    with pytest.raises(StorageError, match="cannot grow"):
        jaxbil.run_experiment(tiny_config.replace(seeds=(1, 2, 3)), copy)


def test_overwrite_keeps_the_users_own_figures(tiny_config, copy):
    (copy / "figures" / "mine.png").write_text("mine")
    jaxbil.run_experiment(tiny_config.replace(regimes="none"), copy, overwrite=True)
    assert (copy / "figures" / "mine.png").read_text() == "mine"
    assert not list(copy.glob("figures/*full*"))


def test_figures_are_told_apart_without_the_list_that_format_1_lacks(tiny_config, copy):
    (copy / ".views.json").unlink()
    (copy / "figures" / "mine.png").write_bytes(b"\x89PNG")
    jaxbil.run_experiment(tiny_config.replace(regimes="none"), copy, overwrite=True)
    assert (copy / "figures" / "mine.png").read_bytes() == b"\x89PNG"
    assert not list(copy.glob("figures/*full*"))


def test_finished_weights_that_cannot_be_read_are_not_trained_again(tiny_config, tiny_run, copy):
    (copy / "checkpoint" / str(tiny_run.results["steps"]) / "checkpoint.json").write_text("")
    before = contents(copy)
    with pytest.raises(StorageError, match="cannot grow.*delete the run's results.json"):
        jaxbil.run_experiment(tiny_config.replace(seeds=(1, 2, 3)), copy)
    assert contents(copy) == before


def test_a_growth_that_was_never_measured_can_be_given_up(tiny_config, copy, monkeypatch):
    monkeypatch.setattr("jaxbil.classifiers.studies.vision.study.measure_sweep", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxbil.run_experiment(tiny_config.replace(seeds=(1, 2, 3)), copy)
    with pytest.raises(StorageError, match="give them up by deleting .*added-1"):
        jaxbil.run_experiment(tiny_config.replace(seeds=(1, 2, 4)), copy)


def test_the_users_own_pdf_is_not_replaced(copy, capsys):
    (copy / "figures" / "spectra.pdf").write_text("mine")
    assert main(["report", str(copy), "--figures", "pdf"]) == 2
    assert "did not write" in capsys.readouterr().err
    assert (copy / "figures" / "spectra.pdf").read_text() == "mine"


def test_a_config_key_named_outputs_names_no_files(tiny_config, tmp_path):
    class WithOutputs(jaxbil.VisionConfig):
        outputs: tuple[str, ...] = ("paper",)

    (tmp_path / "paper").write_text("mine")
    for _ in range(2):
        jaxbil.run_experiment(WithOutputs(**tiny_config.model_dump()), tmp_path, overwrite=True)
    assert (tmp_path / "paper").read_text() == "mine"
