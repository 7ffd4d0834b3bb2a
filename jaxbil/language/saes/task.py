"""Top-k SAEs whose dead latents are revived, as a task for the sweep engine.

Beside the trained arrays, the weights hold `idle`: the steps since each latent was last active. The dead latents learn
to predict what the live ones miss, which is the auxiliary loss of Gao et al. 2024 (arXiv:2406.04093).
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxbil.language.saes.activations import Shards
from jaxbil.language.saes.config import SAESettings
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.sweep.data_parallel import by_parts
from jaxbil.sweep.task import Hyper, Task, Weights, trapezoid

_REVIVAL_WEIGHT = 1 / 32
_REVIVAL_STRIDE = 4  # the dead latents learn from every fourth token, so that a step costs little more
_PATIENCE = 100  # a latent is dead once the average latent has been active this often without it

_Operands = tuple[Array, Array, Array]


def make_task(settings: SAESettings, width: int, shards: Shards) -> Task:
    """An epoch's data is one shard, [tokens, points, width] with a variance of 1. A member trains on its `point`.

    The recorded loss is the unexplained share of that variance.
    """
    latents = settings.sae_expansion * width
    k = settings.sae_k
    epochs = settings.sae_epochs * shards.count
    steps = epochs * (shards.tokens // settings.sae_batch_size)

    def init(key: Array, hyper: Hyper) -> Weights:
        # Roughly how much of a token its k best random directions add up to. Uncorrected, a large k overshoots.
        overlap = k / width * max(1, 2 * math.log(latents / k))
        directions = unit_rows(jax.random.normal(key, (latents, width)))  # each latent reads what it writes
        encoder = directions * (1 / (1 + overlap))
        return {"encoder": encoder, "decoder": directions, "decoder_bias": jnp.zeros(width), "idle": jnp.zeros(latents)}

    def loss(weights: Weights, batch: Array, hyper: Hyper) -> Array:
        x = batch[:, hyper["point"].astype(int)] - weights["decoder_bias"]
        encoder = weights["encoder"]
        decoder = unit_rows(weights["decoder"])
        scores = lax.stop_gradient(x @ encoder.T)
        winners, values, rebuilt = _forward(encoder, decoder, x, scores, k)
        missed = x - rebuilt

        some = lax.stop_gradient(tuple(array[::_REVIVAL_STRIDE] for array in (x, scores, missed)))
        revival = _revival_loss(encoder, decoder, is_dead(settings, weights), k, *some)
        # The optimiser sees only gradients, and this one counts the tokens on which each latent is active.
        activity = jnp.sum(weights["idle"][winners] * (values > 0))
        return jnp.mean(missed**2) + _gradient_only(_REVIVAL_WEIGHT * revival) + _gradient_only(activity)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        rules = {"learn": optax.adam(trapezoid(settings.sae_learning_rate, steps)), "count": optax.stateless(_count)}
        return optax.multi_transform(rules, lambda tree: {key: "count" if key == "idle" else "learn" for key in tree})

    return Task(
        init=init,
        draw=lambda key, shard, rows: shard[rows],
        loss=loss,
        optimizer=optimizer,
        examples=shards.tokens,
        batch_size=settings.sae_batch_size,
        epochs=epochs,
        batch_axis=0,
    )


def is_dead(settings: SAESettings, weights: Mapping[str, Array] | Mapping[str, np.ndarray]) -> Array:
    activations_a_step = settings.sae_batch_size * settings.sae_k / len(weights["idle"])  # of the average latent
    return jnp.asarray(weights["idle"] >= _PATIENCE / activations_a_step)


def as_sae(config: SAEConfig, weights: Mapping[str, np.ndarray], mean: np.ndarray, scale: float) -> SAE:
    """The SAE for raw activations. Top-k commutes with scaling, so only the bias changes."""
    arrays = {
        "encoder": weights["encoder"],
        "encoder_bias": np.zeros(len(weights["encoder"]), np.float32),
        "decoder": unit_rows(jnp.asarray(weights["decoder"])),
        "decoder_bias": mean + np.float32(scale) * weights["decoder_bias"],
    }
    return SAE(config, arrays)


def unit_rows(matrix: Array) -> Array:
    return matrix / jnp.linalg.norm(matrix, axis=1, keepdims=True)


def _forward(
    encoder: Array, decoder: Array, x: Array, scores: Array, k: int, among: Array | None = None
) -> tuple[Array, Array, Array]:
    """The winners, their values and the reconstruction: what `SAE` computes, in a form whose gradient is sparse."""
    winners = top_k(scores if among is None else jnp.where(among, scores, -jnp.inf), k)
    values = jax.nn.relu(encode(encoder, winners, x))
    if among is not None:  # which may have fewer than k latents
        values *= among[winners]
    return winners, values, decode(decoder, winners, values)


def _revival_loss(encoder: Array, decoder: Array, dead: Array, k: int, x: Array, scores: Array, missed: Array) -> Array:
    """The share of what was `missed` that each token's k best dead latents miss too."""
    remaining = missed - _forward(encoder, decoder, x, scores, k, among=dead)[2]
    return jnp.mean(remaining**2) / (jnp.mean(missed**2) + 1e-8)


def _count(activity: Weights, idle: Weights) -> Weights:
    """The update that sets an active latent's count to 0, and adds 1 to the others'."""
    return jax.tree.map(lambda active, steps: jnp.where(active > 0, -steps, 1), activity, idle)


def _gradient_only(term: Array) -> Array:
    return term - lax.stop_gradient(term)


# Encoding and decoding that touch only the winners' rows of a matrix [latents, width], also in the gradient.
#
# `winners` and `values` are [tokens, slots], and `x` is [tokens, width]. Each function loops over the slots, because
# gathering all at once builds [tokens, slots, width], which leaves a CPU's cache and takes five times as long. The
# gradients are written out, because JAX's own would add up a whole matrix for each slot.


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
