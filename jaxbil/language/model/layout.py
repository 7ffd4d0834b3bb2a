"""A model's parts with the names of their weights in place of the arrays.

A family of models is one function that returns a `Layout`. The weights then keep the names, the orientation and
the precision of their checkpoint.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbil.language.model.block import Block
from jaxbil.language.model.parts import Embedding, Head, part

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint. Parts that are tied name the same one."""

    name: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Fixed:
    """A vector that follows from the config, such as the rotary frequencies."""

    values: tuple[float, ...]


@part
class Layout:
    embedding: Embedding
    blocks: tuple[Block, ...]
    head: Head

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor that the model needs."""
        return {leaf.name: leaf.shape for leaf in jax.tree.leaves(self) if isinstance(leaf, Stored)}


def filled(parts: T, weights: Mapping[str, Any]) -> T:
    """Some parts of a layout, with their arrays."""

    def array(leaf: Stored | Fixed) -> Any:
        return weights[leaf.name] if isinstance(leaf, Stored) else np.array(leaf.values, np.float32)

    return jax.tree.map(array, parts)
