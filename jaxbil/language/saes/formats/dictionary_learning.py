"""dictionary_learning. Latents keep the file's scale, where that library's loader may normalise the decoder."""

import re
from pathlib import Path

import numpy as np

from jaxbil.errors import CheckpointError
from jaxbil.language.saes.formats.common import (
    Config,
    Weights,
    as_matrices,
    gate_as_threshold,
    matrices,
    origin,
    threshold_as_gate,
)
from jaxbil.language.saes.formats.hook_points import HookPoint, remarks
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.export import Export
from jaxbil.storage.options import Options
from jaxbil.storage.tensors import Tensors
from jaxbil.storage.torch_file import load_torch

FILES = ("ae.pt", "ae.safetensors")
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
_WITH_MATRICES = ("JumpReluAutoEncoder", "MatryoshkaBatchTopKSAE")  # the others hold nn.Linear modules
_GATE = ("r_mag", "gate_bias", "mag_bias")


def convert(options: Options, path: Path) -> SAE:
    trainer = Options(options.path, options.get("trainer", dict))
    name = trainer.choice("dict_class", _CLASSES)
    activation, bias_name, center = _CLASSES[name]
    width = trainer.count("activation_dim")
    latents = trainer.count("dict_size")
    tensors, norm_factor = _open(path)

    weights = _weights(tensors, name, bias_name, width, latents)
    unused = _training_tensors(tensors, name)
    k = trainer.count("k", latents) if activation == "topk" else None
    if k is not None and unused.get("k", k) != k:
        raise CheckpointError(f"{path} has k={unused['k']}, but {options.path} says {k}. Use the config saved with it.")
    tensors.finish()
    for part in weights.keys() & {"encoder_bias", "decoder_bias", "threshold"}:
        weights[part] = weights[part] * norm_factor
    config = _hook_point(options.values).applied_to(SAEConfig(activation=activation, k=k, center=center))
    return SAE(config, weights, origin("dictionary_learning", options.values, tensors, unused))


def as_export(config: SAEConfig, weights: Weights, original: Config) -> Export | None:
    """Only for an SAE that came from this library: its config names the class."""
    trainer = original.get("trainer", {})
    name = trainer.get("dict_class")
    if name not in _CLASSES:
        return None
    activation, bias_name, center = _CLASSES[name]
    if (config.activation, config.center) != (activation, center) or config.k not in (None, trainer.get("k")):
        return None
    if name in _WITH_MATRICES:
        tensors = {**as_matrices(weights), "b_enc": weights["encoder_bias"]}
    else:
        tensors = {
            "encoder.weight": weights["encoder"],
            "decoder.weight": weights["decoder"].T,
            bias_name: weights["decoder_bias"],
        }
        if name == "GatedAutoEncoder":
            tensors.update(zip(_GATE, threshold_as_gate(weights), strict=True))
        else:
            tensors["encoder.bias"] = weights["encoder_bias"]

    if name == "JumpReluAutoEncoder":
        tensors["threshold"] = weights["threshold"]
    elif name.endswith("BatchTopKSAE"):
        if np.ptp(weights["threshold"]):  # these classes have one threshold for all latents
            return None
        tensors["threshold"] = np.asarray(weights["threshold"][0])
    settings = original | remarks(config, _hook_point(original), transcoder=config.transcoder)
    return Export(tensors, settings, "ae.safetensors")


def _hook_point(settings: Config) -> HookPoint:
    """`submodule_name` is free text, so only its customary forms count, and only where the output was read."""
    trainer = settings["trainer"]
    layer = trainer["layer"] if type(trainer.get("layer")) is int else None
    buffer = settings.get("buffer")
    name = re.fullmatch(r"(resid_post|mlp_out)_layer_?\d+", str(trainer.get("submodule_name")))
    if name is None or not isinstance(buffer, dict) or buffer.get("io") != "out":
        return HookPoint(layer=layer)
    return HookPoint(name[1].replace("_", "-"), layer, raw_output=name[1] == "mlp_out")


def _open(path: Path) -> tuple[Tensors, float]:
    """The tensors, and the factor that their biases lack. A finished run has applied it; an interrupted one has not."""
    if path.suffix == ".safetensors":
        return Tensors.open(path), 1
    saved = load_torch(path)
    if isinstance(saved, dict) and "ae" in saved:
        return Tensors.of(path, saved["ae"]), Options(path, saved).positive("norm_factor", 1)
    return Tensors.of(path, saved), 1


def _weights(tensors: Tensors, name: str, bias_name: str, width: int, latents: int) -> Weights:
    if name in _WITH_MATRICES:
        weights = {**matrices(tensors, width, latents, width), "encoder_bias": tensors.floats("b_enc", latents)}
    else:
        weights = {
            "encoder": tensors.floats("encoder.weight", latents, width),
            "decoder": tensors.floats("decoder.weight", width, latents).T,
            "decoder_bias": tensors.floats(bias_name, width),
        }
        if name == "GatedAutoEncoder":
            parts = (tensors.floats(part, latents) for part in _GATE)
            return {**weights, **gate_as_threshold(weights["encoder"], *parts)}
        weights["encoder_bias"] = tensors.floats("encoder.bias", latents)

    if name == "JumpReluAutoEncoder":
        weights["threshold"] = tensors.floats("threshold", latents)
    elif name.endswith("BatchTopKSAE"):
        weights["threshold"] = np.full(latents, tensors.floats("threshold"))
    return weights


def _training_tensors(tensors: Tensors, name: str) -> Weights:
    unused = {}
    if "k" in tensors:
        unused["k"] = tensors.take("k", integer=True)
    if name == "AutoEncoderTopK" and "threshold" in tensors:
        unused["threshold"] = tensors.take("threshold")  # tracked in training, and unused by top-k
    if name == "MatryoshkaBatchTopKSAE":
        unused["group_sizes"] = tensors.take("group_sizes", None, integer=True)  # only the loss uses the groups
    return unused
