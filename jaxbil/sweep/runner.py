"""Running this host's chunks on its devices, and keeping them there."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxbil.runtime import devices
from jaxbil.runtime.resources import in_threads
from jaxbil.sweep.planner import Plan
from jaxbil.sweep.program import State


@dataclasses.dataclass
class _Chunk:
    """`members` is [rows, columns]. `state` and `settings` are on the `site`, or None while the host has the chunk."""

    members: np.ndarray
    site: Sharding
    state: State | None = None
    settings: Any = None
    fetched: bool = True


class Runner:
    """A member stays with the host that it is first dealt to, so that hosts exchange nothing while they train.

    Args:
        state: all members', stacked in host memory. It is current for those that this host trains only after `fetch`.
        settings: gives the program's `(seeds, hyper, member_data)` for a chunk's members.
    """

    def __init__(self, plan: Plan, streams: np.ndarray, state: State, settings: Callable[[np.ndarray], Any]) -> None:
        self._plan = plan
        self._streams = streams
        self._state = state
        self._settings = settings
        dealt = zip(plan.chunking.chunks(streams, self._running()), itertools.cycle(plan.sites))
        self._chunks = [_Chunk(members, site) for members, site in dealt if site in plan.programs]
        self.is_local = np.zeros(len(streams), bool)
        for chunk in self._chunks:
            self.is_local[chunk.members] = True

    @property
    def at_once(self) -> int:
        return 1 if self._plan.serial else self._plan.chunking.workers * len(self._plan.programs)

    def run(self, start: int, stop: int, data: Any) -> Iterator[int]:
        """Train those epochs, on `data` that is placed `WHOLE`. Yields the number of members in each finished chunk."""
        self._repack()
        turns = {site: threading.Semaphore(self._plan.chunking.workers) for site in self._plan.programs}
        copies = {site: devices.copies_on(site, data) for site in self._plan.programs}

        def run_chunk(chunk: _Chunk) -> int:
            with turns[chunk.site]:  # the memory budget allows each device only so many running chunks
                self._run(chunk, copies[chunk.site], np.int32(start), np.int32(stop))
            return len(np.unique(chunk.members))

        yield from in_threads(run_chunk, self._chunks, self.at_once)

    def fetch(self) -> None:
        """Bring the host's state up to date. The devices keep theirs."""
        for chunk in self._chunks:
            self._fetch(chunk)

    def release(self) -> None:
        """Fetch the state, and free the devices of it."""
        for chunk in self._chunks:
            self._release(chunk)

    def _run(self, chunk: _Chunk, data: Any, start: np.int32, stop: np.int32) -> None:
        if chunk.state is None:
            arrays = (rows_of(self._state, chunk.members), self._settings(chunk.members))
            chunk.state, chunk.settings = devices.put_whole(arrays, chunk.site)
        program = self._plan.programs[chunk.site]
        state = jax.block_until_ready(program(chunk.state, *chunk.settings, data, start, stop))
        chunk.state = state
        chunk.fetched = False
        if not self._plan.chunking.resident:
            self._release(chunk)
        elif state.stopped_at is not None:
            self._state.stopped_at[chunk.members] = state.stopped_at

    def _fetch(self, chunk: _Chunk) -> None:
        if not chunk.fetched:
            set_rows(self._state, chunk.members, jax.device_get(chunk.state))
            chunk.fetched = True

    def _release(self, chunk: _Chunk) -> None:
        self._fetch(chunk)
        chunk.state = None
        chunk.settings = None

    def _running(self) -> np.ndarray:
        stopped_at = self._state.stopped_at
        return np.ones(len(self._streams), bool) if stopped_at is None else stopped_at == 0

    def _repack(self) -> None:
        """Close the gaps that stopped members have left, if that spares a chunk."""
        packed = self._plan.chunking.chunks(self._streams, self.is_local & self._running())
        if len(packed) < len(self._chunks):
            self.release()
            self._chunks = list(map(_Chunk, packed, itertools.cycle(self._plan.programs)))


def rows_of(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def set_rows(stacked: State, index: Any, rows: State) -> None:
    for target, leaf in zip(jax.tree.leaves(stacked), jax.tree.leaves(rows), strict=True):
        target[index] = leaf
