"""How a group's members are cut into chunks that suit the device and fit the memory budget."""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import numpy as np

from jaxbil.errors import InputError
from jaxbil.resources import cpu_cores, format_bytes

# From here on a CPU runs members faster in turn, each staying in cache, than side by side.
_LARGE_STEP_FLOPS = 2e7
_CPU_MEMBERS = 40  # side by side on one core: more would fall out of its cache


@dataclasses.dataclass(frozen=True)
class Layout:
    """Chunks of `rows` rows are dealt to `devices`, each of which runs `workers` at once.

    A row has `columns` members of one stream: the members that draw the same batches.
    """

    rows: int
    columns: int
    vectorize: bool
    workers: int = 1
    devices: int = 1

    @classmethod
    def fastest(cls, streams: np.ndarray, platform: str, step_flops: float, devices: int = 1) -> Self:
        """The layout that would be best with unlimited memory."""
        sharing = math.gcd(*np.unique(streams, return_counts=True)[1].tolist())
        # Of the widths that finish soonest on these devices, the widest shares the most drawing.
        columns = min(_divisors(sharing), key=lambda n: (n * math.ceil(len(streams) / n / devices), -n))
        rows = math.ceil(len(streams) / columns / devices)
        if platform != "cpu":
            return cls(rows, columns, vectorize=True, devices=devices)
        # Several chunks in flight keep every core busy during each other's serial stretches.
        workers = min(cpu_cores(), rows) if devices == 1 else 1
        if step_flops >= _LARGE_STEP_FLOPS:
            waves = rows // workers  # rounded down, so that no chunk is left to run alone
            return cls(1, columns, vectorize=False, workers=math.ceil(rows / waves), devices=devices)
        waves = math.ceil(rows * columns / workers / _CPU_MEMBERS)
        return cls(math.ceil(rows / workers / waves), columns, vectorize=True, workers=workers, devices=devices)

    def within(self, budget: int, members: int, data_bytes: int, chunk_bytes: Callable[[Self], int]) -> Self:
        """This layout, shrunk until the data and the chunks in flight fit in each device's `budget`."""
        layout = self
        room = budget - data_bytes
        while (needed := chunk_bytes(layout)) > room:
            size = layout.rows * layout.columns
            if size == 1:
                raise InputError(
                    f"One member needs {format_bytes(needed)} beside {format_bytes(data_bytes)} of data, over "
                    f"the memory budget of {format_bytes(budget)}. Raise the budget, or lower the batch size."
                )
            size = max(1, size * room // needed)
            columns = max(n for n in _divisors(self.columns) if n <= size)
            all_rows = math.ceil(members / columns / self.devices)
            most_rows = size // columns if self.vectorize else 1
            # Even chunks, so that the last one needs little padding.
            rows = math.ceil(all_rows / math.ceil(all_rows / most_rows))
            layout = dataclasses.replace(layout, rows=rows, columns=columns)
        return dataclasses.replace(layout, workers=min(self.workers, room // needed))

    def chunks(self, streams: np.ndarray, running: np.ndarray | None = None) -> np.ndarray:
        """Member indices, [chunks, rows, columns], of the rows in which some member is `running`.

        The last chunk is filled with copies of its last row.
        """
        rows = np.argsort(streams, kind="stable").reshape(-1, self.columns)
        rows = rows if running is None else rows[running[rows].any(1)]
        return np.concatenate([rows, rows[-1:].repeat(-len(rows) % self.rows, 0)]).reshape(-1, self.rows, self.columns)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
