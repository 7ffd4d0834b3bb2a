"""What the formats share: the usual names of the matrices, gated encoders, and the record of an SAE's origin."""

import json
from typing import Any

import numpy as np

from jaxbil.language.saes.formats.hook_points import REMARKS
from jaxbil.language.saes.sae import Origin
from jaxbil.storage.tensors import Tensors

Weights = dict[str, np.ndarray]
Config = dict[str, Any]


def matrices(tensors: Tensors, inputs: int, latents: int, outputs: int) -> Weights:
    """`W_enc` [inputs, latents], `W_dec` [latents, outputs] and `b_dec`."""
    return {
        "encoder": tensors.floats("W_enc", inputs, latents).T,
        "decoder": tensors.floats("W_dec", latents, outputs),
        "decoder_bias": tensors.floats("b_dec", outputs),
    }


def as_matrices(weights: Weights) -> Weights:
    """The inverse of `matrices`."""
    return {"W_enc": weights["encoder"].T, "W_dec": weights["decoder"], "b_dec": weights["decoder_bias"]}


def gate_as_threshold(encoder: np.ndarray, log_scale: np.ndarray, gate_bias: np.ndarray, bias: np.ndarray) -> Weights:
    """A gated encoder is a JumpReLU: its gate opens exactly where its magnitude passes a fixed threshold."""
    scale = np.exp(log_scale)
    return {"encoder": encoder * scale[:, None], "encoder_bias": bias, "threshold": bias - scale * gate_bias}


def threshold_as_gate(weights: Weights) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log scale, the gate's bias and the magnitude's bias of a gated encoder with the same latents."""
    bias = weights["encoder_bias"]
    return np.zeros_like(bias), bias - weights["threshold"], bias


def origin(library: str, config: Config, tensors: Tensors, unused: Weights | None = None) -> Origin:
    """Call it once the tensors have been taken."""
    unused = unused or {}
    dtypes = {**tensors.dtypes, **{name: array.dtype.name for name, array in unused.items()}}
    values = {name: array.tolist() for name, array in unused.items()}
    original = {key: value for key, value in config.items() if key != REMARKS}
    return Origin(library, json.dumps(original), json.dumps(dtypes), json.dumps(values))
