"""A sweep of the user's own task is a run like any other."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import contents, open_alone
from numpy.testing import assert_allclose, assert_array_equal
from toy_task import interrupted, toy_task, train

import jaxbil
from jaxbil import plots, sweep
from jaxbil.cli import main

# The names of settings and of the config's keys are the user's to choose.
LABEL = "=<b>$x$</b>"
MEMBERS = sweep.grid(error=[LABEL], rate=[0.01, 0.05, 1e4], seed=[0, 1], noise=[0.2])
CONFIG = {"experiment": "mine", "outputs": ["notes.txt"], "finished": "never"}


def run(path, **options):
    with sweep.claim(path, CONFIG, **options) as folder:
        return train(MEMBERS, dataclasses.replace(toy_task(), keep=[0, 2]), folder=folder)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("own")
    return path, run(path)


@pytest.fixture
def copy(stored, tmp_path):
    return shutil.copytree(stored[0], tmp_path / "copy")


def test_it_opens_without_its_task(stored):
    path, trained = stored
    runs = jaxbil.load_runs(path)
    assert runs.config == CONFIG
    assert runs.table.columns.tolist() == [*MEMBERS[0], "loss", "final_error", "epochs", "diverged"]
    assert runs.table["diverged"].tolist() == [False] * 4 + [True] * 2
    assert runs.table["final_error"][3] == trained.history(3)["error"][-1]
    assert runs.table["loss"][4:].isna().all()
    assert_array_equal(runs.weights(rate=0.05, seed=1)["w"], trained.weights(3)["w"])
    assert_array_equal(runs.model(rate=0.05, seed=1)["w"], trained.weights(3)["w"])
    assert_array_equal(runs.kept(rate=0.01, seed=1)["w"], trained.kept(1)["w"])
    assert_array_equal(runs.history(rate=0.05, seed=0)["loss"], trained.history(2)["loss"])
    with pytest.raises(jaxbil.InputError, match="2 models match.* by seed"):
        runs.weights(rate=0.05)


def test_the_curves_are_means_over_the_seeds_that_finished(stored):
    path, trained = stored
    loss, error = plots.training_curves(jaxbil.load_runs(path)).axes
    assert (len(loss.lines), error.get_title()) == (2, "error")
    assert_allclose(error.lines[1].get_ydata(), np.mean([trained.history(i)["error"] for i in (2, 3)], 0), rtol=1e-6)
    with pytest.raises(jaxbil.InputError, match="for a run of vision.py"):
        plots.spectra(jaxbil.load_runs(path))


def test_info_tells_finished_from_unfinished(stored, tmp_path, capsys):
    with interrupted():
        run(tmp_path)
    for path, finished in ((stored[0], "True"), (tmp_path, "False")):
        assert main(["info", str(path)]) == 0
        assert ["finished", finished] in [line.split() for line in capsys.readouterr().out.splitlines()]
    with pytest.raises(jaxbil.StorageError, match="has not finished"):
        jaxbil.load_runs(tmp_path)


@pytest.mark.browser
def test_the_report_keeps_text_as_text(copy, browser, tmp_path):
    assert main(["report", str(copy)]) == main(["report", str(copy)]) == 0
    assert pd.read_csv(copy / "runs.csv")["error"][0] == f"'{LABEL}"
    page, trouble = open_alone(browser, jaxbil.load_runs(copy), tmp_path)
    assert LABEL in page.inner_text("body")
    assert "2 of the 6 members diverged" in page.inner_text(".notice")
    assert trouble == []


def test_the_users_files_beside_it_are_never_replaced(copy, capsys):
    mine = {copy / name: b"mine" for name in ("results.json", "runs.csv", "notes.txt", "figures/plot.png")}
    (copy / "figures").mkdir()
    for path, content in mine.items():
        path.write_bytes(content)
    assert len(jaxbil.load_runs(copy)) == len(MEMBERS)
    assert main(["report", str(copy)]) == 2
    assert "did not write" in capsys.readouterr().err
    assert run(copy, overwrite=True).resumed_from_step == 0
    assert mine.items() <= contents(copy).items()
