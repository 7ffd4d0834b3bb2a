"""A sweep's checkpoints. docs/formats.md describes them."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from jaxbil import store
from jaxbil.errors import StorageError
from jaxbil.files import PARTIAL_SUFFIX, read_json, write_json
from jaxbil.sweep.task import Member

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SavedGroup:
    """Members of one shape: their places in the sweep, and arrays stacked in that order."""

    indices: list[int]
    epochs_done: int
    arrays: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A sweep at one moment. `step` adds up the groups' optimiser steps; `seconds` is the time they took."""

    members: list[Member]
    setup: dict[str, Any] = dataclasses.field(repr=False)
    groups: list[SavedGroup] = dataclasses.field(repr=False)
    step: int
    seconds: float

    def weights(self, index: int) -> dict[str, np.ndarray]:
        """The weights of `members[index]`."""
        return self._under("weights/", index)

    def history(self, index: int) -> dict[str, np.ndarray]:
        """That member's training loss and metrics, by epoch."""
        return self._under("history/", index)

    def kept(self, index: int) -> dict[str, np.ndarray]:
        """That member's weights at each epoch in `Task.keep`, along the first axis."""
        return self._under("kept/", index)

    def epochs(self, index: int) -> int:
        """How many epochs that member trained, which `Task.stop` may have cut short."""
        return int(self._under("", index).get("stopped_at", 0)) or len(self.history(index)["loss"])

    def diverged(self, index: int) -> bool:
        return bool(self._under("", index)["diverged"])

    def _under(self, prefix: str, index: int) -> dict[str, np.ndarray]:
        index = range(len(self.members))[index]
        group = next(group for group in self.groups if index in group.indices)
        row = group.indices.index(index)
        return {n.removeprefix(prefix): a[row] for n, a in group.arrays.items() if n.startswith(prefix)}


def save(folder: Path, snapshot: Snapshot) -> None:
    """Add a checkpoint to `folder` in one rename, and keep the one before it."""
    staging = folder.with_name(folder.name + PARTIAL_SUFFIX).absolute()
    target = folder / str(snapshot.step)
    try:
        shutil.rmtree(staging, ignore_errors=True)
        descriptions = store.save_arrays(staging, [group.arrays for group in snapshot.groups])
        groups = [
            {"indices": group.indices, "epochs_done": group.epochs_done, "arrays": arrays}
            for group, arrays in zip(snapshot.groups, descriptions, strict=True)
        ]
        facts = {name: getattr(snapshot, name) for name in ("step", "seconds", "members", "setup")}
        write_json(staging / "checkpoint.json", {"format_version": store.FORMAT_VERSION, **facts, "groups": groups})
        folder.mkdir(exist_ok=True)
        # Only a checkpoint that failed to load can be at or past this step.
        for damaged in (path for path in _checkpoints(folder) if int(path.name) >= snapshot.step):
            shutil.rmtree(damaged)
        staging.rename(target)
        for old in _checkpoints(folder)[2:]:
            shutil.rmtree(old)
    except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
        shutil.rmtree(staging, ignore_errors=True)
        raise StorageError(
            f"Cannot write the checkpoint {target}: {error}. Free some space, then run again to resume."
        ) from error


def load_latest(folder: Path) -> Snapshot | None:
    """The newest checkpoint that is intact, or None if none was written."""
    failure = None
    for path in _checkpoints(folder):
        try:
            return load(path)
        except store.NewerFormatError:
            raise
        except StorageError as error:
            _log.warning("Skipping the damaged checkpoint %s.", path)
            failure = error
    if failure is not None:
        raise failure
    return None


def load(path: Path) -> Snapshot:
    manifest = read_json(path / "checkpoint.json")
    store.check_version(manifest, path / "checkpoint.json")
    try:
        stored = zip(
            manifest["groups"], store.load_arrays(path, [g["arrays"] for g in manifest["groups"]]), strict=True
        )
        groups = [SavedGroup(group["indices"], group["epochs_done"], arrays) for group, arrays in stored]
        return Snapshot(manifest["members"], manifest["setup"], groups, manifest["step"], manifest["seconds"])
    except (KeyError, TypeError) as error:
        raise store.damaged(path, f"checkpoint.json is incomplete ({error})") from error


def save_progress(folder: Path, step: int, arrays: store.Arrays) -> None:
    """A checkpoint for work that is no sweep."""
    save(folder, Snapshot([], {}, [SavedGroup([], 0, arrays)], step, 0.0))


def load_progress(folder: Path) -> tuple[int, store.Arrays] | None:
    saved = load_latest(folder)
    return None if saved is None else (saved.step, saved.groups[0].arrays)


def _checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    paths = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: int(path.name), reverse=True)
