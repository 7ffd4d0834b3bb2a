"""Inner products of unit-scale interaction matrices, from their factors and on the device.

`tr(A @ B)` is `out_a @ K @ out_b`, where K[g, h] is the inner product of two hidden units' matrices.
The sums cancel heavily when an output is a small difference of large terms, and squaring the terms spends half of
the digits. So they run in float64 where the device has it, and each norm says whether enough digits are left.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbil.runtime import backends
from jaxbil.tensor.factors import Factors, power_of_two_above

_BLOCK = 1024
# A squared norm below this share of its squared terms has fewer than six correct digits, or in float32 five.
_CANCELLED_IN_FLOAT64 = 1e-9
_CANCELLED_IN_FLOAT32 = 3e-2

Place = Callable[[np.ndarray], Any]


def inner_products(a: Factors, b: Factors) -> np.ndarray:
    """[outputs of a, outputs of b]."""
    inner = np.zeros((len(a.out), len(b.out)))
    with _on_device() as place:
        for rows, units, product in _products(a, b, place):
            inner[rows] += np.asarray(product @ place(b.out[:, units]).T)
    return inner


def norms(factors: Factors) -> tuple[np.ndarray, np.ndarray]:
    """Each output's norm, and the outputs that cancel too far for that norm to be trusted."""
    squares = np.zeros(len(factors.out))
    with _on_device() as place:
        for rows, units, product in _products(factors, factors, place):
            squares[rows] += np.asarray((product * place(factors.out[rows, units])).sum(1))
    return _roots_and_cancelled(squares, _squared_terms(factors))


def norms_of_sums(
    inner: Factors, outputs: int, weights_of: Callable[[slice], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """As `norms`, for many outputs that are weighted sums of the few matrices of `inner`."""
    gram = inner_products(inner, inner)
    inner_terms = _squared_terms(inner)
    squares, terms, scale = np.empty((3, outputs))
    with _on_device() as place:
        placed_gram = place(gram)
        for rows in _blocks(outputs):
            weights = weights_of(rows)
            scale[rows] = power_of_two_above(np.abs(weights).max(1))
            weights /= scale[rows, None]
            placed = place(weights)
            squares[rows] = np.asarray(((placed @ placed_gram) * placed).sum(1))
            terms[rows] = weights**2 @ inner_terms
    unit_norms, cancelled = _roots_and_cancelled(squares, terms)
    return unit_norms * scale, cancelled


def unit_products(left: Any, right: Any, other_left: Any, other_right: Any) -> Any:
    """K, for two sets of hidden units."""
    return ((left @ other_left.T) * (right @ other_right.T) + (left @ other_right.T) * (right @ other_left.T)) / 2


def _products(a: Factors, b: Factors, place: Place) -> Iterator[tuple[slice, slice, Any]]:
    """Blocks of `a.out @ K`, with the outputs of `a` and the hidden units of `b` that each covers."""
    left = place(a.left)
    right = place(a.right)
    for units in _blocks(len(b.left)):
        kernel = unit_products(left, right, place(b.left[units]), place(b.right[units]))
        for rows in _blocks(len(a.out)):
            yield rows, units, place(a.out[rows]) @ kernel


def _squared_terms(factors: Factors) -> np.ndarray:
    """Each output's squared norm if no two of its hidden units' matrices overlapped, to within a factor of two."""
    sizes = np.einsum("hi,hi->h", factors.left, factors.left) * np.einsum("hi,hi->h", factors.right, factors.right)
    return np.einsum("oh,oh,h->o", factors.out, factors.out, sizes)


def _roots_and_cancelled(squares: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    least = _CANCELLED_IN_FLOAT64 if backends.current().has_float64 else _CANCELLED_IN_FLOAT32
    return np.sqrt(np.maximum(squares, 0)), np.flatnonzero(squares < least * terms)


@contextlib.contextmanager
def _on_device() -> Iterator[Place]:
    """Gives a function that moves an array to the device, in its widest float. A CPU's arrays stay NumPy's."""
    backend = backends.current()
    if backend.is_host:
        yield lambda array: np.asarray(array, np.float64)
        return
    with jax.enable_x64(backend.has_float64), jax.default_matmul_precision("highest"):
        yield lambda array: jnp.asarray(array).astype(float)


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]
