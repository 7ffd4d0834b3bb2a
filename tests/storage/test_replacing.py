"""A run stays whole until the one that replaces it has finished, and no command replaces results unasked."""

import dataclasses
import errno
import itertools
import shutil

import optax
import pandas as pd
import pytest
from helpers import FIXTURES, contents
from toy_task import interrupted, toy_task, train

import jaxbil
from jaxbil import InputError, StorageError, sweep
from jaxbil.cli import main
from jaxbil.storage import files
from jaxbil.storage import folder as folder_module
from jaxbil.storage.identity import Identity
from jaxbil.storage.workspace import Workspace


def sweep_at(path, rate, task=None, **options):
    with sweep.claim(path, {"rate": rate}, **options) as folder:
        assert folder.path == path
        return train(sweep.grid(seed=[0], rate=[rate], noise=[0.0]), task, folder=folder)


def outside_replacement(path):
    return {file: content for file, content in contents(path).items() if "replacement.partial" not in file.parts}


def fill_the_disk(monkeypatch, name):
    flush = files._flush

    def flush_unless_full(path):
        if path.name.startswith(name):
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(path)

    monkeypatch.setattr(files, "_flush", flush_unless_full)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    sweep_at(path := tmp_path_factory.mktemp("old"), 0.05)
    return path


@pytest.fixture
def old(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "run")


@pytest.fixture
def study(tiny_run, tmp_path):
    return shutil.copytree(tiny_run.path, tmp_path / "study")


def test_an_interrupted_replacement_leaves_the_old_sweep_and_resumes(old):
    before = contents(old)
    with interrupted():
        sweep_at(old, 0.01, overwrite=True)
    assert outside_replacement(old) == before
    assert jaxbil.load_runs(old).table["rate"].tolist() == [0.05]
    with pytest.raises(StorageError, match="another config"):
        sweep_at(old, 0.02)

    assert sweep_at(old, 0.01).resumed_from_step == 4
    assert jaxbil.load_runs(old).table["rate"].tolist() == [0.01]
    assert sorted(path.name for path in old.iterdir()) == [".lock", "checkpoint", "config.json"]


def test_a_replacement_that_saved_nothing_lets_no_other_sweep_in(old):
    with sweep.claim(old, {"rate": 0.05}, overwrite=True) as folder:
        folder.begin()  # and is stopped in its first epoch
    before = contents(old)
    with sweep.claim(old, {"rate": 0.05}) as folder, pytest.raises(StorageError, match="other members"):
        train(sweep.grid(seed=[7], rate=[0.05], noise=[0.0]), folder=folder)
    assert contents(old) == before


def test_a_look_at_the_replacement_does_not_stand_in_its_way(old):
    with interrupted():
        sweep_at(old, 0.01, overwrite=True)
    with folder_module.RunFolder(old).replacement.locked():  # as `jaxbil report` does
        pass
    sweep_at(old, 0.01)
    assert jaxbil.load_runs(old).table["rate"].tolist() == [0.01]


def test_overwrite_does_not_resume_an_attempt_whose_code_may_differ(old):
    with interrupted():
        sweep_at(old, 0.01, overwrite=True)
    assert sweep_at(old, 0.01, toy_task(optimizer=optax.sgd), overwrite=True).resumed_from_step == 0


def test_a_sweep_that_diverges_replaces_nothing(old):
    before = contents(old)
    with pytest.raises(InputError, match="Every model diverged"):
        sweep_at(old, 1e4, overwrite=True)
    assert contents(old) == before


def test_a_run_that_has_grown_since_is_not_replaced_by_an_old_attempt(old):
    with interrupted():
        sweep_at(old, 0.01, overwrite=True)
    with sweep.claim(old, {"rate": 0.05}) as folder:
        train(sweep.grid(seed=[0, 1], rate=[0.05], noise=[0.0]), folder=folder)
    with pytest.raises(StorageError, match="another config"):
        sweep_at(old, 0.01)


def test_a_changed_task_is_not_given_the_old_weights(old):
    task = toy_task()
    changes = [
        {"loss": lambda *arguments: task.loss(*arguments) + 0.1},
        {"optimizer": lambda hyper: optax.adam(hyper["rate"], b1=0.8)},
        {"init": lambda key, hyper: {"w": 2 * task.init(key, hyper)["w"]}},
    ]
    for change in changes:
        with pytest.raises(StorageError, match="compute something else"):
            sweep_at(old, 0.05, dataclasses.replace(task, **change))

    def renamed(*arguments):
        return task.loss(*arguments)

    assert sweep_at(old, 0.05, dataclasses.replace(task, loss=renamed)).resumed_from_step == 16


def write_run(path, name, overwrite=False):
    """A run with a file of each kind, whose content is its name."""
    with Workspace(path, overwrite=overwrite) as workspace:
        workspace.claim(Identity({"name": name}), outputs=["models"])
        if not workspace.finished:
            workspace.begin()
            for place in ("checkpoint/stage", "models/sae-in/x", "models/seed-0/transformer/x"):
                files.write_atomically(workspace.path / place, name)
            workspace.finish({"name": name}, {})
            workspace.folder.list_views([figure := workspace.folder.figures / f"{name}.png"])
            files.write_atomically(figure, name)
        workspace.publish()


