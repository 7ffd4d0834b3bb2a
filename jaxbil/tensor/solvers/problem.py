"""What every solver is given, and what it gives back."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxbil.errors import InputError
from jaxbil.runtime.backends import Backend
from jaxbil.runtime.resources import cpu_cores, format_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Find `k` eigenpairs per output, with residuals within `tolerance` of its largest |eigenvalue|.

    Attributes:
        left, right: the hidden units, at unit scale. They may be more precise than `dtype`.
        inner: if `out` is kept factored, the few rows of which every output is a combination.
        outputs: how many outputs each device will solve in all. They may come in several parts.
        budget: bytes on each device.
    """

    left: np.ndarray
    right: np.ndarray
    inner: np.ndarray | None
    dtype: np.dtype
    outputs: int
    k: int
    tolerance: float
    risk: float
    budget: int
    backend: Backend

    @property
    def hidden(self) -> int:
        return self.left.shape[0]

    @property
    def width(self) -> int:
        return self.left.shape[1]

    @property
    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        """`left` and `right` in the type that the device computes in."""
        return self.left.astype(self.dtype, copy=False), self.right.astype(self.dtype, copy=False)

    @property
    def workers(self) -> int:
        """Threads for each device. LAPACK gains little from several cores, so each core takes work of its own."""
        return max(1, cpu_cores() // jax.local_device_count()) if self.backend.is_host else 1

    def outputs_that_fit(self, shared: int, each: int) -> int:
        """How many outputs of `each` numbers fit in the budget beside `shared` numbers."""
        return max(0, (self.budget // self.dtype.itemsize - shared) // each)

    def too_small(self, numbers: int) -> InputError:
        return InputError(
            f"One output needs {format_bytes(numbers * self.dtype.itemsize)}, over the memory budget of "
            f"{format_bytes(self.budget)}. Raise memory_budget."
        )


class Part(NamedTuple):
    """Some outputs at unit scale. With `Problem.inner`, `out` is `after @ inner`."""

    out: np.ndarray
    after: np.ndarray | None

    def take(self, outputs: np.ndarray) -> "Part":
        return Part(self.out[outputs], None if self.after is None else self.after[outputs])


class Solved(NamedTuple):
    """Eigenpairs of a part's `outputs`, in any order and of any sign. A residual of infinity means "gave up"."""

    outputs: np.ndarray
    values: np.ndarray
    vectors: np.ndarray
    residuals: np.ndarray


def padded(indices: np.ndarray, size: int) -> list[np.ndarray]:
    """Chunks of exactly `size`, the last filled with repeats, so that one compiled shape serves all."""
    return list(np.pad(indices, (0, -len(indices) % size), mode="edge").reshape(-1, size))
