"""Members of one shape, which share one compiled program, and their state from the first step to a checkpoint."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import checkify

from jaxbil.errors import InputError
from jaxbil.runtime import hosts
from jaxbil.runtime.devices import whole_bytes
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.store import Arrays
from jaxbil.sweep.feed import Feed
from jaxbil.sweep.planner import Planner
from jaxbil.sweep.program import State, task_data
from jaxbil.sweep.runner import Runner, rows_of, set_rows
from jaxbil.sweep.snapshot import SavedGroup
from jaxbil.sweep.task import Member, Task

# A loss can also blow up and stay finite, since Adam's steps are bounded.
_BLOW_UP = 100


class Group:
    """Nothing is on a device before the first call of `advance`, or after the last.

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
        self.task = dataclasses.replace(task, optimizer=lambda hyper: _with_raw_keys(task.optimizer(hyper)))
        self._keep = [int(epoch) for epoch in task.keep]
        self._feed = Feed(data)
        self.member_data = None if member_data is None else _stacked(member_data)
        self.seeds = np.array([member["seed"] for member in members], np.uint32)
        self.hyper = {key: np.array([member[key] for member in members], np.float32) for key in hyper_keys}
        # Members with the same stream draw the same batches.
        self.streams = self.seeds if member_data is None else np.arange(len(members))
        self.epochs_done = 0
        self._finished: SavedGroup | None = None
        self._runner: Runner | None = None

        first_data = None if member_data is None else member_data[0]
        self.planner = Planner(self.task, self.streams, hyper_keys, self._feed.first, first_data)
        shapes = self.planner.state
        require_memory(
            2 * len(members) * whole_bytes(shapes),
            f"Holding {len(members)} models",
            "Train fewer or smaller ones at once.",
        )
        self._state: State = jax.tree.map(lambda leaf: np.zeros((len(members), *leaf.shape), leaf.dtype), shapes)

    @property
    def epochs_left(self) -> int:
        return self.task.epochs - self.epochs_done

    @property
    def state(self) -> State:
        """All members', stacked in host memory. Until the end, those that other hosts train are out of date."""
        if self._runner is not None:
            self._runner.fetch()
        return self._state

    @property
    def at_once(self) -> int:
        """How many chunks this host runs at a time."""
        assert self._runner is not None
        return self._runner.at_once

    def draws_beyond_data(self) -> bool:
        """Whether drawing the last row indexes an array out of its bounds."""
        data = task_data(self._feed.first, rows_of(self.member_data, 0))
        rows = np.full(self.task.batch_size, self.task.examples - 1, np.int32)
        error, _ = jax.jit(checkify.checkify(self.task.draw, checkify.index_checks))(jax.random.key(0), data, rows)
        return error.get() is not None

    def compile(self, budget: int) -> None:
        """Get ready to train: choose the chunking, and draw the first weights unless some were restored."""
        self.plan = self.planner.plan(budget)
        self.devices = [device for site in self.plan.sites for device in site.device_set]
        if self.epochs_done == 0:
            for index, seed in enumerate(self.seeds):
                first = self.planner.initial_state(seed, rows_of(self.hyper, index))
                set_rows(self._state, index, jax.device_get(first))
        self._runner = Runner(self.plan, self.streams, self.state, self._settings)

    def advance(self, epochs: int, on_chunk: Callable[[int], object] = lambda done: None, data: Any = None) -> None:
        """Train every member for `epochs` more. `on_chunk` hears each chunk's model-epochs.

        `data`, which is on the devices already, stands in for the group's during these epochs.
        """
        assert self._runner is not None
        stop = self.epochs_done + epochs
        data = self._feed.at(self.epochs_done) if data is None else data
        not_reported = len(self.seeds)
        for members in self._runner.run(self.epochs_done, stop, data):
            on_chunk(members * epochs)
            not_reported -= members
        on_chunk(not_reported * epochs)
        self.epochs_done = stop
        if not self.epochs_left:
            self._runner.release()
            self._exchange(hosts.from_each)

    def send_to_lead(self) -> None:
        """Bring the lead host's `state` up to date. All hosts must call this."""
        if self.epochs_left:  # at the end, every host has it
            self._exchange(hosts.to_lead)

    def saved(self, indices: list[int]) -> SavedGroup:
        """The state, for members at these places in their cohort. A finished group has no use for its optimiser."""
        return self._finished or SavedGroup(
            indices=indices,
            epochs_done=self.epochs_done,
            keep=self._keep,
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
            self._finished = dataclasses.replace(saved, keep=self._keep)  # which format 1 lacks
            return
        stored = saved.stored().arrays
        for name, array in self.saved(saved.indices).stored().arrays.items():
            array[...] = stored[name]

    def _settings(self, chunk: np.ndarray) -> tuple[Any, ...]:
        """The members of a row share their seed and their data."""
        return self.seeds[chunk[:, 0]], rows_of(self.hyper, chunk), rows_of(self.member_data, chunk[:, 0])

    def _exchange(self, send: Callable[[Any], Iterable[Any]]) -> None:
        """`send` the members that this host trains, and take in those that it yields."""
        assert self._runner is not None
        if hosts.several_hosts() and not self.plan.splits_batches:
            local = np.flatnonzero(self._runner.is_local)
            for members, state in send((local, rows_of(self.state, local))):
                set_rows(self._state, members, state)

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


def _with_raw_keys(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The same optimiser, with each key in its state as the key's plain integers, which NumPy can hold."""

    def init(weights: Any) -> Any:
        return _unwrapped(optimizer.init(weights))

    def update(gradient: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        # A fresh state shows which arrays are keys, and of which generator. The compiler drops its computation.
        state = jax.tree.map(_wrapped_like, state, optimizer.init(weights))
        updates, state = optimizer.update(gradient, state, weights)
        return updates, _unwrapped(state)

    return optax.GradientTransformation(init, update)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrapped(state: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _wrapped_like(leaf: Any, fresh: Any) -> Any:
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(fresh)) if _is_key(fresh) else leaf
