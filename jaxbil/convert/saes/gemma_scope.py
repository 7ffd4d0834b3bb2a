"""Gemma Scope's params.npz. Its tensors are those of SAELens's JumpReLU, which is what it is exported as."""

from pathlib import Path

from jaxbil.convert.saes.parts import matrices, origin
from jaxbil.convert.tensors import Tensors
from jaxbil.models.sae import SAE, SAEConfig

TENSORS = {"W_enc", "W_dec", "b_enc", "b_dec", "threshold"}


def convert(path: Path) -> SAE:
    tensors = Tensors.open(path)
    inputs, latents = tensors.check("W_enc", None, None)
    _, outputs = tensors.check("W_dec", latents, None)
    weights = matrices(tensors, inputs, latents, outputs)
    weights["encoder_bias"] = tensors.floats("b_enc", latents)
    weights["threshold"] = tensors.floats("threshold", latents)
    tensors.finish()
    config = SAEConfig(activation="jumprelu", center=False, transcoder=outputs != inputs)
    return SAE(config, weights, origin("saelens", {}, tensors))
