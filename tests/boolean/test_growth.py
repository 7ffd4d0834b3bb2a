import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES

import jaxbil
from jaxbil.boolean.study import problems

pytestmark = pytest.mark.slow

TINY = {"seeds": (0, 1), "clauses": 2, "inputs": 8, "hidden": 4, "examples": 320, "epochs": 2}


def stored(name, tmp_path):
    return shutil.copytree(FIXTURES / "format-1" / name, tmp_path / "run")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_weights(weights, expected):
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        np.testing.assert_array_equal(weight, expected[name])


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    config = jaxbil.load_config("boolean.py:balance", **TINY, positives=0.5)
    return config, jaxbil.run_experiment(config, tmp_path_factory.mktemp("first"))


def test_more_seeds_and_values_train_only_the_new_nets(first, tmp_path):
    config, before = first
    folder = shutil.copytree(before.path, tmp_path / "run")
    checkpoints = files(folder / "checkpoint")
    after = jaxbil.run_experiment(config.replace(seeds=(2, 1, 0), model=("bilinear", "relu")), folder)

    assert [cohort["places"] for cohort in after.results["cohorts"]] == [[5, 4], [0, 1, 2, 3]]
    assert checkpoints.items() <= files(folder / "checkpoint").items()
    for row in before.results["runs"]:
        (grown_row,) = (new for new in after.results["runs"] if (new["model"], new["seed"]) == ("relu", row["seed"]))
        assert row.items() <= grown_row.items()
        assert_same_weights(after.weights(model="relu", seed=row["seed"]), before.weights(seed=row["seed"]))
    assert isinstance(after.model(model="bilinear", seed=2), jaxbil.BilinearMLP)
    assert isinstance(after.model(model="relu", seed=2), jaxbil.BooleanNet)


@pytest.mark.parametrize(
    "change", [{"seeds": (1, 2)}, {"hidden": 8}, {"epochs": 3}, {"wide_biases": True}, {"track_emergence": True}]
)
def test_any_other_change_is_refused(first, change):
    config, runs = first
    before = files(runs.path)
    with pytest.raises(jaxbil.StorageError, match=f"another config .{next(iter(change))} is"):
        jaxbil.run_experiment(config.replace(**change), runs.path)
    assert files(runs.path) == before


def test_an_interrupted_run_of_format_1_resumes_and_then_grows(tmp_path):
    folder = stored("boolean-interrupted", tmp_path)
    config = jaxbil.load_config("boolean.py:emergence", **TINY)
    resumed = jaxbil.run_experiment(config, folder)
    assert resumed.results["resumed_from_step"] == 1
    # Where the code that wrote the fixture ends without an interruption.
    assert resumed.history(seed=1)["valid_loss"].iloc[-1] == pytest.approx(0.6859076, abs=1e-5)
    weights = resumed.weights(seed=1)
    emergence = resumed.tables["emergence"]

    grown = jaxbil.run_experiment(config.replace(seeds=(0, 1, 2)), folder)
    assert [cohort["places"] for cohort in grown.results["cohorts"]] == [[0, 1], [2]]
    assert grown.results["runs"][:2] == resumed.results["runs"]
    assert_same_weights(grown.weights(seed=1), weights)
    pd.testing.assert_frame_equal(grown.tables["emergence"].query("seed < 2"), emergence, check_exact=True)
    assert {"shown", "net0/w1", "formulas0", "start/w1", "table/emergence/epoch"} <= grown.analysis.keys()


def stored_config(folder):
    values = json.loads((folder / "config.json").read_text())
    return jaxbil.BooleanConfig(**{key: values[key] for key in values.keys() & jaxbil.BooleanConfig.model_fields})


def test_a_finished_run_of_format_1_stays_as_it_is_and_then_grows(tmp_path):
    folder = stored("runs/boolean", tmp_path)
    config = stored_config(folder)
    results = (folder / "results.json").read_bytes()
    weights = jaxbil.run_experiment(config, folder).weights(seed=0)
    assert (folder / "results.json").read_bytes() == results

    grown = jaxbil.run_experiment(config.replace(seeds=(0, 1)), folder)
    assert [cohort["places"] for cohort in grown.results["cohorts"]] == [[0], [1]]
    assert_same_weights(grown.weights(seed=0), weights)


@pytest.mark.parametrize("name", ["boolean-interrupted", "runs/boolean"])
def test_data_that_is_sampled_otherwise_is_refused(name, tmp_path, monkeypatch):
    folder = stored(name, tmp_path)
    before = files(folder)
    monkeypatch.setitem(problems._STREAMS, "train", 99)
    with pytest.raises(jaxbil.StorageError, match="other members, data"):
        jaxbil.run_experiment(stored_config(folder).replace(seeds=(0, 1, 2)), folder)
    assert files(folder) == before
