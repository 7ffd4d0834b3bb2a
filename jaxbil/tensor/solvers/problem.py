"""What every solver is given, and what it gives back."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxbil.errors import InputError
from jaxbil.resources import format_bytes
from jaxbil.tensor.factors import Factors


@dataclasses.dataclass(frozen=True)
class Problem:
    """Find `k` eigenpairs per output, with residuals within `tolerance` of its largest |eigenvalue|."""

    factors: Factors
    k: int
    tolerance: float
    risk: float
    budget: int

    @property
    def hidden(self) -> int:
        return self.factors.left.shape[0]

    @property
    def width(self) -> int:
        return self.factors.left.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.factors.out.dtype

    def outputs_that_fit(self, shared: int, each: int) -> int:
        """How many outputs of `each` numbers fit in the budget beside `shared` numbers."""
        return max(0, (self.budget // self.dtype.itemsize - shared) // each)

    def too_small(self, numbers: int) -> InputError:
        return InputError(
            f"One output needs {format_bytes(numbers * self.dtype.itemsize)}, over the memory budget of "
            f"{format_bytes(self.budget)}. Raise memory_budget."
        )


class Solved(NamedTuple):
    """Eigenpairs of the `outputs`, in any order and of any sign. A residual of infinity means "gave up"."""

    outputs: np.ndarray
    values: np.ndarray
    vectors: np.ndarray
    residuals: np.ndarray


def padded(indices: np.ndarray, size: int) -> list[np.ndarray]:
    """Chunks of exactly `size`, the last filled with repeats, so that one compiled shape serves all."""
    return list(np.pad(indices, (0, -len(indices) % size), mode="edge").reshape(-1, size))
