import errno
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import FIXTURES
from numpy.testing import assert_array_equal

from jaxbil import CheckpointError, StorageError, load_classifier, load_sae, load_transformer, save_model
from jaxbil.checkpoints import export_model
from jaxbil.storage import files
from jaxbil.storage.files import write_new, write_together
from jaxbil.storage.stage import Stage

WRITERS = pytest.mark.parametrize("write", [save_model, export_model])


@pytest.fixture(scope="module")
def sae():
    return load_sae(FIXTURES / "saes" / "sparsify-topk")


@WRITERS
@pytest.mark.parametrize("name", ["run[1]", "a b*?#%20 'é' {x}:\n", "n" * 255], ids=["brackets", "mixed", "longest"])
def test_unusual_names_work(write, name, sae, tmp_path):
    write(sae, tmp_path / name)
    assert_array_equal(load_sae(tmp_path / name).weights()["encoder"], sae.weights()["encoder"])
    assert [path.name for path in tmp_path.iterdir()] == [name]


@WRITERS
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("n" * 300, "shorter name"),
        ("n" * 300 + "/inner", "shorter name"),
        ("file/inner", "another name|parents are folders"),
        ("file", "already exists"),
        ("nul\0", "another path"),
        ("latin-\udce9", "another path"),
    ],
    ids=["long", "long parent", "in a file", "a file", "nul", "not utf-8"],
)
def test_impossible_names_get_a_message(write, name, message, sae, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StorageError, match=message):
        write(sae, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("load", [load_sae, load_transformer, load_classifier])
@pytest.mark.parametrize("name", ["n" * 300, "~no-such-user/model"], ids=["long", "home"])
def test_impossible_sources_get_a_message(load, name):
    with pytest.raises(CheckpointError, match="Check the path"):
        load(name)


def test_a_link_to_an_empty_folder_is_followed(sae, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "scratch")
    save_model(sae, tmp_path / "link")
    assert load_sae(tmp_path / "scratch").config == sae.config


@WRITERS
def test_ctrl_c_leaves_nothing(write, sae, tmp_path, monkeypatch):
    def interrupted(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupted)  # by then the arrays are written
    with pytest.raises(KeyboardInterrupt):
        write(sae, tmp_path / "model")
    assert not list(tmp_path.iterdir())


@WRITERS
def test_a_disk_that_is_full_on_flushing(write, sae, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="/model.*No space left.*Free some space") as caught:
        write(sae, tmp_path / "model")
    assert ".partial" not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_while_writing(tmp_path):
    """A limit on file sizes stands in for the disk, in a process of its own."""
    code = """
import resource, sys, numpy, jaxbil
from jaxbil import export_model
weights = {"embed.weight": (64, 4096), "blocks.0.weight": (128, 64), "head.weight": (2, 64)}
model = jaxbil.BilinearMLP.from_weights({name: numpy.random.rand(*shape) for name, shape in weights.items()})
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for write in (jaxbil.save_model, export_model):
    try:
        write(model, sys.argv[1])
    except jaxbil.StorageError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", code, tmp_path / "model"], capture_output=True, text=True)
    assert [line.startswith(f"Cannot write {tmp_path}/model:") for line in result.stdout.splitlines()] == [True, True]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_what_appears_meanwhile_is_not_replaced(kind, tmp_path):
    path = tmp_path / "model"
    theirs = path if kind == "file" else path / "theirs"

    def write(draft):
        if kind == "folder":
            draft.mkdir()
            path.mkdir()
        np.zeros(1).tofile(draft if kind == "file" else draft / "ours")
        theirs.write_text("theirs")

    with pytest.raises(StorageError, match="Choose another name"):
        write_new(path, write)
    assert theirs.read_text() == "theirs"
    assert list(tmp_path.iterdir()) == [path]


def test_of_two_writers_of_one_folder_the_first_to_finish_wins_whole(tmp_path):
    def slow(draft):
        files.write_atomically(draft / "first", "slow")
        write_new(tmp_path / "model", lambda other: files.write_atomically(other / "only", "quick"))
        files.write_atomically(draft / "second", "slow")

    with pytest.raises(StorageError, match="Choose another name"):
        write_new(tmp_path / "model", slow)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "model", tmp_path / "model" / "only"]


WRITES = {
    "files": lambda path, step: write_together({path: str(step)}),
    "new": lambda path, step: write_new(path, lambda draft: files.write_atomically(draft / "file", str(step))),
    "stage": lambda path, step: Stage(path).save_record({"x": np.ones(1)}, step),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_the_next_write_clears_what_a_killed_one_left_and_nothing_else(write, tmp_path, monkeypatch):
    for name in ("this", "other"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(files, "_discard", lambda _: None)  # as a killed process cleans nothing up
            patch.setattr(os, "fsync", sys.exit)
            write(tmp_path / name, 1)
    left = set(tmp_path.iterdir())
    assert [path.suffix for path in left] == [".partial"] * 2
    write(tmp_path / "this", 2)
    assert set(tmp_path.iterdir()) - left == {tmp_path / "this"}
    assert len(set(tmp_path.iterdir()) & left) == 1
