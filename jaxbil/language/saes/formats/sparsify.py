"""EleutherAI's sparsify."""

from pathlib import Path

from jaxbil.language.saes.formats.common import Config, Place, Weights, origin, remarks
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.export import Export
from jaxbil.storage.options import Options
from jaxbil.storage.tensors import Tensors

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


def as_export(config: SAEConfig, weights: Weights, source: Config) -> Export | None:
    latents, width = weights["encoder"].shape
    signed = config.activation == "abs_topk" and source.get("signed")  # only old versions have it
    if config.activation not in ("topk", "groupmax") and not signed:
        return None
    if config.bilinear or config.passthrough or config.normalize or weights["decoder"].shape[1] != width:
        return None
    settings = {**source, "d_in": width, "k": config.k, "activation": "topk" if signed else config.activation}
    if source.get("num_latents") or source.get("expansion_factor", 0) * width != latents:
        settings["num_latents"] = latents
    settings["skip_connection"] = "skip" in weights
    would_pass_for_a_transcoder = "skip" in weights and not config.transcoder
    if not config.center or "transcode" in source or would_pass_for_a_transcoder:
        settings["transcode"] = not config.center
    # An old transcoder subtracts b_dec, which `transcode` would turn off.
    settings |= remarks(config, Place(), transcoder=config.transcoder and config.center)
    tensors = {_NAMES[name]: array for name, array in weights.items()}
    return Export(tensors, settings, "sae.safetensors", "cfg.json")
