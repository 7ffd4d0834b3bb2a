"""The logits of a net with one hidden layer and one output, with a gradient that passes over the batch only once."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxbil.tensor.arrays import einsum


@jax.custom_vjp
def shallow_logits(w1: Array, b1: Array, w2: Array, x: Array) -> Array:
    """`x` is [inputs, examples], and gets no gradient."""
    return _forward(w1, b1, w2, x)[0]


def _forward(w1: Array, b1: Array, w2: Array, x: Array) -> tuple[Array, tuple[Array, ...]]:
    before = einsum("hi,ib->hb", w1, x) + b1[:, None]
    return jnp.sum(w2[:, None] * jnp.maximum(before, 0), 0), (w1, b1, w2, x, before)


def _backward(saved: tuple[Array, ...], errors: Array) -> tuple[Array, Array, Array, None]:
    # An active neuron is linear, so w2's gradient follows from the same sums as the first layer's.
    w1, b1, w2, x, before = saved
    gated = jnp.where(before > 0, errors, 0)
    by_input = einsum("hb,ib->hi", gated, x)
    total = gated.sum(1)
    return w2[:, None] * by_input, w2 * total, jnp.sum(w1 * by_input, 1) + b1 * total, None


shallow_logits.defvjp(_forward, _backward)
