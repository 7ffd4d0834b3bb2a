"""The strongest entries of one output's matrix in a large dictionary, found a tile at a time."""

import itertools
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError
from jaxbil.runtime.resources import require_memory, resolve_budget
from jaxbil.tensor.arrays import as_count, as_floats, as_python, einsum
from jaxbil.tensor.factors import finite_matrix, unit_factors
from jaxbil.tensor.interaction import Interaction

_TILE = 2048


class Pairs(NamedTuple):
    """`values[n]` is the interaction of directions `first[n] <= second[n]`, by descending magnitude."""

    first: np.ndarray
    second: np.ndarray
    values: np.ndarray


def strongest_interactions(
    form: Interaction,
    output: int,
    dictionary: Any = None,
    *,
    count: int = 20,
    diagonal: bool = False,
    memory_budget: float | None = None,
) -> Pairs:
    """The `count` largest `|dictionary[i] @ Q @ dictionary[j]|` for the matrix Q of one output.

    Args:
        dictionary: a direction per row, [directions, inputs], which is the transpose of what `compose` takes
            as `before`. By default, the inputs themselves.
        diagonal: also consider each direction's interaction with itself.
        memory_budget: bytes for a tile, beside Q and two copies of the dictionary.

    >>> strongest_interactions(Interaction([[1, 0, 0]], [[0, 1, -4]], [[1]]), 0, count=1)
    Pairs(first=array([0]), second=array([2]), values=array([-2.]))
    """
    if not isinstance(as_python(output), numbers.Integral):
        raise InputError(f"output must be the index of one output; got {output!r}.")
    factors = unit_factors(form.select(output) if isinstance(form, Interaction) else form)
    require_memory(16 * form.n_inputs**2, f"A matrix of {form.n_inputs:,} inputs", "Compose it with fewer inputs.")
    dictionary = np.eye(form.n_inputs, dtype=np.float32) if dictionary is None else dictionary
    directions = as_floats("dictionary", dictionary, directions=None, inputs=form.n_inputs)
    rows = finite_matrix("dictionary", directions)
    count = min(as_count("count", count), math.comb(len(rows) + diagonal, 2))
    tile = max(1, min(_TILE, len(rows), math.isqrt(resolve_budget(memory_budget) // 32)))

    matrix = factors.matrix(0)
    # Spare candidates, so that float64 rather than float32's rounding decides the last places.
    first, second = _candidates(rows, matrix, 2 * count + 64, tile, diagonal)
    values = np.empty(len(first))
    for start in range(0, len(first), _TILE):
        part = slice(start, start + _TILE)
        values[part] = np.sum((rows[first[part]] @ matrix) * rows[second[part]], axis=1)
    order = np.lexsort((second, first, -np.abs(values)))[:count]
    return Pairs(first[order], second[order], values[order] * factors.scale[0])


def _candidates(rows: np.ndarray, matrix: np.ndarray, count: int, tile: int, diagonal: bool) -> np.ndarray:
    """The index pairs of the `count` largest entries, as [2, count]."""
    largest = max(rows.max(), -rows.min()) or 1
    starts = range(0, len(rows), tile)
    blocks = [
        jnp.asarray(np.pad(rows[s : s + tile] / largest, ((0, max(0, s + tile - len(rows))), (0, 0)))) for s in starts
    ]
    unit = jnp.asarray((matrix / (np.abs(matrix).max() or 1)).astype(rows.dtype))
    sizes, pairs, threshold = np.empty(0), np.empty((2, 0), int), -1.0
    for index, (top, block) in enumerate(zip(starts, blocks, strict=True)):
        mapped = einsum("ai,ij->aj", block, unit)
        for left, other in itertools.islice(zip(starts, blocks, strict=True), index, None):
            entries, best = _tile_sizes(mapped, other, left - top + diagonal, len(rows) - left)
            if best <= threshold:
                continue
            flat = np.asarray(entries).ravel()
            found = np.flatnonzero(flat > threshold)
            found = found[_largest(flat[found], count)]
            sizes = np.concatenate([sizes, flat[found]])
            pairs = np.concatenate([pairs, [top + found // tile, left + found % tile]], axis=1)
            kept = _largest(sizes, count)
            sizes, pairs = sizes[kept], pairs[:, kept]
            threshold = sizes.min() if len(sizes) == count else threshold
    return pairs


def _largest(sizes: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(-sizes, count)[:count] if len(sizes) > count else np.arange(len(sizes))


@jax.jit
def _tile_sizes(mapped: Array, other: Array, offset: Array, columns: Array) -> tuple[Array, Array]:
    """A tile's magnitudes and their maximum, with -1 below the diagonal and past the last direction."""
    place = jnp.arange(len(mapped))
    wanted = (place[:, None] < place + offset) & (place < columns)
    sizes = jnp.where(wanted, jnp.abs(einsum("ai,bi->ab", mapped, other)), -1)
    return sizes, sizes.max()
