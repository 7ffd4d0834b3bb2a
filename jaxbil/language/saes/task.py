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

from jaxbil.language.saes import task_sparse
from jaxbil.language.saes.activations import Shards
from jaxbil.language.saes.config import SAESettings
from jaxbil.language.saes.task_weights import initial_weights, unit_rows
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.sweep.task_schedules import trapezoid

_REVIVAL_WEIGHT = 1 / 32
_REVIVAL_STRIDE = 4  # the dead latents learn from every fourth token, so that a step costs little more
_PATIENCE = 100  # a latent is dead once the average latent has been active this often without it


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
        return {**initial_weights(key, latents, width, 1 / (1 + overlap)), "idle": jnp.zeros(latents)}

    def loss(weights: Weights, batch: Array, hyper: Hyper) -> Array:
        x = batch[:, hyper["point"].astype(int)] - weights["decoder_bias"]
        encoder = weights["encoder"]
        decoder = unit_rows(weights["decoder"])
        scores = lax.stop_gradient(x @ encoder.T)
        winners = task_sparse.top_k(scores, k)
        values = jax.nn.relu(task_sparse.encode(encoder, winners, x))
        missed = x - task_sparse.decode(decoder, winners, values)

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


def _revival_loss(encoder: Array, decoder: Array, dead: Array, k: int, x: Array, scores: Array, missed: Array) -> Array:
    """The share of what was `missed` that each token's k best dead latents miss too."""
    winners = task_sparse.top_k(jnp.where(dead, scores, -jnp.inf), k)
    values = jax.nn.relu(task_sparse.encode(encoder, winners, x)) * dead[winners]  # fewer than k may be dead
    remaining = missed - task_sparse.decode(decoder, winners, values)
    return jnp.mean(remaining**2) / (jnp.mean(missed**2) + 1e-8)


def _count(activity: Weights, idle: Weights) -> Weights:
    """The update that sets an active latent's count to 0, and adds 1 to the others'."""
    return jax.tree.map(lambda active, steps: jnp.where(active > 0, -steps, 1), activity, idle)


def _gradient_only(term: Array) -> Array:
    return term - lax.stop_gradient(term)
