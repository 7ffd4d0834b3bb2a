"""Members of one shape, which share one compiled program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbil.resources import in_threads
from jaxbil.sweep.layout import Layout
from jaxbil.sweep.program import State, initial_state, make_program, step_flops
from jaxbil.sweep.task import Member, Task

# A loss can also blow up and stay finite, since Adam's steps are bounded.
_BLOW_UP = 100


class Group:
    """Holds the members' stacked state on the host; a chunk visits the device for many epochs at a time."""

    def __init__(self, task: Task, members: Sequence[Member], numeric: Sequence[str], data: Any) -> None:
        self.task, self.data = task, data
        self.seeds = np.array([member["seed"] for member in members], np.uint32)
        self.hyper = {key: np.array([member[key] for member in members], np.float32) for key in numeric}
        self.epochs_done = 0
        init = jax.jit(functools.partial(initial_state, task))
        states = [jax.device_get(init(*self._settings(index), data)) for index in range(len(members))]
        self.state: State = jax.tree.map(lambda *leaves: np.stack(leaves), *states)

    def _settings(self, index: Any) -> tuple[Any, dict[str, Any]]:
        return self.seeds[index], {key: values[index] for key, values in self.hyper.items()}

    def _arguments(self, chunk: np.ndarray, stop: int) -> tuple[Any, ...]:
        seeds, hyper = self._settings(chunk)
        state = jax.tree.map(lambda leaf: leaf[chunk], self.state)
        return state, seeds[:, 0], hyper, self.data, np.int32(self.epochs_done), np.int32(stop)

    def compile(self, budget: int) -> None:
        """Choose the layout. It compiles once, and again only if the compiler reports too much memory."""
        data_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.data))

        def chunk_bytes(layout: Layout) -> int:
            program = jax.jit(make_program(self.task, layout.vectorize), keep_unused=True)
            self._program = program.lower(*self._arguments(layout.chunks(self.seeds)[0], 0)).compile()
            use: Any = self._program.memory_analysis()
            return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - data_bytes

        flops = step_flops(self.task, *self._settings(0), self.data)
        fastest = Layout.fastest(self.seeds, jax.default_backend(), flops)
        self.layout = fastest.within(budget, len(self.seeds), data_bytes, chunk_bytes)

    def advance(self, epochs: int, on_chunk: Callable[[int], object] = lambda done: None) -> None:
        """Train every member for `epochs` more. `on_chunk` hears each chunk's model-epochs."""
        stop = self.epochs_done + epochs

        def run(chunk: np.ndarray) -> int:
            state = jax.device_get(self._program(*self._arguments(chunk, stop)))
            for stacked, leaf in zip(jax.tree.leaves(self.state), jax.tree.leaves(state), strict=True):
                stacked[chunk] = leaf
            return len(np.unique(chunk))

        for members in in_threads(run, self.layout.chunks(self.seeds), self.layout.workers):
            on_chunk(members * epochs)
        self.epochs_done = stop

    def diverged(self) -> np.ndarray:
        """Per member: is any number not finite, or is the latest loss far above that of the first step?"""
        if self.epochs_done == 0:
            return np.zeros(len(self.seeds), bool)
        losses = self.state.history["loss"][:, : self.epochs_done]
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


def _named(state: State) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
