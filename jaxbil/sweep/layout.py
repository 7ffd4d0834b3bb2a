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


@dataclasses.dataclass(frozen=True)
class Layout:
    """A chunk has `rows` rows of `columns` members; a row shares a seed. `workers` chunks run at once."""

    rows: int
    columns: int
    vectorize: bool
    workers: int = 1

    @classmethod
    def fastest(cls, seeds: np.ndarray, platform: str, step_flops: float) -> Self:
        """The layout that would be best with unlimited memory."""
        columns = math.gcd(*np.unique(seeds, return_counts=True)[1].tolist())
        rows = len(seeds) // columns
        if platform != "cpu":
            return cls(rows, columns, vectorize=True)
        # Several chunks in flight keep every core busy during each other's serial stretches.
        workers = min(cpu_cores(), rows)
        if step_flops >= _LARGE_STEP_FLOPS:
            waves = rows // workers  # rounded down, so that no chunk is left to run alone
            return cls(1, columns, vectorize=False, workers=math.ceil(rows / waves))
        return cls(math.ceil(rows / workers), columns, vectorize=True, workers=workers)

    def within(self, budget: int, members: int, data_bytes: int, chunk_bytes: Callable[[Self], int]) -> Self:
        """This layout, shrunk until the data and the chunks in flight fit in `budget`."""
        layout, room = self, budget - data_bytes
        while (needed := chunk_bytes(layout)) > room:
            size = layout.rows * layout.columns
            if size == 1:
                raise InputError(
                    f"One member needs {format_bytes(needed)} beside {format_bytes(data_bytes)} of data, over "
                    f"the memory budget of {format_bytes(budget)}. Raise the budget, or lower the batch size."
                )
            size = max(1, size * room // needed)
            columns = max(n for n in range(1, min(size, self.columns) + 1) if self.columns % n == 0)
            all_rows = members // columns
            most_rows = size // columns if self.vectorize else 1
            # Even chunks, so that the last one needs little padding.
            rows = math.ceil(all_rows / math.ceil(all_rows / most_rows))
            layout = dataclasses.replace(layout, rows=rows, columns=columns)
        return dataclasses.replace(layout, workers=min(self.workers, room // needed))

    def chunks(self, seeds: np.ndarray) -> np.ndarray:
        """Member indices, [chunks, rows, columns]. The last chunk is filled with copies of its last row."""
        rows = np.argsort(seeds, kind="stable").reshape(-1, self.columns)
        padded = np.pad(rows, ((0, -len(rows) % self.rows), (0, 0)), mode="edge")
        return padded.reshape(-1, self.rows, self.columns)
