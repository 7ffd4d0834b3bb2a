"""Members that are trained and saved together, in groups of one shape."""

import functools
import itertools
import math
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbil.errors import InputError, StorageError
from jaxbil.runtime import backends, hosts
from jaxbil.runtime.resources import machine_record, release_free_memory
from jaxbil.storage.stage import Stage
from jaxbil.sweep.feed import Feed
from jaxbil.sweep.group import Group
from jaxbil.sweep.snapshot import Snapshot, to_checkpoint
from jaxbil.sweep.task import Member, Task

_VISIT_SECONDS = 4.0  # how long the device works between two looks from the host
_SAVE_SECONDS = 10.0
_SAVE_SHARE = 0.02  # saves thin out if they would take more of the time than this


class Cohort:
    """Without a `stage`, nothing is saved. With `check_code`, a checkpoint is tied to what the task computes."""

    def __init__(
        self,
        make_task: Callable[..., Task],
        shapes: Sequence[str],
        members: list[Member],
        feed: Feed,
        member_data: Sequence[Any] | None,
        stage: Stage | None,
        check_code: bool = False,
    ) -> None:
        self.members = members
        self.stage = stage
        self.seconds = 0.0
        self._feed = feed
        self._next_save = 0.0
        self._machine: dict[str, Any] = {}

        by_shape: dict[tuple[Any, ...], list[int]] = {}
        for index, member in enumerate(members):
            by_shape.setdefault(tuple(member[key] for key in shapes), []).append(index)
        numbers = [key for key, value in members[0].items() if not isinstance(value, str)]
        hyper_keys = [key for key in numbers if key not in ("seed", *shapes)]
        self._indices = list(by_shape.values())
        self.groups = [
            Group(
                make_task(**dict(zip(shapes, shape, strict=True))),
                [members[index] for index in indices],
                hyper_keys,
                feed.first,
                None if member_data is None else [member_data[index] for index in indices],
            )
            for shape, indices in by_shape.items()
        ]
        self._is_mixed = any(group.task.mixed_precision for group in self.groups)
        self._products = backends.product_type(backends.grants_bfloat16(self._is_mixed))
        self._code = [group.planner.checksum() for group in self.groups] if check_code else None
        self._member_arrays = jax.tree.leaves([group.member_data for group in self.groups])

    @property
    def step(self) -> int:
        return sum(group.epochs_done * group.task.steps_per_epoch for group in self.groups)

    def check_rows(self) -> None:
        """JAX clamps a row beyond the data's end, so the last example would silently stand in for all such."""
        arrays = [*jax.tree.leaves(self._feed.first), *self._member_arrays]
        longest = max((size for array in arrays for size in np.shape(array)), default=math.inf)
        for group in self.groups:
            # A task may also make its examples up, and use the rows for nothing.
            if group.task.examples > longest and group.draws_beyond_data():
                raise InputError(
                    f"Task.examples is {group.task.examples:,}, but no axis of the data is longer than {longest:,}, "
                    "so `draw` reads rows that do not exist. Set examples to the data's number of rows."
                )

    @functools.cached_property
    def _setup(self) -> dict[str, Any]:
        # The shared data counts in the types that it has on a device.
        shared = (np.asarray(array, jax.typeof(array).dtype) for array in jax.tree.leaves(self._feed.first))
        arrays = itertools.chain(shared, self._member_arrays)
        return {
            "data_crc32": [zlib.crc32(np.ravel(array).view(np.uint8).data) for array in arrays],
            "examples": [group.task.examples for group in self.groups],
            "batch_size": [group.task.batch_size for group in self.groups],
        }

    def check_hosts_agree(self, check_data: bool) -> None:
        if hosts.several_hosts():
            hosts.require_same([_comparable(self._setup, check_data), self._indices], "members, data or batches")

    def resume(self, saved: Snapshot, check_data: bool) -> None:
        """Take over from a checkpoint of these members."""
        assert self.stage is not None
        same_setup = _comparable(saved.setup, check_data) == _comparable(self._setup, check_data)
        same_groups = [group.indices for group in saved.groups] == self._indices
        if not (same_setup and same_groups and all(map(Group.fits, self.groups, saved.groups))):
            raise StorageError(
                f"The checkpoint in {self.stage.path} has other members, data, shapes, epochs, kept epochs or "
                "batches than this sweep. Choose another folder, or replace that run: with overwrite=True in Python, "
                "or --overwrite."
            )
        # Other libraries or devices may trace the same code to other operations.
        comparable = machine_record(saved.machine.get("devices", 1)).items() <= saved.machine.items()
        if self._code and comparable and saved.setup.get("code_crc32", self._code) != self._code:
            raise StorageError(
                f"The task's functions compute something else than when {self.stage.path} was saved. Choose another "
                "folder, or replace that run by passing overwrite=True to claim."
            )
        for group, saved_group in zip(self.groups, saved.groups, strict=True):
            group.restore(saved_group)
        self.seconds = saved.seconds
        # A checkpoint that does not name its products is from when a CPU ignored `mixed_precision`.
        rounded = self._is_mixed and saved.machine.get("device", "cpu") != "cpu"
        self._machine = {"products": [backends.product_type(rounded)], **saved.machine}

    def train(self, on_progress: Callable[[int], object]) -> None:
        """Finish every group, which must be compiled. `on_progress` hears the model-epochs as they are done."""
        for group in self.groups:
            if group.epochs_left:
                products = sorted({*self._machine.get("products", ()), self._products})
                self._machine = {**machine_record(len(group.devices)), "products": products}
                self._finish(group, on_progress)

    def snapshot(self) -> Snapshot:
        groups = [group.saved(indices) for group, indices in zip(self.groups, self._indices, strict=True)]
        setup = {} if self.stage is None else self._setup
        if self._code:
            setup = {**setup, "code_crc32": self._code}
        return Snapshot(self.members, setup, groups, self.step, self.seconds, machine=self._machine)

    def _finish(self, group: Group, on_progress: Callable[[int], object]) -> None:
        epochs = 1  # so the first checkpoint follows the first epoch
        while group.epochs_left:
            epochs = 1 if self._feed.varies else min(epochs, group.epochs_left)
            started = time.perf_counter()
            group.advance(epochs, on_progress, self._feed.at(group.epochs_done))
            seconds, save_is_due = self._read_clock(started)
            self.seconds += seconds
            if self.stage is not None and (save_is_due or not group.epochs_left):
                self._save(self.stage, group)
            epochs = max(1, int(epochs * _VISIT_SECONDS / seconds))

    def _read_clock(self, started: float) -> tuple[float, bool]:
        """How long a visit took, and whether a checkpoint is due. All hosts go by the slowest."""
        reading = np.array([[time.perf_counter() - started, time.monotonic() >= self._next_save]], np.float32)
        seconds, save_is_due = (hosts.from_all(reading) if hosts.several_hosts() else reading).max(0)
        return float(seconds), bool(save_is_due)

    def _save(self, stage: Stage, group: Group) -> None:
        started = time.monotonic()
        group.send_to_lead()
        hosts.from_lead(lambda: stage.save(to_checkpoint(self.snapshot())))
        release_free_memory()
        now = time.monotonic()
        self._next_save = now + max(_SAVE_SECONDS, (now - started) / _SAVE_SHARE)


def _comparable(setup: dict[str, Any], check_data: bool) -> dict[str, Any]:
    return {**setup, "code_crc32": None, **({} if check_data else {"data_crc32": None})}
