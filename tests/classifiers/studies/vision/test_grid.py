"""Training keys as axes, and the choice on a validation split."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, open_alone
from toy_task import interrupted

import jaxbil
from jaxbil import ConfigError, StorageError, sweep
from jaxbil.classifiers.datasets.assemble import with_validation
from jaxbil.classifiers.studies.config import SHAPES, members
from jaxbil.classifiers.studies.images_page import _diverged_models
from jaxbil.classifiers.studies.vision import grid, grid_page, one_layer
from jaxbil.cli import main


def test_every_combination_is_a_member():
    config = jaxbil.VisionConfig(regimes="none,full", seeds=(1, 2), width=(8, 16), learning_rate=[0.1])
    config = config.replace(**{"regimes.full.noise": (0.1, 0.2), "regimes.full.learning_rate": (1, 2, 3)})
    table = pd.DataFrame(members(config, config.regimes, SHAPES))
    assert config.learning_rate == 0.1
    assert table["regime"].value_counts().to_dict() == {"none": 2 * 2, "full": 2 * 2 * 2 * 3}
    assert not table.duplicated().any()
    assert set(table.query("regime == 'none'")["learning_rate"]) == {0.1}
    assert grid.varied_axes(table) == ["noise", "learning_rate", "width"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["width=(8,8)"], "'width': give one or more values, each once"),
        (["learning_rate=(0.1,-1)"], "'learning_rate.1' should be greater than 0; got -1"),
        (["layers=1,2"], "'layers' should be a valid integer"),
        (["noise=0,0.5", "regimes=full"], "regimes has no effect since noise and weight_decay take their place"),
        (["noise=0,0.5", "regimes.full.weight_decay=2"], "regimes has no effect"),
        (["width=4,8", "batch_size=10000"], "only 9000 training examples beside the 1000 for validation"),
        (["epochs=1,3", "keep=2"], "keep lists epoch 2, but epochs is 1"),
        ([f"width={list(range(1, 200))}", f"epochs={list(range(1, 200))}"], "combinations"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(options, message, tmp_path, capsys):
    options = [f"--config.{option}" for option in options]
    assert main(["train", "--config", "vision.py:quick", *options, "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_challenge_task_has_no_axes():
    with pytest.raises(ConfigError, match="one value for each key of a regime"):
        jaxbil.ChallengeConfig(regimes={"a": jaxbil.Regime(noise=(0.0, 0.1))})


def test_validation_chooses_by_the_mean_over_seeds_and_never_a_setting_that_diverged():
    table = pd.DataFrame({"regime": "a", "width": np.repeat([1, 2, 3, 4], 2), "accuracy": [1, 1, 0, 0, 0, 0, 1, 1]})
    table["validation_accuracy"] = [0.95, 0.5, 0.8, 0.8, np.nan, 0.99, 0.1, 0.1]
    table["diverged"] = table["validation_accuracy"].isna()
    assert grid.pictured_models(table) == [5, 6, 0, 2]
    assert grid.pictured_models(table.drop(columns="validation_accuracy")) == [0, 2, 5, 6]


def test_of_many_settings_the_best_are_pictured_with_each_regimes_own():
    table = pd.DataFrame({"regime": ["poor"] * 2 + ["good"] * 10, "width": range(12), "diverged": False})
    assert grid.pictured_models(table.assign(validation_r2=range(12))) == [1, *range(5, 12)]


def test_no_copy_of_a_training_example_is_validated_on():
    images = np.random.default_rng(0).random((60, 8, 8)).repeat(2, 0)
    labels = np.arange(120) // 2 % 3
    data = jaxbil.load_dataset({"x_train": images, "y_train": labels, "x_test": images, "y_test": labels})
    split = with_validation(data, 0.1)
    assert (len(split.train.y), np.bincount(split.validation.y).tolist()) == (108, [4, 4, 4])
    assert not {row.tobytes() for row in split.train.x} & {row.tobytes() for row in split.validation.x}


@pytest.fixture
def measured(monkeypatch):
    """How many models each run decomposes, and how many pairs it compares."""
    counts = []
    for name in ("_measured", "_class_cosines"):
        real = getattr(one_layer, name)
        monkeypatch.setattr(
            one_layer, name, lambda models, new, *rest, real=real: counts.append(len(new)) or real(models, new, *rest)
        )
    return counts


@pytest.mark.slow
@pytest.mark.browser
def test_a_grid_leads_with_its_choice_and_grows(tiny_config, measured, trained_members, browser, tmp_path):
    config = tiny_config.replace(regimes=list(jaxbil.VisionConfig().regimes), weight_decay=(0.0, 1.0), epochs=(1, 4))
    first = jaxbil.run_experiment(config, tmp_path / "run")
    table = first.table
    data = with_validation(jaxbil.load_dataset(config.dataset), 0.1)
    for row in table.itertuples():
        model = first.model(seed=row.seed, weight_decay=row.weight_decay, epochs=row.epochs)
        right = np.asarray(model(data.validation.x)).argmax(1) == data.validation.y
        assert row.validation_accuracy == pytest.approx(right.mean())
    assert first.results["data"]["train_examples"] == len(data.train.y)
    means = table.groupby(["weight_decay", "epochs"])["validation_accuracy"].transform("mean")
    assert means[table["chosen"]].tolist() == [means.max()]

    trained_members.clear()
    grown = jaxbil.run_experiment(config.replace(width=(3, 8)), tmp_path / "run")
    assert (measured, sum(trained_members)) == ([8, 4, 8, 4], 4 * (1 + 4))
    old = grown.table.query("width == 8").reset_index(drop=True)
    pd.testing.assert_frame_equal(old.drop(columns="chosen"), table.drop(columns="chosen"), check_exact=True)
    narrow = grown.table.index[grown.table["width"] == 3]
    assert np.isnan(grown.analysis["values_input"][narrow, :, 3:]).all()
    assert grown.analysis["truncation_input"][narrow, -1] == pytest.approx(grown.table["accuracy"][narrow])

    chosen = grown.table[grown.table["chosen"]].iloc[0]
    name = f"weight decay {chosen.weight_decay:g}, width {chosen.width}, epochs {chosen.epochs}"
    page, trouble = open_alone(browser, grown, tmp_path)
    assert f"Of 8 settings, “{name}” is chosen" in page.inner_text("header")
    assert f"In regime “{name}”" in page.inner_text("header")
    assert page.locator("h2").first.inner_text() == "The grid"
    assert trouble == []

    with pytest.raises(StorageError, match=r"epochs is \[1, 4\] there and 4 here"):
        jaxbil.run_experiment(config.replace(width=(3, 8), epochs=4), tmp_path / "run")


def test_the_figure_puts_each_setting_in_its_cell():
    runs = jaxbil.load_runs(FIXTURES / "format-1" / "runs" / "table")
    runs.table = pd.DataFrame({"regime": "a", "width": [4, 4, 4, 2, 2, 2], "learning_rate": [3, 1, 2] * 2})
    runs.table["validation_accuracy"] = runs.table.eval("(width + learning_rate / 10) / 10")
    runs.table["diverged"] = False
    [panel] = grid_page.sections(runs)[0].parts[0].figure.axes
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("Learning rate", "Width")
    np.testing.assert_allclose(panel.images[0].get_array(), [[21, 22, 23], [41, 42, 43]])
    assert panel.patches[0].get_xy() == (1.5, 0.5)


@pytest.mark.slow
def test_a_run_without_validation_grows_into_a_grid_that_chooses_nothing(tiny_config, tiny_run, measured, tmp_path):
    folder = shutil.copytree(tiny_run.path, tmp_path / "run")
    grown = jaxbil.run_experiment(tiny_config.replace(learning_rate=(0.01, 0.02)), folder)
    assert measured == [4, 2]
    assert grown.table.query("learning_rate == 0.02")["accuracy"].tolist() == tiny_run.table["accuracy"].tolist()
    assert "chosen" not in grown.table
    assert "no validation split, so it chooses none of its 4 settings" in (folder / "report.html").read_text()
    assert {claim["verdict"] for claim in grown.results["claims"]} == {"not tested"}


@pytest.mark.slow
def test_a_run_and_its_unfinished_replacement_each_keep_their_own_split(tiny_config, tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run.path, tmp_path / "run")
    with_axis = tiny_config.replace(regimes="none", learning_rate=(0.01, 0.02))
    with interrupted():
        jaxbil.run_experiment(with_axis, folder, overwrite=True)
    assert jaxbil.run_experiment(tiny_config, folder).results == tiny_run.results
    replaced = jaxbil.run_experiment(with_axis, folder)
    assert (replaced.config["validation"], replaced.results["resumed_from_step"] > 0) == (0.1, True)


def test_a_tie_is_not_told_as_a_win():
    runs = jaxbil.load_runs(FIXTURES / "format-1" / "runs" / "table")
    runs.results["data"]["validation_examples"] = 10
    runs.table = pd.DataFrame({"regime": list("abc"), "validation_accuracy": [0.5, 0.5, 0.4], "diverged": False})
    assert "“b” is chosen" in grid_page.choice(runs)[0]
    assert "It is tied with “a”" in grid_page.choice(runs)[0]


def test_a_value_under_which_every_model_diverged_is_named_once():
    table = pd.DataFrame(sweep.grid(seed=[1, 2], learning_rate=[0.1, 3.0], width=[8, 16]))
    table["diverged"] = table.eval("learning_rate == 3 or (seed == 2 and width == 8)")
    assert _diverged_models(table) == ["all 4 models with learning_rate 3.0", "seed 2, learning_rate 0.1, width 8"]
