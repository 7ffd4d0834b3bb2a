"""A sweep's members at one moment, and their form as a stage's checkpoint."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxbil.errors import StorageError
from jaxbil.storage.stage import ArrayGroup, Checkpoint
from jaxbil.storage.store import Arrays
from jaxbil.sweep.task import Member

_NAMED_PARTS = ("weights", "history", "kept", "optimizer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedGroup:
    """Members of one shape: their places in the sweep, and arrays that are stacked in that order.

    `optimizer` is empty once the group has finished, and `stopped_at` is None if the task has no rule for stopping.
    `keep` lists the epochs of the `kept` weights; format 1 does not record them.
    """

    indices: list[int]
    epochs_done: int
    keep: list[int] | None
    weights: Arrays
    history: Arrays
    kept: Arrays
    optimizer: Arrays
    first_loss: np.ndarray
    diverged: np.ndarray
    stopped_at: np.ndarray | None

    @property
    def finished(self) -> bool:
        return self.epochs_done == self.history["loss"].shape[1]

    def stored(self) -> ArrayGroup:
        arrays = {"diverged": self.diverged, "first_loss": self.first_loss}
        if self.stopped_at is not None:
            arrays["stopped_at"] = self.stopped_at
        for part in _NAMED_PARTS:
            arrays.update({f"{part}/{name}": array for name, array in getattr(self, part).items()})
        return ArrayGroup(arrays, {"indices": self.indices, "epochs_done": self.epochs_done, "keep": self.keep})

    @classmethod
    def from_stored(cls, group: ArrayGroup, step: int) -> Self:
        parts: dict[str, Arrays] = {part: {} for part in _NAMED_PARTS}
        for key, array in group.arrays.items():
            part, _, name = key.partition("/")
            if part in parts:
                parts[part][name] = array
        # A classifier that format 1 only reported on is stored as a member that never took a step.
        never_trained = {} if step else {"first_loss": np.full(1, np.nan)}
        return cls(
            indices=group.facts["indices"],
            epochs_done=group.facts["epochs_done"],
            keep=group.facts.get("keep"),
            first_loss={**never_trained, **group.arrays}["first_loss"],
            diverged=group.arrays["diverged"],
            stopped_at=group.arrays.get("stopped_at"),
            **parts,
        )


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """`step` adds up the groups' optimiser steps, and `seconds` is the time that they took.

    `setup` is what a resumed sweep must match, and `machine` records the libraries, devices and types of `products`.
    """

    members: list[Member]
    setup: dict[str, Any] = dataclasses.field(repr=False)
    groups: list[SavedGroup] = dataclasses.field(repr=False)
    step: int
    seconds: float
    machine: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def finished(self) -> bool:
        return all(group.finished for group in self.groups)

    def weights(self, index: int) -> Arrays:
        """The weights of `members[index]`."""
        group, row = self._places[index]
        return _row(group.weights, row)

    def history(self, index: int) -> Arrays:
        """That member's training loss and metrics, by epoch."""
        group, row = self._places[index]
        return _row(group.history, row)

    def kept(self, index: int) -> Arrays:
        """That member's weights at each epoch in `Task.keep`, along the first axis."""
        group, row = self._places[index]
        return _row(group.kept, row)

    def kept_epochs(self, index: int) -> list[int]:
        """The epochs of `kept(index)`, as in `Task.keep`. Copies from after an early stop are the final weights."""
        group, _ = self._places[index]
        if group.keep is None and group.kept:
            raise StorageError(
                "This sweep was stored in format 1, which does not record the epochs of its kept weights. Repeat its "
                "call of sweep.train, with the same Task.keep, and use what that returns. Nothing is trained again."
            )
        return list(group.keep or ())

    def epochs(self, index: int) -> int:
        """How many epochs that member trained, which `Task.stop` may have cut short."""
        group, row = self._places[index]
        stopped_at = 0 if group.stopped_at is None else int(group.stopped_at[row])
        return stopped_at or group.history["loss"].shape[1]

    def diverged(self, index: int) -> bool:
        group, row = self._places[index]
        return bool(group.diverged[row])

    @functools.cached_property
    def _places(self) -> list[tuple[SavedGroup, int]]:
        places = {index: (group, row) for group in self.groups for row, index in enumerate(group.indices)}
        return [places[index] for index in range(len(self.members))]


def to_checkpoint(snapshot: Snapshot) -> Checkpoint:
    facts = {name: getattr(snapshot, name) for name in ("seconds", "members", "setup", "machine")}
    return Checkpoint(snapshot.step, [group.stored() for group in snapshot.groups], facts)


def from_checkpoint(checkpoint: Checkpoint) -> Snapshot:
    facts = checkpoint.facts
    groups = [SavedGroup.from_stored(group, checkpoint.step) for group in checkpoint.groups]
    if sorted(index for group in groups for index in group.indices) != list(range(len(facts["members"]))):
        raise IndexError("its groups do not cover its members")
    machine = facts.get("machine", {})
    return Snapshot(facts["members"], facts["setup"], groups, checkpoint.step, facts["seconds"], machine=machine)


def merged(snapshots: Sequence[Snapshot], places: Sequence[Sequence[int]]) -> Snapshot:
    """Several cohorts as one sweep. `places` gives the index in it of each cohort's members."""
    members: dict[int, Member] = {}
    groups = []
    for snapshot, indices in zip(snapshots, places, strict=True):
        members.update(zip(indices, snapshot.members, strict=True))
        groups += [dataclasses.replace(g, indices=[indices[i] for i in g.indices]) for g in snapshot.groups]
    products = sorted({name for snapshot in snapshots for name in snapshot.machine.get("products", ())})
    return Snapshot(
        [members[index] for index in range(len(members))],
        snapshots[0].setup,
        groups,
        step=sum(snapshot.step for snapshot in snapshots),
        seconds=sum(snapshot.seconds for snapshot in snapshots),
        machine=snapshots[-1].machine | ({"products": products} if products else {}),
    )


def _row(arrays: Arrays, row: int) -> Arrays:
    return {name: array[row] for name, array in arrays.items()}
