"""Checkpoints: plain arrays in orbax's format beside versioned JSON. docs/formats.md describes them."""

import dataclasses
import logging
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxbil.errors import StorageError
from jaxbil.files import PARTIAL_SUFFIX, read_json, write_json
from jaxbil.sweep.task import Member

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


class NewerFormatError(StorageError):
    """Not damage: falling back to an older checkpoint would discard good work."""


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

    def diverged(self, index: int) -> bool:
        return bool(self._under("", index)["diverged"])

    def _under(self, prefix: str, index: int) -> dict[str, np.ndarray]:
        index = range(len(self.members))[index]
        group = next(group for group in self.groups if index in group.indices)
        row = group.indices.index(index)
        return {n.removeprefix(prefix): a[row] for n, a in group.arrays.items() if n.startswith(prefix)}


def check_version(content: dict[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise StorageError(f"{path} has no format_version, so jaxbil did not write it. Choose another folder.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this jaxbil reads up to {FORMAT_VERSION}. Upgrade jaxbil."
        )


def save(folder: Path, snapshot: Snapshot) -> None:
    """Add a checkpoint to `folder` in one rename, and keep the one before it."""
    staging = folder.with_name(folder.name + PARTIAL_SUFFIX).absolute()
    target = folder / str(snapshot.step)
    manifest = {
        "format_version": FORMAT_VERSION,
        "step": snapshot.step,
        "seconds": snapshot.seconds,
        "members": snapshot.members,
        "setup": snapshot.setup,
        "groups": [
            {
                "indices": group.indices,
                "epochs_done": group.epochs_done,
                "arrays": {name: _describe(array) for name, array in group.arrays.items()},
            }
            for group in snapshot.groups
        ],
    }
    try:
        shutil.rmtree(staging, ignore_errors=True)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(staging / "arrays", {str(i): g.arrays for i, g in enumerate(snapshot.groups)})
        write_json(staging / "checkpoint.json", manifest)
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
        except NewerFormatError:
            raise
        except StorageError as error:
            _log.warning("Skipping the damaged checkpoint %s.", path)
            failure = error
    if failure is not None:
        raise failure
    return None


def load(path: Path) -> Snapshot:
    manifest = read_json(path / "checkpoint.json")
    check_version(manifest, path / "checkpoint.json")
    try:
        target = {
            str(i): {name: np.empty(about["shape"], about["dtype"]) for name, about in group["arrays"].items()}
            for i, group in enumerate(manifest["groups"])
        }
        with ocp.StandardCheckpointer() as checkpointer:
            arrays = jax.device_get(checkpointer.restore((path / "arrays").absolute(), target))
        groups = []
        for i, group in enumerate(manifest["groups"]):
            if {name: _describe(array) for name, array in arrays[str(i)].items()} != group["arrays"]:
                raise ValueError("its arrays do not match their checksums")
            groups.append(SavedGroup(group["indices"], group["epochs_done"], arrays[str(i)]))
        return Snapshot(manifest["members"], manifest["setup"], groups, manifest["step"], manifest["seconds"])
    except Exception as error:  # orbax raises a bare Exception for a damaged file
        raise StorageError(
            f"The checkpoint {path} is damaged: {str(error)[:200]}. Restore it from a copy, or train again."
        ) from error


def _describe(array: np.ndarray) -> dict[str, Any]:
    crc32 = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)
    return {"shape": list(array.shape), "dtype": array.dtype.name, "crc32": crc32}


def _checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    paths = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: int(path.name), reverse=True)