def test_a_kill_at_any_moment_of_the_exchange_is_made_good(tmp_path):
    def by_name(path):
        return {file.relative_to(path): content for file, content in contents(path).items() if file.suffix != ".npz"}

    mine = ("notes.txt", "figures/mine.png", "models/mine/x", "models/seed-0/mine")
    write_run(tmp_path / "expected", "new")
    write_run(tmp_path / "old", "old")
    for path, name in itertools.product(("expected", "old"), mine):
        files.write_atomically(tmp_path / path / name, "mine")

    for moment in itertools.count():
        path = shutil.copytree(tmp_path / "old", tmp_path / str(moment))
        calls = itertools.count()

        def killed(function, moment=moment, calls=calls):
            return lambda *arguments: 1 / 0 if next(calls) == moment else function(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            for name in ("move", "rmtree"):
                patch.setattr(folder_module.shutil, name, killed(getattr(shutil, name)))
            try:
                write_run(path, "new", overwrite=True)
                break
            except ZeroDivisionError:
                pass
        with pytest.raises(StorageError, match="has not finished"):
            jaxbil.load_runs(path)
        write_run(path, "new")
        assert by_name(path) == by_name(tmp_path / "expected")
    assert moment > 8
    assert by_name(path) == by_name(tmp_path / "expected")


def test_a_file_of_the_users_in_the_new_runs_way_stops_the_exchange(tmp_path):
    write_run(tmp_path, "old")
    (tmp_path / "figures" / "new.png").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(StorageError, match="did not write .*new.png"):
        write_run(tmp_path, "new", overwrite=True)
    assert outside_replacement(tmp_path) == before
    (tmp_path / "figures" / "new.png").unlink()
    write_run(tmp_path, "new")
    assert (tmp_path / "checkpoint" / "stage").read_text() == "new"


@pytest.mark.slow
def test_a_study_that_diverges_or_cannot_write_its_page_replaces_nothing(tiny_config, study, trained_members):
    before = contents(study)
    with pytest.raises(InputError, match="Every model diverged"):
        jaxbil.run_experiment(tiny_config.replace(learning_rate=1e6), study, overwrite=True)
    assert contents(study) == before

    other = tiny_config.replace(seeds=5, regimes="none")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError, match="No space"):
        fill_the_disk(patch, "report.html")
        jaxbil.run_experiment(other, study, overwrite=True)
    assert outside_replacement(study) == before

    trained_members.clear()
    runs = jaxbil.run_experiment(other, study)
    assert (runs.path, runs.table["seed"].tolist(), trained_members) == (study, [5], [])
    assert runs.weights(seed=5)["head.weight"].shape == (3, 8)
    assert pd.read_csv(study / "runs.csv")["seed"].tolist() == [5]
    assert not list(study.glob("figures/*full*")) and not list(study.glob("replacement*"))


@pytest.mark.slow
def test_a_full_disk_leaves_the_page_of_a_run_that_grows_or_is_redrawn(tiny_config, study):
    def views():
        return {path: content for path, content in contents(study).items() if path.suffix in (".html", ".png", ".csv")}

    before = views()
    with pytest.MonkeyPatch.context() as patch:
        fill_the_disk(patch, "report.html")
        assert main(["report", str(study)]) == 2  # whose figures are blank here, so a new one would show
        fill_the_disk(patch, "results.json")
        with pytest.raises(StorageError, match="No space"):
            jaxbil.run_experiment(tiny_config.replace(seeds=(1, 2, 3)), study)
    assert views() == before


@pytest.mark.slow
def test_a_growing_run_does_not_replace_the_users_png(tiny_config, study):
    (study / "figures" / "eigenvectors_2_wd.png").write_text("mine")
    with pytest.raises(StorageError, match="did not write"):
        jaxbil.run_experiment(tiny_config.replace(regimes="none,full,wd"), study)
    assert (study / "figures" / "eigenvectors_2_wd.png").read_text() == "mine"
    assert not list(study.glob("earlier*"))


def test_a_comparison_that_cannot_be_written_leaves_its_folder_free(tmp_path, monkeypatch):
    fill_the_disk(monkeypatch, "report.html")
    assert main(["compare", str(FIXTURES / "format-1/runs/circuits"), "--out", str(tmp_path / "out")]) == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "kept"),
    [({"question": 2}, True), ({"seeds": [0, 1], "data_fingerprint": "larger"}, False), ({"idle": 2}, False)],
)
def test_only_another_question_keeps_the_earlier_results(change, kept, tmp_path):
    values = {"question": 1, "seeds": [0], "data_fingerprint": "", "idle": 1}
    for answer, asked in enumerate((values, values | change)):
        with Workspace(tmp_path) as workspace:
            workspace.claim(Identity(asked, ["seeds"], ["question", "data_fingerprint"], idle=["idle"]))
            workspace.finish({"answer": answer}, {})
    answers = [files.read_json(path)["answer"] for path in sorted(tmp_path.rglob("results.json"))]
    assert answers == ([0, 1] if kept else [1])
