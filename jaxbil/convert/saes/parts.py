"""Layouts that several formats share."""

import numpy as np

from jaxbil.convert.tensors import Tensors

Weights = dict[str, np.ndarray]


def matrices(tensors: Tensors, inputs: int, latents: int, outputs: int) -> Weights:
    """`W_enc` [inputs, latents], `W_dec` [latents, outputs] and `b_dec`."""
    return {
        "encoder": tensors.floats("W_enc", inputs, latents).T,
        "decoder": tensors.floats("W_dec", latents, outputs),
        "decoder_bias": tensors.floats("b_dec", outputs),
    }


def gate_as_threshold(encoder: np.ndarray, log_scale: np.ndarray, gate_bias: np.ndarray, bias: np.ndarray) -> Weights:
    """A gated encoder is a JumpReLU: its gate opens exactly where its magnitude passes a fixed threshold."""
    scale = np.exp(log_scale)
    return {"encoder": encoder * scale[:, None], "encoder_bias": bias, "threshold": bias - scale * gate_bias}
