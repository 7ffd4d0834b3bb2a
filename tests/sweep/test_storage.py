import dataclasses
import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import contents
from toy_task import DATA, toy_task, train

from jaxbil import InputError, StorageError, sweep
from jaxbil.storage.folder import RunFolder
from jaxbil.sweep import cohort
from jaxbil.sweep.snapshot import from_checkpoint

MEMBERS = sweep.grid(seed=[0, 1], noise=[0.2], rate=[0.05], width=[2, 3])
CONFIG = {"name": "toy", "nested": {"rate": 1}}


def run(path, config=CONFIG, overwrite=False, members=MEMBERS, **options):
    with sweep.claim(path, config, overwrite=overwrite) as folder:
        return train(members, toy_task, shapes=["width"], folder=folder, **options)


def assert_identical(a, b):
    for index in range(len(MEMBERS)):
        assert a.weights(index)["w"].tolist() == b.weights(index)["w"].tolist()
        assert a.history(index)["loss"].tolist() == b.history(index)["loss"].tolist()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole")
    return path, run(path)


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole[0], tmp_path / "copy")


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_resumes(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(cohort, "_VISIT_SECONDS", 0)
    monkeypatch.setattr(cohort, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(cohort, "_SAVE_SHARE", 1e9)
    saves, save = iter(range(100)), ocp.StandardCheckpointer.save

    def fill_up(*arguments):
        if next(saves) == 6:
            raise OSError(28, "No space left on device")
        save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ocp.StandardCheckpointer, "save", fill_up)
        with pytest.raises(StorageError, match="No space left"):
            run(tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoint").iterdir()) == ["20", "24"]
    resumed = run(tmp_path)
    assert (resumed.resumed_from_step, whole[1].resumed_from_step) == (24, 0)
    assert_identical(resumed, whole[1])


@pytest.mark.parametrize("damage", ["arrays", "manifest", "checksum"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(whole, copy, damage, caplog):
    latest = copy / "checkpoint" / "32"
    if damage == "arrays":
        for path in latest.glob("arrays/**/d/*"):
            path.write_bytes(path.read_bytes()[:-9])
    else:
        text = (latest / "checkpoint.json").read_text()
        (latest / "checkpoint.json").write_text(text[:50] if damage == "manifest" else text.replace('32": ', '32": -'))
    resumed = run(copy)
    assert resumed.resumed_from_step == 16
    assert "damaged" in caplog.text
    assert_identical(RunFolder(copy).stages.read(32, from_checkpoint), whole[1])


@pytest.mark.parametrize("file", ["config.json", "checkpoint/32/checkpoint.json"])
def test_a_newer_format_is_refused(copy, file):
    (copy / file).write_text(json.dumps({**json.loads((copy / file).read_text()), "format_version": 99}))
    before = contents(copy)
    with pytest.raises(StorageError, match="format version 99.*Upgrade"):
        run(copy)
    assert contents(copy) == before


def test_another_run_is_replaced_only_when_asked_and_able(copy):
    (copy / "notes.txt").write_text("mine")
    before, other = contents(copy), {**CONFIG, "nested": {"rate": 2}}
    with pytest.raises(StorageError, match="nested.rate is 1 there and 2 here"):
        run(copy, other)
    with pytest.raises(StorageError, match="other members"):
        run(copy, members=MEMBERS[:1])
    with pytest.raises(InputError, match="memory budget"):
        run(copy, other, overwrite=True, members=MEMBERS[:1], memory_budget=10)
    assert contents(copy) == before
    assert run(copy, other, overwrite=True, members=MEMBERS[:1]).resumed_from_step == 0
    assert RunFolder(copy).read_config().values == other
    assert (copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("file", ["config.json", "results.json", "figures/plot.png"])
def test_someone_elses_files_are_never_replaced(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    with pytest.raises(StorageError, match="another folder"):
        run(tmp_path, overwrite=True)
    assert contents(tmp_path) == {tmp_path / file: b"{}"}


def test_one_writer_at_a_time(tmp_path):
    with sweep.claim(tmp_path, CONFIG), pytest.raises(StorageError, match="Another process"):
        run(tmp_path, overwrite=True)


def test_a_file_in_the_folders_place(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StorageError, match="Cannot write"):
        run(tmp_path / "file")


def test_a_config_that_json_cannot_hold_costs_nothing(copy):
    before = contents(copy)
    with pytest.raises(InputError, match="config must be"):
        run(copy, {"rate": object()}, overwrite=True)
    assert run(copy, {**CONFIG, "nested": {"rate": np.int64(1)}}).resumed_from_step == 32
    assert contents(copy) == before


def test_a_checkpoint_from_other_data_or_batches_is_refused(copy):
    def halved(width):
        return dataclasses.replace(toy_task(width), examples=35)

    for task, data in ((toy_task, {**DATA, "y": -DATA["y"]}), (halved, DATA)):
        with sweep.claim(copy, CONFIG) as folder, pytest.raises(StorageError, match="other members, data"):
            sweep.train(task, MEMBERS, data, shapes=["width"], folder=folder)


def test_a_folder_must_be_claimed_and_serves_one_sweep(copy):
    with sweep.claim(copy, CONFIG) as folder:
        train(MEMBERS, toy_task, shapes=["width"], folder=folder)
        for unclaimed in (folder, str(copy), RunFolder(copy)):
            with pytest.raises(InputError, match="sweep.claim"):
                train(MEMBERS, toy_task, shapes=["width"], folder=unclaimed)
