"""A few matrices, built once, of which every output's matrix is a weighted sum.

They are those of an MLP's outputs if `out` is kept factored, and otherwise those of its hidden units. A batch of
outputs is then one matmul with the table. It holds only the square tiles on and below each diagonal.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.solvers.problem import Part, Problem

_LARGEST_UNIT_TABLE = 2**26  # numbers. It only halves the work, which is not worth gigabytes
# Weights beyond this mean that an output is a small difference of the table's matrices, and is lost in their rounding.
_LARGEST_WEIGHT = 1e4


def rows(problem: Problem) -> int:
    return problem.hidden if problem.inner is None else len(problem.inner)


def entries(width: int) -> int:
    """Of one matrix's tiles."""
    side = _tile_side(width)
    return math.comb(math.ceil(width / side) + 1, 2) * side**2


def cost(problem: Problem) -> float:
    """Of building the table and every output's matrix, in floating-point operations; infinite if it is not worth it."""
    size = rows(problem) * entries(problem.width)
    if problem.inner is None and (problem.outputs < 2 * problem.width or size > _LARGEST_UNIT_TABLE):
        return math.inf
    building = 0 if problem.inner is None else 2 * problem.hidden * size
    return building + problem.outputs * 2 * size


def build(problem: Problem) -> Array:
    """[tiles, rows, entries of a tile]."""
    return _build(*problem.sides, problem.inner)


def weights_of(part: Part) -> tuple[np.ndarray, np.ndarray]:
    """Each output's weight for each row of the table, and whether those give its matrix."""
    weights = part.out if part.after is None else part.after
    usable = np.abs(weights).max(1) <= _LARGEST_WEIGHT
    return np.where(usable[:, None], weights, 0).astype(part.out.dtype), usable


@jax.jit
def combined(table: Array, weights: Array) -> Array:
    """[tiles, outputs, entries of a tile]. One product over all tiles would first copy the table."""
    return lax.map(lambda tile: einsum("or,re->oe", weights, tile), table)


def unpacked(tiles: Array, width: int) -> Array:
    """Those outputs' symmetric matrices, [outputs, width, width]."""
    side = _tile_side(width)
    across = math.ceil(width / side)
    place = np.zeros((across, across), np.int32)
    place[np.tril_indices(across)] = np.arange(len(tiles))
    grid = tiles[np.maximum(place, place.T)].reshape(across, across, -1, side, side)
    is_below = np.tri(across, dtype=bool)[..., None, None, None]
    matrices = jnp.where(is_below, grid, grid.mT).transpose(2, 0, 3, 1, 4)
    return matrices.reshape(-1, across * side, across * side)[:, :width, :width]


def _tile_side(width: int) -> int:
    """Large enough for a fast matmul, and small enough that the tiles on the diagonal waste little."""
    return 32 if width > 512 else 16 if width > 64 else 4


@jax.jit
def _build(left: Array, right: Array, inner: Array | None) -> Array:
    hidden, width = left.shape
    side = _tile_side(width)
    pad = functools.partial(jnp.pad, pad_width=((0, 0), (0, -width % side)))
    left, right = (pad(factor).reshape(hidden, -1, side).swapaxes(0, 1) for factor in (left, right))

    def tile(place: tuple[Array, Array]) -> Array:
        row, column = place
        doubled = left[row, :, :, None] * right[column, :, None] + right[row, :, :, None] * left[column, :, None]
        units = doubled.reshape(hidden, -1) / 2
        return units if inner is None else einsum("rh,he->re", inner, units)

    return lax.map(tile, np.tril_indices(len(left)))
