"""The small parts of a transformer. Each is a pytree that computes in its input's precision, whatever it stores."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from jaxbil.language.model.products import times_matrix
from jaxbil.tensor.activations import ACTIVATIONS

T = TypeVar("T")

# An array. In a `Layout`, it is the `Stored` or `Fixed` that stands for one.
Weight = Any

STATIC = {"static": True}  # as a field's metadata: it is a setting, and no array


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def part(cls: type[T]) -> type[T]:
    """A frozen dataclass that is a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def soft_capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


@part
class Linear:
    """`weight` is [outputs, inputs], or [inputs, outputs] if `transposed`. `in_bfloat16` rounds both factors."""

    weight: Weight
    bias: Weight | None = None
    transposed: bool = dataclasses.field(default=False, metadata=STATIC)
    in_bfloat16: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def matrix(self) -> Array:
        """[outputs, inputs], in float32 at least."""
        weight = self.weight.astype(jnp.promote_types(self.weight.dtype, jnp.float32))
        return weight.T if self.transposed else weight

    def __call__(self, x: Array) -> Array:
        return self.biased(self.product(x))

    def product(self, x: Array) -> Array:
        """Without the bias."""
        rows = x.reshape(-1, x.shape[-1])
        y = times_matrix(rows, self.weight, transposed=self.transposed, in_bfloat16=self.in_bfloat16)
        return y.reshape(*x.shape[:-1], -1)

    def biased(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias


@part
class Norm:
    """RMSNorm, LayerNorm, or for the kind "none" the identity. Gemma stores its gains less a `gain_offset` of 1."""

    kind: Literal["rms", "layer", "none"] = dataclasses.field(metadata=STATIC)
    epsilon: float = dataclasses.field(default=0.0, metadata=STATIC)
    gain: Weight | None = None
    bias: Weight | None = None
    gain_offset: float = dataclasses.field(default=0.0, metadata=STATIC)

    def __call__(self, x: Array) -> Array:
        return self.affine(self.normed(x))

    def centred(self, x: Array) -> Array:
        return x - x.mean(-1, keepdims=True) if self.kind == "layer" else x

    def scale(self, x: Array) -> Array:
        """[..., 1]: what each token's centred vector is multiplied by."""
        if self.kind == "none":
            return jnp.ones_like(x[..., :1])
        return jax.lax.rsqrt(jnp.mean(self.centred(x) ** 2, -1, keepdims=True) + self.epsilon)

    def normed(self, x: Array) -> Array:
        """Before the gain and the bias."""
        return self.centred(x) * self.scale(x)

    def gained(self, x: Array) -> Array:
        return x if self.gain is None else x * (self.gain.astype(x.dtype) + self.gain_offset)

    def affine(self, x: Array) -> Array:
        return self.gained(x) if self.bias is None else self.gained(x) + self.bias


NO_NORM = Norm("none")


@part
class Feedforward:
    """`down(activation(gate) * up)` if `gated`, and otherwise `down(activation(gate))`.

    `inputs` holds the gate's projection and then the up projection, or one matrix with both, the gate's rows first.
    """

    inputs: tuple[Linear, ...]
    down: Linear
    activation: str = dataclasses.field(metadata=STATIC)
    gated: bool = dataclasses.field(metadata=STATIC)

    @property
    def is_quadratic(self) -> bool:
        return self.gated and self.activation == "identity"

    def __call__(self, x: Array) -> Array:
        return self.down(self.hidden(*self.preactivations(x)))

    def preactivations(self, x: Array) -> tuple[Array, Array | None]:
        """The gate, and the up projection if there is one."""
        return self.gate_and_up([linear(x) for linear in self.inputs], axis=-1)

    def matrices(self) -> tuple[Array, Array | None]:
        """Those of the `preactivations`, each [hidden, inputs]."""
        return self.gate_and_up([linear.matrix for linear in self.inputs], axis=0)

    def hidden(self, gate: Array, up: Array | None) -> Array:
        activated = ACTIVATIONS[self.activation](gate)
        return activated if up is None else activated * up

    def gate_and_up(self, sides: Sequence[Array], axis: int) -> tuple[Array, Array | None]:
        if not self.gated:
            return sides[0], None
        gate, up = sides if len(sides) == 2 else jnp.split(sides[0], 2, axis)
        return gate, up


@part
class Embedding:
    """`tokens` is [vocabulary, width], and `positions` [context, width] if the model learned them."""

    tokens: Weight
    positions: Weight | None = None
    scale: float = dataclasses.field(default=1.0, metadata=STATIC)
    norm: Norm = NO_NORM

    def __call__(self, tokens: Array, positions: Array) -> Array:
        x = self.tokens[tokens]
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32)) * self.scale
        return self.norm(x if self.positions is None else x + self.positions[positions])


@part
class Head:
    norm: Norm
    unembedding: Linear
    soft_cap: float | None = dataclasses.field(default=None, metadata=STATIC)

    def __call__(self, x: Array) -> Array:
        return soft_capped(self.unembedding(self.norm(x)), self.soft_cap)

    def for_tokens(self, tokens: Array) -> "Head":
        """The head that gives only their logits."""
        linear = self.unembedding
        weight = linear.weight[:, tokens] if linear.transposed else linear.weight[tokens]
        bias = None if linear.bias is None else linear.bias[tokens]
        return dataclasses.replace(self, unembedding=dataclasses.replace(linear, weight=weight, bias=bias))
