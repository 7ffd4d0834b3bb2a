"""Causal attention, with rotary positions, grouped queries and sliding windows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbil.language.model.parts import NO_NORM, STATIC, Linear, Norm, Weight, part, soft_capped
from jaxbil.language.model.products import kept_apart
from jaxbil.tensor.arrays import einsum

Cache = tuple[Array, Array]  # what a layer keeps of the earlier tokens while it generates
Rotation = tuple[Array, Array]  # the cosines and sines of the rotary angles, each [..., 1, tokens, pairs]
Hook = Callable[[str, Array], Array]  # is shown the value at a hook point, and returns the one to go on with

_SHORTEST_SPAN = 128
_MOST_SPANS = 8


class Positions(NamedTuple):
    """Where the tokens stand.

    Attributes:
        in_text: [rows or 1, tokens], each token's index in its own text. A token attends to its own text only,
            so a row may hold several texts, or padding on the left.
        rotation: None if the positions are not rotary.
        start: the first token's index in the cache.
    """

    in_text: Array
    rotation: Rotation | None
    start: Array | int = 0


@part
class Rotary:
    """How queries and keys turn with their position.

    Attributes:
        frequencies: of the pairs. If they are fewer than half of the head width, the rest does not turn.
        amplitude: what the pairs are also multiplied by, as in YaRN.
        in_bfloat16: whether the model was trained with its sines and cosines so rounded.
    """

    frequencies: Weight
    amplitude: float = dataclasses.field(default=1.0, metadata=STATIC)
    in_bfloat16: bool = dataclasses.field(default=False, metadata=STATIC)


@part
class Attention:
    """Sizes are per head. Each key head serves `heads // key_heads` query heads.

    Attributes:
        inputs: the query, key and value projections, or one matrix with all three. Its rows hold all queries
            first, or if `interleaved` each head's query, key and value in turn.
        norms_across_heads: whether the queries of all heads are normed as one vector, and so too the keys.
        gated: whether each head's query is followed by a gate for its output, in the rows of its projection.
        window: how many tokens a query sees, itself included.
    """

    inputs: tuple[Linear, ...]
    output: Linear
    heads: int = dataclasses.field(metadata=STATIC)
    key_heads: int = dataclasses.field(metadata=STATIC)
    head_width: int = dataclasses.field(metadata=STATIC)
    score_scale: float = dataclasses.field(metadata=STATIC)
    rotary: Rotary | None = None
    query_norm: Norm = NO_NORM
    key_norm: Norm = NO_NORM
    norms_across_heads: bool = dataclasses.field(default=False, metadata=STATIC)
    gated: bool = dataclasses.field(default=False, metadata=STATIC)
    interleaved: bool = dataclasses.field(default=False, metadata=STATIC)
    window: int | None = dataclasses.field(default=None, metadata=STATIC)
    soft_cap: float | None = dataclasses.field(default=None, metadata=STATIC)

    def __call__(
        self, x: Array, positions: Positions, cache: Cache | None, hook: Hook, *, may_use_spans: bool
    ) -> tuple[Array, Cache | None]:
        """Spans compute the pattern piece by piece, so they are for passes whose `hook` leaves it as it is."""
        projected = [linear(x) for linear in self.inputs]
        query, key, value = hooked_vectors(hook, *self.vectors(projected, positions.rotation))
        if cache is not None:
            key = jax.lax.dynamic_update_slice_in_dim(cache[0], key, positions.start, 2)
            value = jax.lax.dynamic_update_slice_in_dim(cache[1], value, positions.start, 2)
            cache = (key, value)
        scores = hook("attn-scores", self.scores(query, key))
        visible = visible_keys(positions.in_text, positions.start, key.shape[2], self.window)
        pattern = hook("attn-pattern", self.pattern(scores, visible))
        if may_use_spans and cache is None and x.shape[1] > _SHORTEST_SPAN:
            # The compiler drops an unread pattern. Fused into the spans, each key would be rotated once for each.
            mixed = kept_apart(self._mixed_in_spans, query, key, value, positions.in_text)
        else:
            mixed = self.mixed(pattern, value)
        return written(self, projected, mixed, hook), cache

    def empty_cache(self, length: int, dtype: jnp.dtype) -> Cache:
        """Keys and values."""
        zeros = jnp.zeros((1, self.key_heads, length, self.head_width), dtype)
        return zeros, zeros

    def vectors(self, projected: Sequence[Array], rotation: Rotation | None) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each [..., heads, tokens, head width], from what the `inputs` give."""
        by_head = [array.reshape(*array.shape[:-1], -1, self.head_width) for array in projected]
        if len(by_head) == 1 and self.interleaved:
            by_head = [by_head[0][..., offset::3, :] for offset in range(3)]
        elif len(by_head) == 1:
            by_head = jnp.split(by_head[0], [self.heads, self.heads + self.key_heads], axis=-2)

        def normed(norm: Norm, vectors: Array) -> Array:
            if self.norms_across_heads:
                return norm(vectors.reshape(*vectors.shape[:-2], -1)).reshape(vectors.shape).swapaxes(-3, -2)
            return norm(vectors.swapaxes(-3, -2))

        query, key, value = by_head
        query = normed(self.query_norm, query[..., ::2, :] if self.gated else query)
        return _rotated(query, rotation), _rotated(normed(self.key_norm, key), rotation), value.swapaxes(-3, -2)

    def gate(self, projected: Sequence[Array], mixed: Array) -> Array | None:
        """What the heads' outputs, `mixed` [..., tokens, heads, head width], are multiplied by."""
        return jax.nn.sigmoid(projected[0].reshape(*mixed.shape[:-1], 2, -1)[..., 1, :]) if self.gated else None

    def scores(self, query: Array, key: Array) -> Array:
        """[..., heads, query, key], also of the keys that a query cannot see."""
        products = einsum("...hqd,...hkd->...hqk", _grouped(query * self.score_scale, key.shape[-3]), key)
        return soft_capped(products, self.soft_cap).reshape(*query.shape[:-1], -1)

    def pattern(self, scores: Array, visible: Array) -> Array:
        """`visible` is [..., query, key]."""
        mask = jnp.tile(jnp.where(visible, 0, -jnp.inf), (self.heads // self.key_heads, 1))[..., None, :, :]
        return jax.nn.softmax(_grouped(scores, self.key_heads) + mask).reshape(scores.shape)

    def mixed(self, pattern: Array, value: Array) -> Array:
        """Each head's output, [..., heads, query, head width]."""
        mixed = einsum("...hqk,...hkd->...hqd", _grouped(pattern, self.key_heads), value)
        return mixed.reshape(*pattern.shape[:-1], -1)

    def _mixed_in_spans(self, query: Array, key: Array, value: Array, positions: Array) -> Array:
        """Each span of queries meets only the keys up to its end, which skips much of the masked half."""
        length = key.shape[2]
        span = max(_SHORTEST_SPAN, math.ceil(length / _MOST_SPANS))
        mixed = []
        for first in range(0, length, span):
            end = min(first + span, length)
            scores = self.scores(query[:, :, first:end], key[:, :, :end])
            pattern = self.pattern(scores, visible_keys(positions[:, first:end], first, end, self.window))
            mixed.append(self.mixed(pattern, value[:, :, :end]))
        return jnp.concatenate(mixed, axis=2)


def hooked_vectors(hook: Hook, *vectors: Array) -> list[Array]:
    """The queries, keys and values, which a hook sees with the tokens before the heads."""
    points = ("attn-query", "attn-key", "attn-value")
    return [hook(point, array.swapaxes(1, 2)).swapaxes(1, 2) for point, array in zip(points, vectors, strict=True)]


def written(attention: Any, projected: Sequence[Array], mixed: Array, hook: Hook) -> Array:
    """What the heads' `mixed` values come to, through any gate and the output matrix."""
    heads = mixed.swapaxes(1, 2)
    gate = attention.gate(projected, heads)
    heads = hook("attn-heads", heads if gate is None else gate * heads)
    return attention.output(heads.reshape(*heads.shape[:2], -1))


def visible_keys(positions: Array, start: Array | int, keys: int, window: int | None = None) -> Array:
    """[rows, query, key], for queries that begin at the key numbered `start`."""
    distance = start + jnp.arange(positions.shape[1])[:, None] - jnp.arange(keys)
    lookback = positions if window is None else jnp.minimum(positions, window - 1)
    return (distance >= 0) & (distance <= lookback[..., None])


def _grouped(array: Array, key_heads: int) -> Array:
    """[..., heads, query, n] with the queries of the heads that share their keys in one axis."""
    return array.reshape(*array.shape[:-3], key_heads, -1, array.shape[-1])


@jax.jit
def rotation(rotary: Rotary | None, positions: Array) -> Rotation | None:
    """Compiled apart from the block, or XLA would compute the same sines again for every head."""
    if rotary is None:
        return None
    frequencies = rotary.frequencies.astype(jnp.promote_types(rotary.frequencies.dtype, jnp.float32))
    angles = positions[..., None, :, None] * frequencies
    tables = rotary.amplitude * jnp.cos(angles), rotary.amplitude * jnp.sin(angles)
    # XLA may skip a conversion that is undone at once, but never this.
    return jax.tree.map(lambda table: jax.lax.reduce_precision(table, 8, 7), tables) if rotary.in_bfloat16 else tables


def _rotated(vectors: Array, rotation: Rotation | None) -> Array:
    if rotation is None:
        return vectors
    cos, sin = rotation
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(vectors, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
