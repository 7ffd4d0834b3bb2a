"""The residual stream on its way through a model. One compiled block serves every layer, however deep the model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
from jax import Array

from jaxbil.language.model.attention import Cache, Positions, rotation
from jaxbil.language.model.block import Block, Edit, Shortcuts, run_block
from jaxbil.language.model.layout import Layout, filled
from jaxbil.language.model.parts import Embedding, Head, Linear
from jaxbil.runtime.devices import ByRows

T = TypeVar("T")

_embedded = ByRows(Embedding.__call__)
_logits = ByRows(Head.__call__)


@dataclasses.dataclass(frozen=True)
class Parts:
    """A layout with its weights, and with the edits of each layer. `in_bfloat16` is that of every `Linear`."""

    layout: Layout
    weights: Mapping[str, Array]
    edits: Sequence[Sequence[Edit]]
    in_bfloat16: bool = False

    def block(self, layer: int) -> Block:
        return self._filled(self.layout.blocks[layer])

    @property
    def head(self) -> Head:
        return self._filled(self.layout.head)

    def _filled(self, parts: T) -> T:
        def rounding(leaf: Any) -> Any:
            return dataclasses.replace(leaf, in_bfloat16=True) if isinstance(leaf, Linear) else leaf

        if self.in_bfloat16:
            parts = jax.tree.map(rounding, parts, is_leaf=lambda node: isinstance(node, Linear))
        return filled(parts, self.weights)


@dataclasses.dataclass(frozen=True)
class Stream:
    """`x` [rows, tokens, width] is about to enter `layer`. It is immutable, so several passes may branch from it.

    `first` has the first layer's values that later ones read, in a model with `Shortcuts`.
    """

    parts: Parts
    layer: int
    x: Array
    positions: Array
    first: Mapping[str, Array] | None = None

    @classmethod
    def embed(cls, parts: Parts, tokens: Array, positions: Array) -> Self:
        return cls(parts, 0, _embedded(filled(parts.layout.embedding, parts.weights), tokens, positions), positions)

    def read(self, points: Sequence[str]) -> list[Array]:
        """The values at this layer's `points`. Nothing past them is computed."""
        return self._run(points)[0]

    def advance(self, points: Sequence[str] = (), edits: Sequence[Edit] = ()) -> tuple[Self, list[Array]]:
        """The stream after this layer, under any further `edits` of it, and the values at its `points`."""
        later, values, _ = self._advanced(points, edits)
        return later, values

    def advance_cached(self, cache: Cache, start: int) -> tuple[Self, Cache]:
        """For tokens that follow the first `start` of the cache."""
        later, _, updated = self._advanced((), (), cache, start)
        assert updated is not None
        return later, updated

    def up_to(self, layer: int) -> Self:
        stream = self
        while stream.layer < layer:
            stream, _ = stream.advance()
        return stream

    def final(self) -> Array:
        """The residual stream after the last layer."""
        return self.up_to(len(self.parts.layout.blocks)).x

    def logits(self) -> Array:
        return _logits(self.parts.head, self.final())

    def _advanced(
        self, points: Sequence[str], edits: Sequence[Edit], cache: Cache | None = None, start: int = 0
    ) -> tuple[Self, list[Array], Cache | None]:
        kept = Shortcuts.POINTS if self.layer == 0 and self.parts.layout.blocks[0].shortcuts else ()
        [x, *values], cache = self._run(("resid-post", *points, *kept), edits, cache, start)
        first = dict(zip(kept, values[len(points) :], strict=True)) or self.first
        return dataclasses.replace(self, layer=self.layer + 1, x=x, first=first), values[: len(points)], cache

    def _run(
        self, points: Sequence[str], edits: Sequence[Edit] = (), cache: Cache | None = None, start: int = 0
    ) -> tuple[list[Array], Cache | None]:
        block = self.parts.block(self.layer)
        positions = Positions(self.positions, rotation(block.attention.rotary, self.positions), start)
        all_edits = (*self.parts.edits[self.layer], *edits)
        return run_block(block, self.x, positions, all_edits, cache, self.first, points=tuple(map(block.point, points)))
