"""The leading eigenpairs of symmetric tridiagonal matrices, by bisection and twisted factorisations.

Each recurrence down the rows waits for a division at every step. LAPACK runs one at a time, and this runs those of
all wanted eigenvalues side by side, in the CPU's vector registers.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROWS_AT_ONCE = 4  # with fewer, the loop costs more than its work


def leading_pairs(diagonals: np.ndarray, besides: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each matrix's `k` eigenvalues of largest magnitude, ascending, and their unit eigenvectors as rows.

    The matrices are given as [matrices, n] and [matrices, n - 1], and `k` is at most n / 2. The vectors of
    eigenvalues that nearly coincide are not orthogonal.
    """
    # No eigenvalue is larger, by Gershgorin's theorem.
    bounds = np.abs(diagonals).max(1, keepdims=True) + 2 * np.abs(besides).max(1, keepdims=True)
    scales = np.where(bounds > 0, bounds, 1)
    besides = np.pad(besides / scales, ((0, 0), (1, 1)))
    with jax.enable_x64(diagonals.dtype == np.float64):
        values, vectors = jax.device_get(_of_all(diagonals / scales, besides, k))
    return values * bounds, vectors.copy()


@functools.partial(jax.jit, static_argnames="k")
def _of_all(diagonals: Array, besides: Array, k: int) -> tuple[Array, Array]:
    return jax.vmap(functools.partial(_of_one, k=k))(diagonals, besides)


def _of_one(diagonal: Array, beside: Array, k: int) -> tuple[Array, Array]:
    """`beside[i]` joins row i to the one above, so its first and last entries are zero."""
    rows = len(diagonal)
    lowest, highest = jnp.split(_bisect(diagonal, beside, np.r_[:k, rows - k : rows]), 2)
    # Both ascend, so this takes a run from the lower end, and then the rest from the upper.
    values = jnp.where(-lowest > highest, lowest, highest)
    columns = _eigenvectors(diagonal, beside, values)
    return values, (columns / jnp.linalg.norm(columns, axis=0)).T


def _bisect(diagonal: Array, beside: Array, ranks: np.ndarray) -> Array:
    """The eigenvalues at these places in ascending order. All lie in [-1, 1]."""
    precision = jnp.finfo(diagonal.dtype)
    squares = jnp.maximum(beside**2, precision.tiny)  # a zero pivot then gives infinity, and never NaN

    def count_below(shifts: Array) -> Array:
        """By Sylvester's law of inertia, as many as the shifted matrix has negative pivots."""

        def eliminate(row: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            pivots, count = state
            pivots = diagonal[row] - shifts - squares[row] / pivots
            return pivots, count + jnp.signbit(pivots)

        start = (jnp.ones_like(shifts), jnp.zeros(len(ranks), jnp.int32))
        return lax.fori_loop(0, len(diagonal), eliminate, start, unroll=_ROWS_AT_ONCE)[1]

    def halve(middles: Array, step: Array) -> tuple[Array, None]:
        return middles + jnp.where(count_below(middles) <= ranks, step, -step), None

    steps = 0.5 ** np.arange(1, precision.nmant + 5, dtype=diagonal.dtype)
    return lax.scan(halve, jnp.zeros(len(ranks), diagonal.dtype), steps)[0]


def _eigenvectors(diagonal: Array, beside: Array, values: Array) -> Array:
    """As columns. Elimination from the top and from the bottom meet at the twist, where the vector is largest."""
    shifted = diagonal[:, None] - values
    above, below = beside[:-1, None], beside[1:, None]
    from_top = _pivots(shifted, above, reverse=False)
    from_bottom = _pivots(shifted, below, reverse=True)
    twist = jnp.argmin(jnp.abs(from_top + from_bottom - shifted), axis=0)

    row = jnp.arange(len(diagonal))[:, None]
    upper_part = _running_product(jnp.where(row < twist, -below / from_top, 1), reverse=True)
    lower_part = _running_product(jnp.where(row > twist, -above / from_bottom, 1), reverse=False)
    return upper_part * lower_part


def _pivots(shifted: Array, to_previous: Array, reverse: bool) -> Array:
    smallest = jnp.finfo(shifted.dtype).eps ** 2

    def eliminate(pivots: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        entries, link = row
        pivots = entries - link**2 / pivots
        pivots = jnp.where(jnp.abs(pivots) < smallest, smallest, pivots)
        return pivots, pivots

    return lax.scan(eliminate, jnp.ones_like(shifted[0]), (shifted, to_previous), reverse=reverse)[1]


def _running_product(ratios: Array, reverse: bool) -> Array:
    """In order, since `cumprod` multiplies runs from the middle, which may overflow."""
    return lax.scan(lambda product, row: (product * row,) * 2, jnp.ones_like(ratios[0]), ratios, reverse=reverse)[1]
