"""Members of one shape, which share one compiled program."""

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
from jaxbil.sweep.layout import Layout
from jaxbil.sweep.program import State, initial_state, make_program, step_flops, with_own
from jaxbil.sweep.task import Member, Task

# A loss can also blow up and stay finite, since Adam's steps are bounded.
_BLOW_UP = 100


class Group:
    """Holds the members' stacked state on the host; a chunk visits the devices for many epochs at a time."""

    def __init__(
        self, task: Task, members: Sequence[Member], numeric: Sequence[str], data: Any, own: Sequence[Any] | None = None
    ) -> None:
        self.task, self.data = task, devices.place(data, devices.WHOLE)
        self.seeds = np.array([member["seed"] for member in members], np.uint32)
        self.hyper = {key: np.array([member[key] for member in members], np.float32) for key in numeric}
        self.own = None if own is None else _stacked_data(own)
        self.teams = self.seeds if own is None else np.arange(len(members))
        self.epochs_done = 0
        # Only the data's shapes matter at the start, and those cost nothing to pass.
        self._data_shapes = jax.eval_shape(lambda *both: with_own(*both), data, None if own is None else own[0])
        init = jax.jit(functools.partial(initial_state, task, data=self._data_shapes))
        shapes = jax.eval_shape(init, *self._settings(0))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        require_memory(
            2 * len(members) * size, f"Holding {len(members)} models", "Train fewer or smaller ones at once."
        )
        self.state: State = jax.tree.map(lambda leaf: np.empty((len(members), *leaf.shape), leaf.dtype), shapes)
        for index in range(len(members)):
            self._store(index, jax.device_get(init(*self._settings(index))))

    def _settings(self, index: Any) -> tuple[Any, dict[str, Any]]:
        return self.seeds[index], {key: values[index] for key, values in self.hyper.items()}

    def _store(self, index: Any, state: State) -> None:
        for stacked, leaf in zip(jax.tree.leaves(self.state), jax.tree.leaves(state), strict=True):
            stacked[index] = leaf

    def _arguments(self, chunk: np.ndarray, stop: int, device: Any) -> tuple[Any, ...]:
        seeds, hyper = self._settings(chunk)
        state = jax.tree.map(lambda leaf: leaf[chunk], self.state)
        own = jax.tree.map(lambda leaf: leaf[chunk[:, 0]], self.own)
        data = devices.copy_on(device, self.data)
        return (
            *jax.device_put((state, seeds[:, 0], hyper, own), device),
            data,
            np.int32(self.epochs_done),
            np.int32(stop),
        )

    def compile(self, budget: int) -> None:
        """Choose the layout. It compiles once a device, and again only if the compiler reports too much memory.

        Members never communicate, so each device runs a program of its own. One partitioned program would hold
        them in lockstep, and XLA's partitioner cannot compile the Philox generator.
        """
        data_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.data))
        first, *others = jax.local_devices()

        def compiled(layout: Layout, device: Any) -> Any:
            program = jax.jit(make_program(self.task, layout.vectorize), keep_unused=True)
            return program.lower(*self._arguments(layout.chunks(self.teams)[0], 0, device)).compile()

        def chunk_bytes(layout: Layout) -> int:
            self._programs = {first: compiled(layout, first)}
            use = self._programs[first].memory_analysis()
            return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - data_bytes

        flops = step_flops(self.task, *self._settings(0), self._data_shapes)
        fastest = Layout.fastest(self.teams, jax.default_backend(), flops, len(devices.visible()))
        self.layout = fastest.within(budget, len(self.seeds), data_bytes, chunk_bytes)
        # Batched LAPACK calls wait for XLA's thread pool from inside it, so several at once can deadlock.
        self._serial = 'custom_call_target="lapack_' in (self._programs[first].as_text() or "")
        self.devices = devices.visible()[: len(self.layout.chunks(self.teams))]
        others = [device for device in others if device in self.devices]
        programs = in_threads(functools.partial(compiled, self.layout), others, cpu_cores())
        self._programs.update(zip(others, programs, strict=True))

    @property
    def at_once(self) -> int:
        """How many chunks this host runs at a time."""
        return 1 if self._serial else self.layout.workers * len(self._programs)

    def advance(self, epochs: int, on_chunk: Callable[[int], object] = lambda done: None) -> None:
        """Train every member for `epochs` more. `on_chunk` hears each chunk's model-epochs."""
        stop = self.epochs_done + epochs
        chunks = self.layout.chunks(self.teams, None if self.state.stopped_at is None else self.state.stopped_at == 0)
        ours = [
            (chunk, device) for chunk, device in zip(chunks, itertools.cycle(self.devices)) if device in self._programs
        ]
        turns = {device: threading.Semaphore(self.layout.workers) for device in self._programs}

        def run(job: tuple[np.ndarray, Any]) -> int:
            chunk, device = job
            with turns[device]:  # the memory budget allows each device only so many chunks
                self._store(chunk, jax.device_get(self._programs[device](*self._arguments(chunk, stop, device))))
            return len(np.unique(chunk))

        trained = np.unique([chunk for chunk, _ in ours]).astype(np.int32)
        for members in in_threads(run, ours, self.at_once):
            on_chunk(members * epochs)
        if devices.several_hosts():
            self._exchange(trained)
        on_chunk((len(self.seeds) - len(trained)) * epochs)
        self.epochs_done = stop

    def _exchange(self, trained: np.ndarray) -> None:
        """Give the other hosts the members that this one trained, and take theirs."""
        most = max(1, devices.from_all(np.array([len(trained)], np.int32)).max())
        padded = np.pad(trained, (0, most - len(trained)), constant_values=-1)
        indices, states = devices.from_all((padded, jax.tree.map(lambda leaf: leaf[padded], self.state)))
        self._store(indices[indices >= 0], jax.tree.map(lambda leaf: leaf[indices >= 0], states))

    def diverged(self) -> np.ndarray:
        """Per member: is any number not finite, or is the latest loss far above that of the first step?"""
        if self.epochs_done == 0:
            return np.zeros(len(self.seeds), bool)
        stopped_at = np.zeros(len(self.seeds), int) if self.state.stopped_at is None else self.state.stopped_at
        last = np.where(stopped_at > 0, stopped_at, self.epochs_done)[:, None] - 1
        losses = np.take_along_axis(self.state.history["loss"], np.minimum(np.arange(self.epochs_done), last), 1)
        leaves = jax.tree.leaves((self.state.weights, self.state.optimizer, losses))
        finite = np.all([np.isfinite(leaf).reshape(len(leaf), -1).all(1) for leaf in leaves], axis=0)
        return ~finite | (losses[:, -1] > _BLOW_UP * np.maximum(np.abs(self.state.first_loss), 1))

    def arrays(self) -> dict[str, np.ndarray]:
        """The state under its stored names. A finished group has no more use for its optimiser."""
        arrays = {"diverged": self.diverged(), **_named(self.state)}
        if self.epochs_done == self.task.epochs:
            return {name: array for name, array in arrays.items() if not name.startswith("optimizer/")}
        return arrays

    def restore(self, arrays: dict[str, np.ndarray], epochs_done: int) -> bool:
        """Take over the state that `arrays` saved, and tell whether it fits this task."""
        self.epochs_done = epochs_done
        if {n: a.shape for n, a in arrays.items()} != {n: a.shape for n, a in self.arrays().items()}:
            return False
        for name, leaf in _named(self.state).items():
            leaf[...] = arrays.get(name, leaf)
        return True


def _stacked_data(own: Sequence[Any]) -> Any:
    try:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *own)
    except ValueError as error:
        raise InputError(
            f"Members of one shape need member_data of one structure and shape ({error}). Add the size to `shapes`."
        ) from error


def _named(state: State) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
