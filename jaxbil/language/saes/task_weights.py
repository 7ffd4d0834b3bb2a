"""A top-k SAE's weights while it trains on centred and scaled activations, and the `SAE` that they become."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.sweep.task import Weights

POINTS = ("mlp-in", "mlp-out")


def initial_weights(key: Array, latents: int, width: int, encoder_length: float) -> Weights:
    """Each latent reads the random direction that it writes."""
    directions = unit_rows(jax.random.normal(key, (latents, width)))
    return {"encoder": directions * encoder_length, "decoder": directions, "decoder_bias": jnp.zeros(width)}


def as_sae(weights: Mapping[str, np.ndarray], mean: np.ndarray, scale: float, *, k: int, point: str, layer: int) -> SAE:
    """The SAE for raw activations. Top-k commutes with scaling, so only the bias changes."""
    arrays = {
        "encoder": weights["encoder"],
        "encoder_bias": np.zeros(len(weights["encoder"]), np.float32),
        "decoder": unit_rows(jnp.asarray(weights["decoder"])),
        "decoder_bias": mean + np.float32(scale) * weights["decoder_bias"],
    }
    return SAE(SAEConfig(activation="topk", k=k, point=point, layer=layer), arrays)


def unit_rows(matrix: Array) -> Array:
    return matrix / jnp.linalg.norm(matrix, axis=1, keepdims=True)
