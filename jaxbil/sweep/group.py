"""Members of one shape, which share one compiled program."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbil import devices
from jaxbil.errors import InputError
from jaxbil.resources import cpu_cores, in_threads, require_memory
from jaxbil.store import Arrays
from jaxbil.sweep.layout import Layout
from jaxbil.sweep.optimizer_keys import with_raw_keys
from jaxbil.sweep.program import State, initial_state, make_program, step_flops, task_data
from jaxbil.sweep.snapshot import SavedGroup
from jaxbil.sweep.task import Member, Task

# A loss can also blow up and stay finite, since Adam's steps are bounded.
_BLOW_UP = 100


class Group:
    """Holds the members' stacked state on the host; a chunk visits the devices for many epochs at a time.

    `hyper_keys` are the members' settings that reach the task as `hyper`.
    """

    def __init__(
        self,
        task: Task,
        members: Sequence[Member],
        hyper_keys: Sequence[str],
        data: Any,
        member_data: Sequence[Any] | None = None,
    ) -> None:
        self.task = dataclasses.replace(task, optimizer=lambda hyper: with_raw_keys(task.optimizer(hyper)))
        self.data = devices.place(data, devices.WHOLE)
        self.member_data = None if member_data is None else _stacked(member_data)
        self.seeds = np.array([member["seed"] for member in members], np.uint32)
        self.hyper = {key: np.array([member[key] for member in members], np.float32) for key in hyper_keys}
        # Members with the same stream draw the same batches.
        self.streams = self.seeds if member_data is None else np.arange(len(members))
        self.epochs_done = 0
        self._finished: SavedGroup | None = None

        # Only the data's shapes matter at the start, and those cost nothing to pass.
        first_data = None if member_data is None else member_data[0]
        self._data_shapes = jax.eval_shape(lambda *both: task_data(*both), data, first_data)
        self._initial_state = jax.jit(functools.partial(initial_state, self.task, data=self._data_shapes))
        shapes = jax.eval_shape(self._initial_state, *self._settings(0))
        member_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        require_memory(
            2 * len(members) * member_bytes, f"Holding {len(members)} models", "Train fewer or smaller ones at once."
        )
        self.state: State = jax.tree.map(lambda leaf: np.zeros((len(members), *leaf.shape), leaf.dtype), shapes)

    @property
    def epochs_left(self) -> int:
        return self.task.epochs - self.epochs_done

    @property
    def at_once(self) -> int:
        """How many chunks this host runs at a time."""
        return 1 if self._serial else self.layout.workers * len(self._programs)

    def compile(self, budget: int) -> None:
        """Get ready to train: choose the layout, and draw the first weights unless some were restored.

        It compiles once a device, and again only if the compiler reports too much memory. Members never
        communicate, so each device runs a program of its own. One partitioned program would hold them in lockstep,
        and XLA's partitioner cannot compile the Philox generator.
        """
        data_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.data))
        first, *others = jax.local_devices()

        def compiled(layout: Layout, device: Any) -> Any:
            program = jax.jit(make_program(self.task, layout.vectorize), keep_unused=True)
            return program.lower(*self._arguments(layout.chunks(self.streams)[0], 0, device)).compile()

        def chunk_bytes(layout: Layout) -> int:
            self._programs = {first: compiled(layout, first)}
            use = self._programs[first].memory_analysis()
            return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - data_bytes

        flops = step_flops(self.task, *self._settings(0), self._data_shapes)
        fastest = Layout.fastest(self.streams, jax.default_backend(), flops, len(devices.visible()))
        self.layout = fastest.within(budget, len(self.seeds), data_bytes, chunk_bytes)
        # Batched LAPACK calls wait for XLA's thread pool from inside it, so several at once can deadlock.
        self._serial = 'custom_call_target="lapack_' in (self._programs[first].as_text() or "")
        self.devices = devices.visible()[: len(self.layout.chunks(self.streams))]
        others = [device for device in others if device in self.devices]
        programs = in_threads(functools.partial(compiled, self.layout), others, cpu_cores())
        self._programs.update(zip(others, programs, strict=True))

        if self.epochs_done == 0:
            for index in range(len(self.seeds)):
                self._store(index, jax.device_get(self._initial_state(*self._settings(index))))

    def advance(self, epochs: int, on_chunk: Callable[[int], object] = lambda done: None, data: Any = None) -> None:
        """Train every member for `epochs` more. `on_chunk` hears each chunk's model-epochs.

        `data`, which is on the devices already, stands in for the group's during these epochs.
        """
        stop = self.epochs_done + epochs
        running = None if self.state.stopped_at is None else self.state.stopped_at == 0
        dealt = zip(self.layout.chunks(self.streams, running), itertools.cycle(self.devices))
        local_jobs = [(chunk, device) for chunk, device in dealt if device in self._programs]
        turns = {device: threading.Semaphore(self.layout.workers) for device in self._programs}

        def run(job: tuple[np.ndarray, Any]) -> int:
            chunk, device = job
            with turns[device]:  # the memory budget allows each device only so many chunks
                arguments = self._arguments(chunk, stop, device, data)
                self._store(chunk, jax.device_get(self._programs[device](*arguments)))
            return len(np.unique(chunk))

        trained = np.unique([chunk for chunk, _ in local_jobs]).astype(np.int32)
        for members in in_threads(run, local_jobs, self.at_once):
            on_chunk(members * epochs)
        if devices.several_hosts():
            self._exchange(trained)
        on_chunk((len(self.seeds) - len(trained)) * epochs)
        self.epochs_done = stop

    def saved(self, indices: list[int]) -> SavedGroup:
        """The state, for members at these places in their cohort. A finished group has no use for its optimiser."""
        return self._finished or SavedGroup(
            indices=indices,
            epochs_done=self.epochs_done,
            keep=[int(epoch) for epoch in self.task.keep],
            weights=_named(self.state.weights),
            history=_named(self.state.history),
            kept=_named(self.state.kept),
            optimizer=_named(self.state.optimizer) if self.epochs_left else {},
            first_loss=self.state.first_loss,
            diverged=self._diverged(),
            stopped_at=self.state.stopped_at,
        )

    def fits(self, saved: SavedGroup) -> bool:
        """Whether this task could have left that state."""
        expected = self.saved(saved.indices)
        if saved.finished:
            expected = dataclasses.replace(expected, optimizer={})
        return saved.keep in (None, expected.keep) and _shapes(saved) == _shapes(expected)

    def restore(self, saved: SavedGroup) -> None:
        self.epochs_done = saved.epochs_done
        if saved.finished:
            self._finished = saved
            return
        stored = saved.stored().arrays
        for name, array in self.saved(saved.indices).stored().arrays.items():
            array[...] = stored[name]

    def _settings(self, index: Any) -> tuple[Any, dict[str, Any]]:
        return self.seeds[index], {key: values[index] for key, values in self.hyper.items()}

    def _store(self, index: Any, state: State) -> None:
        for stacked, leaf in zip(jax.tree.leaves(self.state), jax.tree.leaves(state), strict=True):
            stacked[index] = leaf

    def _arguments(self, chunk: np.ndarray, stop: int, device: Any, data: Any = None) -> tuple[Any, ...]:
        seeds, hyper = self._settings(chunk)
        state = jax.tree.map(lambda leaf: leaf[chunk], self.state)
        member_data = jax.tree.map(lambda leaf: leaf[chunk[:, 0]], self.member_data)
        return (
            *jax.device_put((state, seeds[:, 0], hyper, member_data), device),
            devices.copy_on(device, self.data if data is None else data),
            np.int32(self.epochs_done),
            np.int32(stop),
        )

    def _exchange(self, trained: np.ndarray) -> None:
        """Give the other hosts the members that this one trained, and take theirs."""
        most = max(1, devices.from_all(np.array([len(trained)], np.int32)).max())
        padded = np.pad(trained, (0, most - len(trained)), constant_values=-1)
        indices, states = devices.from_all((padded, jax.tree.map(lambda leaf: leaf[padded], self.state)))
        self._store(indices[indices >= 0], jax.tree.map(lambda leaf: leaf[indices >= 0], states))

    def _diverged(self) -> np.ndarray:
        """Per member: is any number not finite, or is the latest loss far above that of the first step?"""
        if self.epochs_done == 0:
            return np.zeros(len(self.seeds), bool)
        epochs_run = np.full(len(self.seeds), self.epochs_done)
        if self.state.stopped_at is not None:
            epochs_run = np.where(self.state.stopped_at > 0, self.state.stopped_at, epochs_run)
        # A member that has stopped repeats its last loss.
        epochs = np.minimum(np.arange(self.epochs_done), epochs_run[:, None] - 1)
        losses = np.take_along_axis(self.state.history["loss"], epochs, 1)
        arrays = jax.tree.leaves((self.state.weights, self.state.optimizer, losses))
        finite = np.all([np.isfinite(array).all(tuple(range(1, array.ndim))) for array in arrays], axis=0)
        return ~finite | (losses[:, -1] > _BLOW_UP * np.maximum(np.abs(self.state.first_loss), 1))


def _stacked(member_data: Sequence[Any]) -> Any:
    try:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *member_data)
    except ValueError as error:
        raise InputError(
            f"Members of one shape need member_data of one structure and shape ({error}). Add the size to `shapes`."
        ) from error


def _named(tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _shapes(group: SavedGroup) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in group.stored().arrays.items()}
