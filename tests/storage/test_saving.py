"""Nothing counts as saved unless it can be read, wherever it is saved and whatever stops the saving."""

import _thread
import gc
import os
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import contents
from toy_task import train

import jaxbil
from jaxbil import StorageError, sweep
from jaxbil.cli import main
from jaxbil.storage import store
from jaxbil.storage.stage import ArrayGroup, Checkpoint, Stage
from jaxbil.sweep import cohort

NAMES = ["run[1]", "[a-z]", "*", "a?b", "a\\b", "50% #1", "a%20b", "{a,b}", 'it\'s "so"', "naïve 日本", "gs:", "a\nb"]
ARRAYS = {"weights/w": np.arange(6.0).reshape(2, 3)}


def checkpoint(step, arrays=ARRAYS):
    return Checkpoint(step, [ArrayGroup(arrays)])


@pytest.mark.parametrize("name", [*NAMES, os.fsdecode(b"caf\xe9")])
def test_any_folder_name_round_trips_also_after_a_move(name, tmp_path):
    Stage(tmp_path / name / "stage").save(checkpoint(1))
    assert Stage(tmp_path / name / "stage").load(1).groups[0].arrays["weights/w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    moved = (tmp_path / name).rename(tmp_path / "plain")
    with ocp.StandardCheckpointer() as plain_orbax:
        assert plain_orbax.restore(moved / "stage/1/arrays", {"0": ARRAYS})["0"]["weights/w"].sum() == 15


@pytest.mark.slow
def test_a_run_and_a_model_under_brackets(tiny_config, tiny_run, tmp_path):
    runs = jaxbil.run_experiment(tiny_config, tmp_path / "run[1]")
    model = jaxbil.load_runs(runs.path).model(regime="full", seed=2)
    jaxbil.save_model(model, tmp_path / "model[1]")
    for name, weight in jaxbil.load_classifier(tmp_path / "model[1]").weights().items():
        assert weight.tolist() == tiny_run.weights(regime="full", seed=2)[name].tolist()


@pytest.mark.parametrize("others", [{}, ARRAYS])
def test_arrays_with_no_elements(others, tmp_path):
    Stage(tmp_path / "stage").save(checkpoint(0, {"empty": np.zeros((2, 0), jnp.bfloat16), **others}))
    arrays = Stage(tmp_path / "stage").load(0).groups[0].arrays
    assert (arrays["empty"].shape, arrays["empty"].dtype, len(arrays)) == ((2, 0), jnp.bfloat16, 1 + len(others))


def test_a_save_that_cannot_be_read_back_replaces_nothing(tmp_path, monkeypatch):
    stage = Stage(tmp_path / "stage")
    stage.save(checkpoint(1))
    before = contents(tmp_path)
    save = ocp.StandardCheckpointer.save
    monkeypatch.setattr(
        ocp.StandardCheckpointer, "save", lambda self, path, _: save(self, path, {"0": {"x": np.ones(1)}})
    )
    with pytest.raises(StorageError, match="could not be read back"):
        stage.save(checkpoint(2))
    with pytest.raises(StorageError, match="could not be read back"):
        jaxbil.save_model(jaxbil.BilinearMLP(3, 2, width=4, rngs=nnx.Rngs(0)), tmp_path / "model")
    assert contents(tmp_path) == before


@pytest.fixture
def ctrl_c_interrupts():
    """A shell makes its background jobs ignore Ctrl-C, and the tests may run in one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_lets_a_save_finish(ctrl_c_interrupts, tmp_path, monkeypatch):
    save_arrays = store.save_arrays
    monkeypatch.setattr(store, "save_arrays", lambda *given: signal.raise_signal(signal.SIGINT) or save_arrays(*given))
    with pytest.raises(KeyboardInterrupt):
        Stage(tmp_path / "stage").save(checkpoint(1))
    assert Stage(tmp_path / "stage").load(1).groups[0].arrays["weights/w"].sum() == 15
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_during_a_garbage_collection_stops_the_run(ctrl_c_interrupts, tmp_path, monkeypatch, trained_members):
    class PressWhenFreed:
        """No Python code runs between this press and JAX's callback at the collection's end."""

        __del__ = staticmethod(_thread.interrupt_main)

    def collect():
        garbage = [PressWhenFreed()]
        garbage.append(garbage)
        del garbage
        gc.collect()

    hook = sys.unraisablehook
    monkeypatch.setattr(cohort, "release_free_memory", collect)  # which follows each save
    with pytest.raises(KeyboardInterrupt), sweep.claim(tmp_path, {}) as folder:
        train(sweep.grid(seed=[0], rate=[0.05], noise=[0.0]), folder=folder)
    assert trained_members == [1]
    assert (sys.unraisablehook, sys.getprofile()) == (hook, None)


# The limit on a file's size makes real writes fail inside orbax's threads, as a full disk does.
WITH_SMALL_FILES = """
import resource, sys
from jaxbil.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_failing_disk_gives_one_message(tiny_config, tmp_path):
    flags = ["--config.dataset", tiny_config.dataset, "--config.width=64", "--config.batch_size=16", "--config.seeds=1"]
    command = [sys.executable, "-B", "-c", WITH_SMALL_FILES, "train", "--config", "vision.py", *flags]
    # The cache, and a GPU's compiler, would run into the limit first.
    no_other_files = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([*command, "--out", tmp_path], env=no_other_files, capture_output=True, text=True)
    lines = [line for line in done.stderr.splitlines() if line and not line.startswith("Training")]
    assert (done.returncode, len(lines)) == (2, 1), done.stderr
    assert lines[0].startswith("jaxbil: error: Cannot write") and "File too large" in lines[0]
    assert not list(tmp_path.glob("checkpoint*/*"))


@pytest.mark.parametrize("command", ["train --config vision.py:quick --out", "report", "info", "compare"])
@pytest.mark.parametrize("parent", ["", "new/"])
def test_a_name_that_is_too_long(command, parent, tmp_path, capsys):
    assert main([*command.split(), str(tmp_path / parent / ("x" * 300))]) == 2
    assert capsys.readouterr().err.startswith("jaxbil: error: ")


@pytest.mark.parametrize("config", ['{"format_version": 1}', '{"format_version": 1, "experiment": "theirs"}'])
@pytest.mark.parametrize("beside", ["figures/mine.png", "checkpoint/7/weights", "notes.txt"])
def test_another_tools_folder_is_refused_even_if_its_config_has_a_version(config, beside, tiny_config, tmp_path):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / beside).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / beside).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(StorageError, match="is not a jaxbil run"):
        jaxbil.run_experiment(tiny_config, tmp_path, overwrite=True)
    assert contents(tmp_path) == before
