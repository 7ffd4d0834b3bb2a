"""The logits that each feature raises and lowers directly, with no later layer in between."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.language.circuits.site import Site
from jaxbil.language.model.parts import Head
from jaxbil.language.model.transformer import parts_of

_TOKENS = 10
_ROWS = 256


class Logits(NamedTuple):
    """[features, 2, tokens]: first the most raised and then the most lowered.

    The `values` are for a unit of activation, less the vocabulary's mean, before the final norm's scale.
    """

    tokens: np.ndarray
    values: np.ndarray


def output_logits(site: Site) -> Logits:
    rows = site.outputs.decoder
    return _logits(site, rows if site.outputs.point == "mlp-out" else site.block.after_mlp.gained(rows))


def input_logits(site: Site) -> Logits:
    """Of the directions of the residual stream that the input features stand for."""
    assert site.inputs is not None
    rows = site.inputs.sae.weights()["decoder"]
    if site.inputs.reads == "mlp-in":
        gain = site.block.mlp_norm.gained(jnp.ones(rows.shape[1]))
        rows = jnp.where(gain == 0, 0, rows / gain)
    return _logits(site, rows)


def _logits(site: Site, rows: Array) -> Logits:
    head = parts_of(site.lm).head
    vocabulary = min(site.lm.config.n_vocab, len(site.lm.tokenizer))  # further rows are padding
    blocks = [
        jax.device_get(_extremes(head, rows[start : start + _ROWS], vocabulary)) for start in range(0, len(rows), _ROWS)
    ]
    return Logits(*map(np.concatenate, zip(*blocks, strict=True)))


@functools.partial(jax.jit, static_argnames="vocabulary")
def _extremes(head: Head, rows: Array, vocabulary: int) -> tuple[Array, Array]:
    logits = head.unembedding(head.norm.gained(head.norm.centred(rows))) - head.unembedding(jnp.zeros_like(rows[:1]))
    logits = logits[:, :vocabulary] - logits[:, :vocabulary].mean(1, keepdims=True)
    count = min(_TOKENS, vocabulary)
    raised, lowered = jax.lax.top_k(logits, count), jax.lax.top_k(-logits, count)
    return jnp.stack([raised[1], lowered[1]], 1), jnp.stack([raised[0], -lowered[0]], 1)
