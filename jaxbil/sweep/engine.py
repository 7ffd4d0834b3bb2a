"""Train every member of a sweep, saving along the way."""

import dataclasses
import logging
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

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


def train(
    task: Task | Callable[..., Task],
    members: Sequence[Mapping[str, Any]],
    data: Any,
    *,
    shapes: Sequence[str] = (),
    folder: RunFolder | None = None,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Trained:
    """Train all `members`: dicts with a `seed`, numeric settings and text labels.

    Args:
        task: the Task, or with `shapes` a function that takes those settings by name and returns one.
        data: any pytree of arrays. It is moved to the device once.
        shapes: the settings that change array shapes. Members that agree on them share one program.
        folder: from `claim`, to save checkpoints in and resume from.
        memory_budget: device bytes for the data and the running chunks; by default half of the device's.
    """
    if isinstance(task, Task) == bool(shapes):
        raise InputError("Pass a Task and no shapes, or shapes and a function that makes a Task from those settings.")
    if folder is not None and not (isinstance(folder, RunFolder) and folder.claimed):
        raise InputError("folder must come from `with sweep.claim(path, config) as folder`, and serves one sweep.")
    budget = resolve_budget(memory_budget)
    started = time.perf_counter()
    sweep = _Sweep(task, check_members(members, shapes), jax.device_put(data), shapes, folder)
    resumed = sweep.snapshot()
    waiting = [group for group in sweep.groups if group.epochs_done < group.task.epochs]
    for group in waiting:
        group.compile(budget)
    compile_seconds = time.perf_counter() - started
    if folder is not None:
        folder.begin()

    total = sum(len(group.seeds) * group.task.epochs for group in sweep.groups)
    done = sum(len(group.seeds) * group.epochs_done for group in sweep.groups)
    with tqdm(desc="Training", total=total, initial=done, bar_format=_BAR, smoothing=0, disable=not progress) as bar:
        for group in waiting:
            sweep.finish(group, bar)

    result = Trained(
        **vars(sweep.snapshot()),
        resumed_from_step=resumed.step,
        resumed_from_seconds=resumed.seconds,
        compile_seconds=compile_seconds,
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
        shapes: Sequence[str],
        folder: RunFolder | None,
    ) -> None:
        self.members, self.folder = members, folder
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
            )
            for shape, indices in by_shape.items()
        ]
        leaves = jax.tree.leaves(data)
        longest = max((size for leaf in leaves for size in leaf.shape), default=0)
        if leaves and (examples := max(group.task.examples for group in self.groups)) > longest:
            _log.warning("Task.examples is %d, but no axis of the data is that long: JAX clamps such rows.", examples)
        self.setup: dict[str, Any] = {}
        if folder is not None:
            self.setup = {
                "data_crc32": [zlib.crc32(np.ravel(leaf).view(np.uint8).data) for leaf in jax.device_get(leaves)],
                "examples": [group.task.examples for group in self.groups],
                "batch_size": [group.task.batch_size for group in self.groups],
            }
            self._resume(folder)

    def _resume(self, folder: RunFolder) -> None:
        saved = folder.latest()
        if saved is None:
            return
        same = (saved.members, saved.setup, [g.indices for g in saved.groups]) == (
            self.members,
            self.setup,
            self.indices,
        )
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
            took = time.perf_counter() - started
            self.seconds += took
            if self.folder is not None and (span == left or time.monotonic() >= self.next_save):
                self._save(self.folder)
            span = max(1, int(span * _VISIT_SECONDS / took))

    def _save(self, folder: RunFolder) -> None:
        started = time.monotonic()
        checkpoint.save(folder.checkpoints, self.snapshot())
        release_free_memory()
        now = time.monotonic()
        self.next_save = now + max(_SAVE_SECONDS, (now - started) / _SAVE_SHARE)
