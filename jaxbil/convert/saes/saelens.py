"""SAELens, with the flat configs before version 6 and the nested ones since."""

import re
from pathlib import Path

import numpy as np

from jaxbil.convert.options import Options
from jaxbil.convert.saes.parts import Weights, gate_as_threshold, matrices
from jaxbil.convert.tensors import Tensors
from jaxbil.errors import CheckpointError, InputError
from jaxbil.models.sae import SAE, SAEConfig

_ACTIVATIONS = {
    "standard": "relu",
    "topk": "topk",
    "abstopk": "abs_topk",
    "jumprelu": "jumprelu",
    "gated": "jumprelu",
    "transcoder": "relu",
    "skip_transcoder": "relu",
    "jumprelu_transcoder": "jumprelu",
    "jumprelu_skip_transcoder": "jumprelu",
}
_PER_INPUT = {"layer_norm": "layer_norm", "constant_norm_rescale": "constant_norm"}
_AVERAGE = "expected_average_only_in"
_POINTS = r"blocks\.(\d+)\.hook_(resid_pre|resid_mid|resid_post|attn_out|mlp_out)"


def convert(options: Options, path: Path, input_scale: float | None) -> SAE:
    inputs = options.count("d_in")
    latents = options.get("d_sae", int, 0) or inputs * options.count("expansion_factor")
    architecture, k = _architecture(options, latents)
    transcoder = "transcoder" in architecture
    normalize = _normalization(options, transcoder, input_scale)
    point, layer = _place(options)
    config = SAEConfig(
        activation=_ACTIVATIONS[architecture],
        k=k,
        center=options.get("apply_b_dec_to_input", bool, True) and not transcoder,
        normalize=normalize,
        transcoder=transcoder,
        point=point,
        layer=layer,
    )
    outputs = options.count("d_out") if transcoder else inputs
    rescale = options.choice("rescale_acts_by_decoder_norm", [False, True] if k else [False], False)
    options.choice("finetuning_scaling_factor", [False], False)
    options.choice("reshape_activations", ["none", "hook_z"], "none")  # hook_z only flattens the heads
    if "metadata" in options.values:  # older configs hold the whole training set-up
        options.warn_of_unknown(["dtype", "device"])

    weights = _weights(Tensors.open(path), architecture, inputs, latents, outputs)
    if rescale:
        norms = np.linalg.norm(weights["decoder"], axis=1, keepdims=True)
        weights["encoder"], weights["encoder_bias"] = weights["encoder"] * norms, weights["encoder_bias"] * norms[:, 0]
        weights["decoder"] = weights["decoder"] / np.where(norms > 0, norms, 1)
    if input_scale is not None:
        weights["encoder"] = weights["encoder"] * input_scale
        weights.update({name: weights[name] / input_scale for name in ("decoder", "decoder_bias")})
    return SAE(config, weights)


def _architecture(options: Options, latents: int) -> tuple[str, int | None]:
    architecture = options.choice("architecture", _ACTIVATIONS, "standard")
    key = "activation_fn_str" if "activation_fn_str" in options.values else "activation_fn"
    # An old config may call a top-k SAE "standard".
    may_be_topk = architecture in ("standard", "topk")
    if options.choice(key, ["relu", "topk"] if may_be_topk else ["relu"], "relu") == "topk":
        architecture = "topk"
    if not architecture.endswith("topk"):
        return architecture, None
    arguments = options.get("activation_fn_kwargs", dict, {})
    return architecture, (Options(options.path, arguments) if "k" in arguments else options).count("k", latents)


def _normalization(options: Options, transcoder: bool, input_scale: float | None) -> str | None:
    choices = ["none", False] if transcoder else ["none", False, True, _AVERAGE, *_PER_INPUT]
    mode = options.choice("normalize_activations", choices, "none")
    if mode in (True, _AVERAGE) and input_scale is None:
        raise CheckpointError(
            f"{options.path} sets normalize_activations to {_AVERAGE}, whose scale is in neither file. Pass "
            "input_scale: sqrt(d_in) over the inputs' mean norm, or 1 if it was already folded into the weights."
        )
    if mode not in (True, _AVERAGE) and input_scale is not None:
        raise InputError(f"{options.path} needs no input_scale. Leave it out.")
    return _PER_INPUT.get(mode)


def _place(options: Options) -> tuple[str | None, int | None]:
    values = {**options.values, **options.get("metadata", dict, {})}
    name = values.get("hook_name") or values.get("hook_point")
    if not isinstance(name, str):
        return None, None
    if match := re.fullmatch(_POINTS, name):
        return match[2].replace("_", "-"), int(match[1])
    match = re.match(r"blocks\.(\d+)\.", name)
    return name, int(match[1]) if match else None


def _weights(tensors: Tensors, architecture: str, inputs: int, latents: int, outputs: int) -> Weights:
    weights = matrices(tensors, inputs, latents, outputs)
    if architecture == "gated":
        parts = (tensors.floats(name, latents) for name in ("r_mag", "b_gate", "b_mag"))
        weights.update(gate_as_threshold(weights["encoder"], *parts))
    else:
        weights["encoder_bias"] = tensors.floats("b_enc", latents)
    if "jumprelu" in architecture:
        weights["threshold"] = tensors.floats("threshold", latents)
    if "skip" in architecture:
        weights["skip"] = tensors.floats("W_skip", outputs, inputs)
    if "scaling_factor" in tensors and not np.allclose(tensors.floats("scaling_factor", latents), 1):
        raise CheckpointError(f"{tensors.path} has a fine-tuned scaling_factor, which jaxbil does not implement.")
    tensors.finish()
    return weights
