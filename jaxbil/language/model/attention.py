"""Causal attention, with rotary positions, grouped queries and sliding windows."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbil.language.model.parts import NO_NORM, STATIC, Linear, Norm, Weight, part, soft_capped
from jaxbil.tensor.arrays import einsum

Cache = tuple[Array, Array]  # keys and values, each [rows, key heads, length, head width]

_SHORTEST_SPAN = 128
_MOST_SPANS = 8


class Positions(NamedTuple):
    """Where the tokens stand.

    Attributes:
        in_text: [rows or 1, tokens], each token's index in its own text. A token attends to its own text only,
            so a row may hold several texts, or padding on the left.
        rotation: the cosines and sines of the rotary angles, or None.
        start: the first token's index in the cache.
    """

    in_text: Array
    rotation: tuple[Array, Array] | None
    start: Array | int = 0


@part
class Attention:
    """Sizes are per head. Each key head serves `heads // key_heads` query heads.

    Attributes:
        inputs: the query, key and value projections, or one matrix with all three. Its rows hold all queries
            first, or if `interleaved` each head's query, key and value in turn.
        frequencies: of the rotary pairs. If they are fewer than half of the head width, the rest does not turn.
        window: how many tokens a query sees, itself included.
    """

    inputs: tuple[Linear, ...]
    output: Linear
    heads: int = dataclasses.field(metadata=STATIC)
    key_heads: int = dataclasses.field(metadata=STATIC)
    head_width: int = dataclasses.field(metadata=STATIC)
    score_scale: float = dataclasses.field(metadata=STATIC)
    frequencies: Weight | None = None
    query_norm: Norm = NO_NORM
    key_norm: Norm = NO_NORM
    interleaved: bool = dataclasses.field(default=False, metadata=STATIC)
    window: int | None = dataclasses.field(default=None, metadata=STATIC)
    soft_cap: float | None = dataclasses.field(default=None, metadata=STATIC)

    def __call__(self, x: Array, positions: Positions, cache: Cache | None = None) -> tuple[Array, Cache | None]:
        rows, length, _ = x.shape
        query, key, value = (vectors.swapaxes(1, 2) for vectors in self._projected(x))
        query = _rotated(self.query_norm(query), positions.rotation) * self.score_scale
        key = _rotated(self.key_norm(key), positions.rotation)
        query = query.reshape(rows, self.key_heads, -1, length, self.head_width)
        if cache is None:
            mixed = self._mix_in_spans(query, key, value, positions.in_text)
        else:
            keys = jax.lax.dynamic_update_slice_in_dim(cache[0], key, positions.start, 2)
            values = jax.lax.dynamic_update_slice_in_dim(cache[1], value, positions.start, 2)
            cache = (keys, values)
            mixed = self._mix(query, keys, values, positions.in_text, positions.start)
        mixed = mixed.reshape(rows, self.heads, length, self.head_width).swapaxes(1, 2)
        return self.output(mixed.reshape(rows, length, -1)), cache

    def empty_cache(self, length: int, dtype: jnp.dtype) -> Cache:
        zeros = jnp.zeros((1, self.key_heads, length, self.head_width), dtype)
        return zeros, zeros

    def _projected(self, x: Array) -> list[Array]:
        """Queries, keys and values, each [rows, tokens, heads, head width]."""
        by_head = [linear(x).reshape(*x.shape[:2], -1, self.head_width) for linear in self.inputs]
        if len(by_head) == 3:
            return by_head
        if self.interleaved:
            return [by_head[0][:, :, offset::3] for offset in range(3)]
        return jnp.split(by_head[0], [self.heads, self.heads + self.key_heads], axis=2)

    def _mix_in_spans(self, query: Array, key: Array, value: Array, positions: Array) -> Array:
        """Each span of queries meets only the keys up to its end, which skips much of the masked half."""
        length = key.shape[2]
        span = max(_SHORTEST_SPAN, math.ceil(length / _MOST_SPANS))
        mixed = []
        for first in range(0, length, span):
            end = first + span
            keys_and_values = (key[:, :, :end], value[:, :, :end])
            mixed.append(self._mix(query[:, :, :, first:end], *keys_and_values, positions[:, first:end], first))
        return jnp.concatenate(mixed, axis=3)

    def _mix(self, query: Array, key: Array, value: Array, positions: Array, start: Array | int) -> Array:
        """`query` is [rows, key heads, group, tokens, head width], and begins at the key numbered `start`."""
        rows, key_heads, group, length, width = query.shape
        distance = start + jnp.arange(length)[:, None] - jnp.arange(key.shape[2])
        lookback = positions if self.window is None else jnp.minimum(positions, self.window - 1)
        visible = (distance >= 0) & (distance <= lookback[..., None])
        mask = jnp.tile(jnp.where(visible, 0, -jnp.inf), (1, group, 1))[:, None]
        scores = einsum("rhqd,rhkd->rhqk", query.reshape(rows, key_heads, -1, width), key)
        weights = jax.nn.softmax(soft_capped(scores, self.soft_cap) + mask)
        return einsum("rhqk,rhkd->rhqd", weights, value).reshape(query.shape)


@jax.jit
def rotation(frequencies: Array, positions: Array) -> tuple[Array, Array]:
    """Compiled apart from the block, or XLA would compute the same sines again for every head."""
    angles = positions[:, None, :, None] * frequencies.astype(jnp.promote_types(frequencies.dtype, jnp.float32))
    return jnp.cos(angles), jnp.sin(angles)


def _rotated(vectors: Array, rotation: tuple[Array, Array] | None) -> Array:
    if rotation is None:
        return vectors
    cos, sin = rotation
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(vectors, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
