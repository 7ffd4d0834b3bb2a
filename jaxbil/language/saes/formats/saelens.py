"""SAELens, with the flat configs before version 6 and the nested ones since."""

from pathlib import Path

import numpy as np

from jaxbil.errors import CheckpointError
from jaxbil.language.saes.formats import saelens_saelens_inputs, saelens_saelens_place
from jaxbil.language.saes.formats.common_parts import (
    Config,
    Weights,
    as_matrices,
    gate_as_threshold,
    matrices,
    origin,
    remarks,
    threshold_as_gate,
)
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.export import Export
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source
from jaxbil.storage.tensors import Tensors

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
_NAMED_POINTS = ("resid-pre", "attn-out", "resid-mid", "mlp-out", "resid-post")
_GATE = ("r_mag", "b_gate", "b_mag")
# Beside the first two, these are what a checkpoint from mid-training adds. They shape only the loss and the start.
_HARMLESS = (
    *("dtype", "device", "decoder_init_norm", "l1_coefficient", "lp_norm", "l1_warm_up_steps", "l0_coefficient"),
    *("l0_warm_up_steps", "target_l0", "use_sparse_activations", "aux_loss_coefficient", "pre_act_loss_coefficient"),
    *("jumprelu_init_threshold", "jumprelu_bandwidth", "jumprelu_sparsity_loss_mode", "jumprelu_tanh_scale"),
    "jumprelu_ste_to_input",
)


def convert(options: Options, path: Path, source: Source, input_scale: float | None) -> SAE:
    inputs = options.count("d_in")
    latents = options.get("d_sae", int, 0) or inputs * options.count("expansion_factor")
    architecture, k = _architecture(options, latents)
    transcoder = "transcoder" in architecture
    normalize, input_scale = saelens_saelens_inputs.normalization(options, source, transcoder, input_scale)
    metadata = saelens_saelens_place.metadata_of(options)
    config = SAEConfig(
        activation=_ACTIVATIONS[architecture],
        k=k,
        center=options.get("apply_b_dec_to_input", bool, True) and not transcoder,
        normalize=normalize,
        transcoder=transcoder,
    )
    config = saelens_saelens_place.place_of(metadata, transcoder).given_to(config)
    saelens_saelens_place.require_settled(metadata)
    outputs = options.count("d_out") if transcoder else inputs
    rescale = options.choice("rescale_acts_by_decoder_norm", [False, True] if k else [False], False)
    options.choice("finetuning_scaling_factor", [False], False)
    options.choice("reshape_activations", ["none", "hook_z"], "none")  # hook_z only flattens the heads
    if "metadata" in options.values:  # older configs hold the whole training set-up
        options.refuse_unknown(_HARMLESS)

    tensors = Tensors.open(path)
    weights = _weights(tensors, architecture, inputs, latents, outputs)
    if rescale:
        norms = np.linalg.norm(weights["decoder"], axis=1, keepdims=True)
        weights["encoder"] = weights["encoder"] * norms
        weights["encoder_bias"] = weights["encoder_bias"] * norms[:, 0]
        weights["decoder"] = weights["decoder"] / np.where(norms > 0, norms, 1)
    if input_scale is not None:
        weights = saelens_saelens_inputs.with_scale(weights, input_scale)
    if saelens_saelens_place.states_centred_input(metadata):
        weights = saelens_saelens_inputs.with_centring(weights, config, options.path)
    return SAE(config, weights, origin("saelens", options.values, tensors))


def as_export(config: SAEConfig, weights: Weights, source: Config) -> Export | None:
    architecture = _architecture_for(config, weights, source)
    if architecture is None:
        return None
    tensors = as_matrices(weights)
    if architecture == "gated":
        tensors.update(zip(_GATE, threshold_as_gate(weights), strict=True))
    else:
        tensors["b_enc"] = weights["encoder_bias"]
    if "jumprelu" in architecture:
        tensors["threshold"] = weights["threshold"]
    if "skip" in architecture:
        tensors["W_skip"] = weights["skip"]

    latents, inputs = weights["encoder"].shape
    settings = {
        **(source or _fresh_config(config)),
        "architecture": architecture,
        "d_in": inputs,
        "d_sae": latents,
        "apply_b_dec_to_input": config.center,
        "normalize_activations": saelens_saelens_inputs.mode_of(config),
    }
    if "transcoder" in architecture:
        settings["d_out"] = weights["decoder"].shape[1]
    if architecture.endswith("topk"):
        settings["k"] = config.k
        settings["rescale_acts_by_decoder_norm"] = False  # loading folded it into the weights
        if "activation_fn_kwargs" in source:
            settings["activation_fn_kwargs"] = {"k": config.k}
    transcodes = "transcoder" in architecture
    implied = saelens_saelens_place.place_of(
        saelens_saelens_place.metadata_of(Options(Path("cfg.json"), settings)), transcodes
    )
    settings |= remarks(config, implied, transcoder=config.transcoder and not transcodes)
    return Export(tensors, settings, "sae_weights.safetensors", "cfg.json")


def _architecture_for(config: SAEConfig, weights: Weights, source: Config) -> str | None:
    """The SAELens class that computes this SAE's function, if there is one."""
    if config.bilinear or config.passthrough:
        return None
    thresholded = config.activation in ("relu", "jumprelu")
    if thresholded and config.transcoder and not config.center and not config.normalize:
        name = "skip_transcoder" if "skip" in weights else "transcoder"
        return f"jumprelu_{name}" if "threshold" in weights else name
    if "skip" in weights or weights["encoder"].shape != weights["decoder"].shape:
        return None
    if not thresholded:
        return {"topk": "topk", "abs_topk": "abstopk"}.get(config.activation)
    if "threshold" not in weights:
        return "standard"
    return "gated" if source.get("architecture") == "gated" else "jumprelu"


def _fresh_config(config: SAEConfig) -> Config:
    # Without a version, SAELens takes a config for the flat kind and drops its metadata.
    metadata = {"sae_lens_version": "6.0.0", "sae_lens_training_version": None, "hook_name": _hook_name(config)}
    return {"dtype": "float32", "device": "cpu", "metadata": metadata}


def _hook_name(config: SAEConfig) -> str | None:
    """TransformerLens's name for the point. Those within the norm have none that means the same in every version."""
    if config.point is not None and config.point.startswith("blocks."):
        return config.point
    if config.point not in _NAMED_POINTS or config.layer is None:
        return None
    return f"blocks.{config.layer}.hook_{config.point.replace('-', '_')}"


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


def _weights(tensors: Tensors, architecture: str, inputs: int, latents: int, outputs: int) -> Weights:
    weights = matrices(tensors, inputs, latents, outputs)
    if architecture == "gated":
        parts = (tensors.floats(name, latents) for name in _GATE)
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
