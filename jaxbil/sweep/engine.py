"""Train every member of a sweep, saving along the way."""

import dataclasses
import functools
import logging
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxbil import devices
from jaxbil.errors import InputError, StorageError
from jaxbil.resources import release_free_memory, resolve_budget
from jaxbil.sweep import checkpoint
from jaxbil.sweep.checkpoint import SavedGroup, Snapshot
from jaxbil.sweep.folder import RunFolder
from jaxbil.sweep.group import Group
from jaxbil.sweep.task import Member, Task, check_members

_log = logging.getLogger(__name__)

_VISIT_SECONDS = 4.0  # how long the device works between two looks from the host
_SAVE_SECONDS = 10.0
_SAVE_SHARE = 0.02  # saves thin out if they would take more of the time than this
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} model-epochs, {elapsed} gone, {remaining} left"


@dataclasses.dataclass(frozen=True)
class Trained(Snapshot):
    """A finished sweep. `resumed_from_step` is 0 unless this call took over from a checkpoint."""

    resumed_from_step: int = 0
    resumed_from_seconds: float = 0.0
    compile_seconds: float = 0.0
    devices: int = 1


def train(
    task: Task | Callable[..., Task],
    members: Sequence[Mapping[str, Any]],
    data: Any,
    *,
    shapes: Sequence[str] = (),
    member_data: Sequence[Any] | None = None,
    folder: RunFolder | None = None,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Trained:
    """Train all `members`: dicts with a `seed`, numeric settings and text labels.

    Args:
        task: the Task, or with `shapes` a function that takes those settings by name and returns one.
        data: any pytree of arrays. It is moved to each device once.
        shapes: the settings that change array shapes. Members that agree on them share one program.
        member_data: a pytree for each member. The task's `data` is then `(data, that member's)`.
        folder: from `claim`, to save checkpoints in and resume from.
        memory_budget: bytes on each device for the data and the running chunks; by default half of its memory.
    """
    if isinstance(task, Task) == bool(shapes):
        raise InputError("Pass a Task and no shapes, or shapes and a function that makes a Task from those settings.")
    if folder is not None and not (isinstance(folder, RunFolder) and folder.claimed):
        raise InputError("folder must come from `with sweep.claim(path, config) as folder`, and serves one sweep.")
    if member_data is not None and len(member_data) != len(members):
        raise InputError(f"member_data needs an entry for each of the {len(members)} members; got {len(member_data)}.")
    budget = devices.from_lead(lambda: resolve_budget(memory_budget))
    started = time.perf_counter()
    sweep = _Sweep(task, check_members(members, shapes), data, member_data, shapes, folder)
    resumed = sweep.snapshot()
    waiting = [group for group in sweep.groups if group.epochs_done < group.task.epochs]
    for group in waiting:
        group.compile(budget)
    compile_seconds = time.perf_counter() - started
    if folder is not None:
        folder.begin()

    total = sum(len(group.seeds) * group.task.epochs for group in sweep.groups)
    done = sum(len(group.seeds) * group.epochs_done for group in sweep.groups)
    hidden = not (progress and devices.is_lead())
    with tqdm(desc="Training", total=total, initial=done, bar_format=_BAR, smoothing=0, disable=hidden) as bar:
        for group in waiting:
            sweep.finish(group, bar)

    result = Trained(
        **vars(sweep.snapshot()),
        resumed_from_step=resumed.step,
        resumed_from_seconds=resumed.seconds,
        compile_seconds=compile_seconds,
        devices=max((len(group.devices) for group in waiting), default=1),
    )
    for index, member in enumerate(result.members):
        if result.diverged(index):
            _log.warning("Diverged: %s. Try a lower learning rate.", member)
    return result


class _Sweep:
    def __init__(
        self,
        task: Task | Callable[..., Task],
        members: list[Member],
        data: Any,
        own: Sequence[Any] | None,
        shapes: Sequence[str],
        folder: RunFolder | None,
    ) -> None:
        self.members, self.folder = members, folder
        data = devices.place(data, devices.WHOLE)
        self.seconds, self.next_save = 0.0, 0.0
        by_shape: dict[tuple[Any, ...], list[int]] = {}
        for index, member in enumerate(members):
            by_shape.setdefault(tuple(member[key] for key in shapes), []).append(index)
        numeric = [k for k, v in members[0].items() if k not in ("seed", *shapes) and not isinstance(v, str)]
        self.indices = list(by_shape.values())
        self.groups = [
            Group(
                task if isinstance(task, Task) else task(**dict(zip(shapes, shape, strict=True))),
                [members[index] for index in indices],
                numeric,
                data,
                None if own is None else [own[index] for index in indices],
            )
            for shape, indices in by_shape.items()
        ]
        leaves = jax.tree.leaves((data, [group.own for group in self.groups]))
        longest = max((size for leaf in leaves for size in leaf.shape), default=0)
        if leaves and (examples := max(group.task.examples for group in self.groups)) > longest:
            _log.warning("Task.examples is %d, but no axis of the data is that long: JAX clamps such rows.", examples)
        self.setup: dict[str, Any] = {}
        if folder is not None or devices.several_hosts():
            self.setup = {
                "data_crc32": [zlib.crc32(np.ravel(leaf).view(np.uint8).data) for leaf in map(np.asarray, leaves)],
                "examples": [group.task.examples for group in self.groups],
                "batch_size": [group.task.batch_size for group in self.groups],
            }
        devices.require_same(self._essence(members, self.setup, self.indices), "members, data or batches")
        if folder is not None:
            self._resume(folder)

    def _essence(self, members: list[Member], setup: dict[str, Any], indices: list[list[int]]) -> tuple[Any, ...]:
        """What must match. Data computed from fingerprinted files may round otherwise on other hardware."""
        by_source = self.folder is not None and self.folder.names_its_data
        return members, {**setup, "data_crc32": None} if by_source else setup, indices

    def _resume(self, folder: RunFolder) -> None:
        saved = folder.latest()
        if saved is None:
            return
        theirs = self._essence(saved.members, saved.setup, [group.indices for group in saved.groups])
        same = theirs == self._essence(self.members, self.setup, self.indices)
        pairs = zip(self.groups, saved.groups, strict=True)
        if not same or not all(group.restore(old.arrays, old.epochs_done) for group, old in pairs):
            raise StorageError(
                f"The checkpoint in {folder.path} has other members, data, shapes or batches than this sweep. "
                "Choose another folder, or overwrite that run."
            )
        self.seconds = saved.seconds
        _log.info("Resuming %s from step %d.", folder.path, saved.step)

    def snapshot(self) -> Snapshot:
        groups = [SavedGroup(i, g.epochs_done, g.arrays()) for i, g in zip(self.indices, self.groups, strict=True)]
        step = sum(group.epochs_done * group.task.steps_per_epoch for group in self.groups)
        return Snapshot(self.members, self.setup, groups, step, self.seconds)

    def finish(self, group: Group, bar: tqdm) -> None:
        span = 1  # so the first checkpoint follows the first epoch
        while left := group.task.epochs - group.epochs_done:
            span = min(span, left)
            started = time.perf_counter()
            group.advance(span, bar.update)
            took, due = devices.from_lead(functools.partial(self._clock, started))
            self.seconds += took
            if self.folder is not None and (span == left or due):
                self._save(self.folder)
            span = max(1, int(span * _VISIT_SECONDS / took))

    def _clock(self, started: float) -> tuple[float, bool]:
        """How long a visit took, and whether a checkpoint is due. All hosts must go by one clock."""
        return time.perf_counter() - started, time.monotonic() >= self.next_save

    def _save(self, folder: RunFolder) -> None:
        started = time.monotonic()
        devices.from_lead(lambda: checkpoint.save(folder.checkpoints, self.snapshot()))
        release_free_memory()
        now = time.monotonic()
        self.next_save = now + max(_SAVE_SECONDS, (now - started) / _SAVE_SHARE)
