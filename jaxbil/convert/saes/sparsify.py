"""EleutherAI's sparsify."""

from pathlib import Path

from jaxbil.convert.options import Options
from jaxbil.convert.tensors import Tensors
from jaxbil.models.sae import SAE, SAEConfig


def convert(options: Options, path: Path) -> SAE:
    width = options.count("d_in")
    latents = options.get("num_latents", int, 0) or width * options.count("expansion_factor")
    k, activation = options.count("k", latents), options.choice("activation", ["topk", "groupmax"], "topk")
    if activation == "groupmax" and latents % k:
        raise options.invalid("k", f"a divisor of the {latents} latents")
    if options.choice("signed", [False, True] if activation == "topk" else [False], False):
        activation = "abs_topk"
    transcoder, skip = options.get("transcode", bool, False), options.get("skip_connection", bool, False)
    options.warn_of_unknown(["expansion_factor", "normalize_decoder", "multi_topk"])

    tensors = Tensors.open(path)
    weights = {
        "encoder": tensors.floats("encoder.weight", latents, width),
        "encoder_bias": tensors.floats("encoder.bias", latents),
        "decoder": tensors.floats("W_dec", latents, width),
        "decoder_bias": tensors.floats("b_dec", width),
        **({"skip": tensors.floats("W_skip", width, width)} if skip else {}),
    }
    tensors.finish()
    return SAE(SAEConfig(activation=activation, k=k, center=not transcoder, transcoder=transcoder), weights)
