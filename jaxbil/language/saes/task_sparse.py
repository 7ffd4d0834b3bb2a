"""Encoding and decoding that touch only the winners' rows of a matrix [latents, width], also in the gradient.

`winners` and `values` are [tokens, slots], and `x` is [tokens, width]. Each function loops over the slots, because
gathering all at once builds [tokens, slots, width], which leaves a CPU's cache and takes five times as long. The
gradients are written out, because JAX's own would add up a whole matrix for each slot.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbil.sweep.data_parallel import by_parts

_Operands = tuple[Array, Array, Array]


def top_k(scores: Array, k: int) -> Array:
    """The winners: the places of each token's k highest scores."""
    return by_parts(lambda part: lax.top_k(part, k)[1], scores)


@jax.custom_vjp
def encode(encoder: Array, winners: Array, x: Array) -> Array:
    """The product of each token with each of its winners' rows."""
    return lax.map(lambda rows: jnp.sum(encoder[rows] * x, -1), winners.T).T


@jax.custom_vjp
def decode(decoder: Array, winners: Array, values: Array) -> Array:
    """The sum of each token's winners' rows, weighted by their values."""

    def add(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
        rows, weights = slot
        return total + weights[:, None] * decoder[rows], None

    return lax.scan(add, jnp.zeros((len(winners), decoder.shape[1]), decoder.dtype), (winners.T, values.T))[0]


def _matrix_gradient(matrix: Array, winners: Array, values: Array, x: Array) -> Array:
    """Each row is the sum of the tokens on which it won, weighted by its values."""

    def of_tokens(winners: Array, values: Array, x: Array) -> Array:
        def add(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
            rows, weights = slot
            return total.at[rows].add(weights[:, None] * x), None

        return lax.scan(add, jnp.zeros(matrix.shape, matrix.dtype), (winners.T, values.T))[0]

    # XLA would add up the devices' matrices after every slot.
    return by_parts(of_tokens, winners, values, x, summed=True)


def _encode_backward(operands: _Operands, gradient: Array) -> tuple[Array, None, Array]:
    encoder, winners, x = operands
    return _matrix_gradient(encoder, winners, gradient, x), None, decode(encoder, winners, gradient)


def _decode_backward(operands: _Operands, gradient: Array) -> tuple[Array, None, Array]:
    decoder, winners, values = operands
    return _matrix_gradient(decoder, winners, values, gradient), None, encode(decoder, winners, gradient)


encode.defvjp(lambda *operands: (encode(*operands), operands), _encode_backward)
decode.defvjp(lambda *operands: (decode(*operands), operands), _decode_backward)
