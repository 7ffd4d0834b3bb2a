"""Gemma Scope's params.npz."""

from pathlib import Path

from jaxbil.convert.saes.parts import matrices
from jaxbil.convert.tensors import Tensors
from jaxbil.models.sae import SAE, SAEConfig


def convert(path: Path) -> SAE:
    tensors = Tensors.open(path)
    inputs, latents = tensors.check("W_enc", None, None)
    weights = matrices(tensors, inputs, latents, inputs)
    weights.update(encoder_bias=tensors.floats("b_enc", latents), threshold=tensors.floats("threshold", latents))
    tensors.finish()
    return SAE(SAEConfig(activation="jumprelu", center=False), weights)
