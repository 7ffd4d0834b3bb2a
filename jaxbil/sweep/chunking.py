"""How a group's members are cut into chunks that suit the device and fit the memory budget."""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import numpy as np

from jaxbil.errors import InputError
from jaxbil.runtime import backends
from jaxbil.runtime.resources import cpu_cores, format_bytes

# From here on a CPU runs members faster in turn, each staying in cache, than side by side.
_LARGE_STEP_FLOPS = 2e7
_CPU_MEMBERS = 40  # side by side on one core: more would fall out of its cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on a device, by the shapes alone.

    Attributes:
        data: that which all members share.
        state: of one member.
        member_data: of one row.
        step: what one member's step needs beside those. This alone is an estimate.
    """

    data: int
    state: int
    member_data: int
    step: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunking:
    """`members` are cut into chunks of `rows` rows. Those are dealt to `devices`, each running `workers` at once.

    A row has `columns` members of one stream: the members that draw the same batches.
    If `resident`, all chunks stay on their devices. Otherwise each waits in host memory for its turn.
    """

    members: int
    rows: int
    columns: int
    vectorize: bool = True
    workers: int = 1
    devices: int = 1
    resident: bool = False

    @classmethod
    def fastest(
        cls, streams: np.ndarray, step_flops: Callable[[], float], devices: int = 1, *, in_step: bool = False
    ) -> Self:
        """The chunking that would be best with unlimited memory. Only a CPU asks for `step_flops`.

        Devices that run `in_step` must meet the same chunks in one order, however many cores their hosts have.
        """
        sharing = math.gcd(*np.unique(streams, return_counts=True)[1].tolist())
        # Of the widths that finish soonest on these devices, the widest shares the most drawing.
        columns = min(_divisors(sharing), key=lambda n: (n * math.ceil(len(streams) / n / devices), -n))
        rows = math.ceil(len(streams) / columns / devices)
        side_by_side = cls(members=len(streams), rows=rows, columns=columns, devices=devices)
        if not backends.current().is_host:
            return side_by_side
        # Several chunks in flight keep every core busy during each other's serial stretches.
        workers = min(cpu_cores(), rows) if devices == 1 and not in_step else 1
        if step_flops() >= _LARGE_STEP_FLOPS:
            waves = rows // workers  # rounded down, so that no chunk is left to run alone
            return dataclasses.replace(side_by_side, rows=1, vectorize=False, workers=math.ceil(rows / waves))
        waves = math.ceil(rows * columns / workers / _CPU_MEMBERS)
        return dataclasses.replace(side_by_side, rows=math.ceil(rows / workers / waves), workers=workers)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def within(self, budget: int, footprint: Footprint, compiled_bytes: Callable[[Self], float]) -> Self:
        """This chunking, shrunk until all that a device holds fits in its `budget`.

        `compiled_bytes` is what one running chunk takes beside the shared data, or infinite if the compiler refuses
        it. It is asked only of chunkings that fit by their shapes, and should remember its answers.
        """
        available = budget - footprint.data
        single = dataclasses.replace(self, rows=1, columns=1)
        if single._held_bytes(footprint) > available:
            raise _too_large(f"at least {format_bytes(single._held_bytes(footprint))}", footprint, budget)

        def estimated_bytes(chunking: Self) -> float:
            return chunking._held_bytes(footprint) + footprint.step * (chunking.size if chunking.vectorize else 1)

        # A CPU gains too little by keeping its chunks to make them smaller for it.
        could_stay = not backends.current().is_host and estimated_bytes(single) <= available - single._idle_bytes(
            footprint
        )
        for resident in (True, False) if could_stay else (False,):
            chunking = dataclasses.replace(self, resident=resident)
            chunking = chunking._shrunk(available, footprint, estimated_bytes)._shrunk(
                available, footprint, compiled_bytes
            )
            needed = compiled_bytes(chunking)
            if needed + resident * chunking._idle_bytes(footprint) <= available:
                workers = min(self.workers, int(available // needed))
                chunking = dataclasses.replace(chunking, workers=workers)
                # On a CPU, the copy that the host keeps for checkpoints lies in the same memory.
                host_copy = self.members * footprint.state if backends.current().is_host else 0
                all_fit = workers * needed + chunking._idle_bytes(footprint, workers) + host_copy <= available
                return dataclasses.replace(chunking, resident=all_fit)
        raise _too_large(format_bytes(needed) if needed < math.inf else "more than a device has", footprint, budget)

    def chunks(self, streams: np.ndarray, running: np.ndarray | None = None) -> np.ndarray:
        """Member indices, [chunks, rows, columns], of the rows in which some member is `running`.

        The last chunk is filled with copies of its last row.
        """
        rows = np.argsort(streams, kind="stable").reshape(-1, self.columns)
        rows = rows if running is None else rows[running[rows].any(1)]
        return np.concatenate([rows, rows[-1:].repeat(-len(rows) % self.rows, 0)]).reshape(-1, self.rows, self.columns)

    def _held_bytes(self, footprint: Footprint) -> int:
        """Of one chunk, between its steps."""
        return self.size * footprint.state + self.rows * footprint.member_data

    def _idle_bytes(self, footprint: Footprint, running: int = 1) -> int:
        """Of a device's chunks beside the `running` ones, if they are resident."""
        chunks = math.ceil(self.members / self.size / self.devices)
        return max(0, chunks - running) * self._held_bytes(footprint)

    def _shrunk(self, available: int, footprint: Footprint, chunk_bytes: Callable[[Self], float]) -> Self:
        """Until one chunk can run in the `available` bytes, or it has a single member."""
        chunking = self
        while chunking.size > 1:
            needed = chunk_bytes(chunking)
            if needed + self.resident * chunking._idle_bytes(footprint) <= available:
                break
            if self.resident:  # all members are held in any case, so only the steps' part shrinks
                always = math.ceil(self.members / self.devices) * chunking._held_bytes(footprint) / chunking.size
                share = (available - always) / max(1, needed - chunking._held_bytes(footprint))
            else:
                share = available / needed
            size = chunking.size // 2 if needed == math.inf else int(chunking.size * share)
            chunking = chunking._cut_to(max(1, min(size, chunking.size - 1)))
        return chunking

    def _cut_to(self, size: int) -> Self:
        columns = max(n for n in _divisors(self.columns) if n <= size)
        all_rows = math.ceil(self.members / columns / self.devices)
        most_rows = size // columns if self.vectorize else 1
        # Even chunks, so that the last one needs little padding.
        rows = math.ceil(all_rows / math.ceil(all_rows / most_rows))
        return dataclasses.replace(self, rows=rows, columns=columns)


def _too_large(needs: str, footprint: Footprint, budget: int) -> InputError:
    remedy = "give less data at a time" if footprint.data > budget else "lower the batch size"
    return InputError(
        f"One member needs {needs} beside {format_bytes(footprint.data)} of data, over "
        f"the memory budget of {format_bytes(budget)}. Raise the budget, or {remedy}."
    )


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
