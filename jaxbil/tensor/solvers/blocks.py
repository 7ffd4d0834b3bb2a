"""Blocks of a few vectors, [outputs, vectors, width], and loops over the outputs that still need work."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxbil.tensor.arrays import einsum

T = TypeVar("T")

_FEW = 3  # up to this many vectors, sums spelt out beat a batch of tiny matmuls


def overlaps(a: Array, b: Array) -> Array:
    if max(a.shape[1], b.shape[1]) > _FEW:
        return einsum("tai,tbi->tab", a, b)
    return jnp.stack([jnp.stack([jnp.sum(x * y, -1) for y in b.swapaxes(0, 1)], 1) for x in a.swapaxes(0, 1)], 1)


def combine(weights: Array, vectors: Array) -> Array:
    """[outputs, a, b] weights of [outputs, a, width] vectors give [outputs, b, width]."""
    if vectors.shape[1] > _FEW:
        return einsum("tab,tai->tbi", weights, vectors)
    return functools.reduce(jnp.add, [weights[:, a, :, None] * vectors[:, a, None] for a in range(vectors.shape[1])])


def without(known: Array, vectors: Array) -> Array:
    """What is left of `vectors` outside the span of the orthonormal `known`."""
    return vectors - combine(overlaps(known, vectors), known)


def orthonormal(vectors: Array) -> Array:
    return _gram_schmidt(vectors)[0]


def log_volume(vectors: Array) -> Array:
    """[outputs]: the log of the volume that each block spans, which for a square one is its |determinant|."""
    return _gram_schmidt(vectors)[1]


def _gram_schmidt(vectors: Array) -> tuple[Array, Array]:
    def add(index: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        done, logs = so_far
        vector = without(done, lax.dynamic_slice_in_dim(vectors, index, 1, axis=1))
        length = jnp.linalg.norm(vector, axis=-1, keepdims=True)
        unit = vector / jnp.where(length > 0, length, 1)
        return lax.dynamic_update_slice_in_dim(done, unit, index, axis=1), logs + jnp.log(length[:, 0, 0])

    return lax.fori_loop(0, vectors.shape[1], add, (jnp.zeros_like(vectors), jnp.zeros(len(vectors), vectors.dtype)))


def over_tiles(chosen: Array, tile: int, update: Callable[[Array, T], T], state: T) -> T:
    """`state = update(slots, state)` for the `chosen` outputs, `tile` at a time. The last tile ends in repeats."""
    order = jnp.argsort(~chosen, stable=True)
    count = jnp.sum(chosen)

    def one_tile(number: Array, state: T) -> T:
        return update(order[jnp.minimum(number * tile + jnp.arange(tile), count - 1)], state)

    return lax.fori_loop(0, (count + tile - 1) // tile, one_tile, state)
