"""A stage: one step of a run, which is saved as it goes, resumed after an interruption, and reused."""

import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from jaxbil.errors import StorageError
from jaxbil.runtime.interrupts import uninterrupted
from jaxbil.storage import records, store
from jaxbil.storage.files import Draft, json_bytes, partial_path, read_json, remove, write_drafts

_log = logging.getLogger(__name__)

R = TypeVar("R")

_MANIFEST = "checkpoint.json"
_CHECKPOINTS_KEPT = 2


@dataclasses.dataclass(frozen=True)
class ArrayGroup:
    arrays: store.Arrays
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A stage after `step` units of its work. All `facts` are JSON."""

    step: int
    groups: list[ArrayGroup]
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


class Owner(Protocol):
    """The run that writes a stage. Until it has begun, the folder may hold an attempt that it will discard."""

    @property
    def begun(self) -> bool: ...

    def begin(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class Stage:
    """A folder of numbered checkpoints. It may hold further stages, under their names."""

    path: Path
    owner: Owner | None = None

    def __truediv__(self, name: str) -> "Stage":
        return Stage(self.path / name, self.owner)

    def begin(self) -> None:
        """Say that the run is about to write, so that the folder becomes its own."""
        if self.owner is not None:
            self.owner.begin()

    def steps(self) -> list[int]:
        """Those of the saved checkpoints, newest first."""
        if self.owner is not None and not self.owner.begun:
            return []
        return sorted((int(path.name) for path in self.path.glob("*") if path.name.isdecimal()), reverse=True)

    def names(self) -> list[str]:
        """Those of the further stages that hold a checkpoint."""
        return sorted(path.name for path in self.path.glob("*") if (self / path.name).steps())

    def save(self, checkpoint: Checkpoint) -> None:
        """Add a checkpoint in one rename, once it has been read back, and keep the one before it."""
        self.begin()

        def make_way() -> None:
            self.path.mkdir(exist_ok=True)
            for step in self.steps():
                if step >= checkpoint.step:
                    self._set_aside(step)

        # All steps share one scratch folder, so that any later save clears what a killed one left.
        draft = Draft(self.path / str(checkpoint.step), partial_path(self.path), functools.partial(_write, checkpoint))
        with uninterrupted():  # the work since the last checkpoint is worth the wait
            write_drafts([draft], make_way)
            for step in self.steps()[_CHECKPOINTS_KEPT:]:
                remove(self.path / str(step))

    def load(self, step: int) -> Checkpoint:
        folder = self.path / str(step)
        manifest = read_json(folder / _MANIFEST)
        store.check_version(manifest, folder / _MANIFEST)
        try:
            group_facts = manifest["groups"]
            descriptions = [facts.pop("arrays") for facts in group_facts]
        except (KeyError, TypeError, AttributeError) as error:
            raise store.damaged(folder, f"{_MANIFEST} is incomplete ({error})") from error
        groups = list(map(ArrayGroup, store.load_arrays(folder, descriptions), group_facts))
        facts = {key: value for key, value in manifest.items() if key not in ("format_version", "step", "groups")}
        return Checkpoint(step, groups, facts)

    def latest(self, read: Callable[[Checkpoint], R]) -> R | None:
        """What `read` makes of the newest intact checkpoint, or None if none was saved."""
        failure = None
        for step in self.steps():
            try:
                return self.read(step, read)
            except store.NewerFormatError:
                raise
            except StorageError as error:
                _log.warning("Skipping the damaged checkpoint %s.", self.path / str(step))
                failure = error
        if failure is not None:
            raise failure
        return None

    def latest_or_none(self, read: Callable[[Checkpoint], R]) -> R | None:
        """As `latest`, for what can be computed again: damage counts as nothing saved."""
        try:
            return self.latest(read)
        except store.NewerFormatError:
            raise
        except StorageError:
            return None

    def read(self, step: int, read: Callable[[Checkpoint], R]) -> R:
        """What `read` makes of that checkpoint. If it misses a fact or an array, the checkpoint is damaged."""
        checkpoint = self.load(step)
        try:
            return read(checkpoint)
        except (KeyError, TypeError, IndexError) as error:
            raise store.damaged(self.path / str(step), f"{_MANIFEST} is incomplete ({error})") from error

    def checksum(self, step: int) -> int | None:
        """Tells that checkpoint from any other, without reading its arrays. None if it is missing."""
        manifest = self.path / str(step) / _MANIFEST
        return zlib.crc32(manifest.read_bytes()) if manifest.is_file() else None

    def save_record(self, record: Any, step: int = 0) -> None:
        """Save a typed result of `storage.records`. It may hold no text, and its scalars come back as arrays."""
        self.save(Checkpoint(step, [ArrayGroup(records.to_arrays(record))]))

    def latest_record(self, kind: type[R]) -> tuple[int, R] | None:
        """The step and the record saved last. Damage counts as nothing saved, since a record can be computed again."""

        def read(checkpoint: Checkpoint) -> tuple[int, R]:
            return checkpoint.step, records.from_arrays(kind, checkpoint.groups[0].arrays)

        return self.latest_or_none(read)

    def once(self, kind: type[R], compute: Callable[[], R]) -> R:
        """The saved record, or else the one that `compute` returns, which is then saved."""
        if (saved := self.latest_record(kind)) is not None:
            return saved[1]
        record = compute()
        self.save_record(record)
        return record

    def _set_aside(self, step: int) -> None:
        """A checkpoint is redone only after it failed to load. That failure may pass, so it is not deleted."""
        names = (self.path / f"{step}.unreadable-{number}" for number in itertools.count(1))
        (self.path / str(step)).rename(next(name for name in names if not name.exists()))


def _write(checkpoint: Checkpoint, folder: Path) -> None:
    descriptions = store.save_arrays(folder, [group.arrays for group in checkpoint.groups])
    groups = [{**group.facts, "arrays": arrays} for group, arrays in zip(checkpoint.groups, descriptions, strict=True)]
    manifest = {"format_version": store.FORMAT_VERSION, "step": checkpoint.step, **checkpoint.facts, "groups": groups}
    (folder / _MANIFEST).write_bytes(json_bytes(manifest))
