"""dictionary_learning. Latents keep the file's scale, where that library's loader may normalise the decoder."""

from pathlib import Path

import numpy as np

from jaxbil.convert.options import Options
from jaxbil.convert.saes.parts import Weights, gate_as_threshold, matrices
from jaxbil.convert.tensors import Tensors
from jaxbil.convert.torch_file import load_torch
from jaxbil.errors import CheckpointError
from jaxbil.models.sae import SAE, SAEConfig

# By class: the activation, the name of the decoder's bias, and whether the input has that bias subtracted.
_CLASSES = {
    "AutoEncoder": ("relu", "bias", True),
    "AutoEncoderNew": ("relu", "decoder.bias", False),
    "GatedAutoEncoder": ("jumprelu", "decoder_bias", True),
    "AutoEncoderTopK": ("topk", "b_dec", True),
    "BatchTopKSAE": ("jumprelu", "b_dec", True),
    "MatryoshkaBatchTopKSAE": ("jumprelu", "b_dec", True),
    "JumpReluAutoEncoder": ("jumprelu", "b_dec", False),
}


def convert(options: Options, path: Path) -> SAE:
    trainer = Options(options.path, options.get("trainer", dict))
    name = trainer.choice("dict_class", _CLASSES)
    activation, bias_name, center = _CLASSES[name]
    width, latents = trainer.count("activation_dim"), trainer.count("dict_size")
    saved = load_torch(path)
    interrupted = isinstance(saved, dict) and "ae" in saved
    tensors = Tensors.of(path, saved["ae"] if interrupted else saved)

    weights = _weights(tensors, name, bias_name, width, latents)
    k = trainer.count("k", latents) if activation == "topk" else None
    if "k" in tensors and (stored := int(tensors.take("k", integer=True))) != (k or stored):
        raise CheckpointError(f"{path} has k={stored}, but {options.path} says {k}. Use the config saved with it.")
    tensors.finish()
    if interrupted:  # a finished run has its biases scaled back to the raw inputs already
        factor = Options(path, saved).get("norm_factor", int | float, 1)
        weights.update({n: weights[n] * factor for n in ("encoder_bias", "decoder_bias", "threshold") if n in weights})
    layer = trainer.values.get("layer")
    return SAE(
        SAEConfig(activation=activation, k=k, center=center, layer=layer if type(layer) is int else None), weights
    )


def _weights(tensors: Tensors, name: str, bias_name: str, width: int, latents: int) -> Weights:
    if name in ("JumpReluAutoEncoder", "MatryoshkaBatchTopKSAE"):
        weights = {**matrices(tensors, width, latents, width), "encoder_bias": tensors.floats("b_enc", latents)}
    else:
        weights = {
            "encoder": tensors.floats("encoder.weight", latents, width),
            "decoder": tensors.floats("decoder.weight", width, latents).T,
            "decoder_bias": tensors.floats(bias_name, width),
        }
        if name == "GatedAutoEncoder":
            parts = (tensors.floats(part, latents) for part in ("r_mag", "gate_bias", "mag_bias"))
            return {**weights, **gate_as_threshold(weights["encoder"], *parts)}
        weights["encoder_bias"] = tensors.floats("encoder.bias", latents)

    if name == "JumpReluAutoEncoder":
        weights["threshold"] = tensors.floats("threshold", latents)
    elif name.endswith("BatchTopKSAE"):
        weights["threshold"] = np.full(latents, tensors.floats("threshold"))
    elif name == "AutoEncoderTopK" and "threshold" in tensors:
        tensors.take("threshold")  # tracked in training, and unused by top-k
    if name == "MatryoshkaBatchTopKSAE":
        tensors.take("group_sizes", None, integer=True)  # only the loss uses the groups
    return weights
