"""EleutherAI's sparsify."""

import re
from pathlib import Path, PurePath

from jaxbil.language.saes.formats.common import Config, Weights, origin
from jaxbil.language.saes.formats.hook_points import HookPoint, from_module, remarks
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.export import Export
from jaxbil.storage.options import Options
from jaxbil.storage.tensors import Tensors

FILES = ("sae.safetensors",)
_NAMES = {
    "encoder": "encoder.weight",
    "encoder_bias": "encoder.bias",
    "decoder": "W_dec",
    "decoder_bias": "b_dec",
    "skip": "W_skip",
}


def convert(options: Options, path: Path) -> SAE:
    width = options.count("d_in")
    latents = options.get("num_latents", int, 0) or width * options.count("expansion_factor")
    k = options.count("k", latents)
    activation = options.choice("activation", ["topk", "groupmax"], "topk")
    if activation == "groupmax" and latents % k:
        raise options.invalid("k", f"a divisor of the {latents} latents")
    if options.choice("signed", [False, True] if activation == "topk" else [False], False):
        activation = "abs_topk"
    transcoder = options.get("transcode", bool, False)
    skip = options.get("skip_connection", bool, False)
    options.refuse_unknown(["expansion_factor", "normalize_decoder", "multi_topk"])

    tensors = Tensors.open(path)
    weights = {
        "encoder": tensors.floats("encoder.weight", latents, width),
        "encoder_bias": tensors.floats("encoder.bias", latents),
        "decoder": tensors.floats("W_dec", latents, width),
        "decoder_bias": tensors.floats("b_dec", width),
        **({"skip": tensors.floats("W_skip", width, width)} if skip else {}),
    }
    tensors.finish()
    config = SAEConfig(activation=activation, k=k, center=not transcoder, transcoder=transcoder)
    return SAE(config, weights, origin("sparsify", options.values, tensors))


def as_export(config: SAEConfig, weights: Weights, original: Config) -> Export | None:
    latents, width = weights["encoder"].shape
    signed = config.activation == "abs_topk" and original.get("signed")  # only old versions have it
    if config.activation not in ("topk", "groupmax") and not signed:
        return None
    if config.bilinear or config.passthrough or config.normalize or weights["decoder"].shape[1] != width:
        return None
    settings = {**original, "d_in": width, "k": config.k, "activation": "topk" if signed else config.activation}
    if original.get("num_latents") or original.get("expansion_factor", 0) * width != latents:
        settings["num_latents"] = latents
    settings["skip_connection"] = "skip" in weights
    would_pass_for_a_transcoder = "skip" in weights and not config.transcoder
    if not config.center or "transcode" in original or would_pass_for_a_transcoder:
        settings["transcode"] = not config.center
    # An old transcoder subtracts b_dec, which `transcode` would turn off.
    settings |= remarks(config, HookPoint(), transcoder=config.transcoder and config.center)
    tensors = {_NAMES[name]: array for name, array in weights.items()}
    return Export(tensors, settings, "sae.safetensors", "cfg.json")


def hook_point_from_path(file: PurePath, transcoder: bool) -> HookPoint:
    """sparsify names each folder after a module. An SAE reads that module's output, and a transcoder replaces it."""
    folder = file.parent.parent if re.fullmatch(r"seed\d+", file.parent.name) else file.parent
    return from_module(folder.name, reads_input=transcoder) or HookPoint()
