"""Gemma Scope 1 and 2. Their tensors are those of SAELens's JumpReLU, which is what they are exported as."""

import re
from collections.abc import Collection
from pathlib import Path, PurePath

from jaxbil.language.saes.formats import hook_points
from jaxbil.language.saes.formats.common import origin
from jaxbil.language.saes.formats.hook_points import HookPoint
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.options import Options
from jaxbil.storage.tensors import Tensors

FILES = ("params.npz", "params.safetensors")
_TENSORS = {"w_enc", "w_dec", "b_enc", "b_dec", "threshold"}
_SKIP = "affine_skip_connection"
_SAELENS_NAMES = {"w_enc": "W_enc", "w_dec": "W_dec", _SKIP: "W_skip"}

# What a release's path says.
_LAYER = re.compile(r"(?:^|/)layer_(\d+)[/_]width_")
_SCOPE_1_KIND = re.compile(r"gemma-scope-\d+b-(?:pt|it)-(res|mlp|att|transcoders)\b")
_SCOPE_2_KIND = re.compile(r"(?:^|/)(resid_post|mlp_out|attn_out|transcoder)(?:_all)?/layer_\d+_width_")
# The attention SAEs read the heads before their output projection, which is none of jaxbil's points.
_POINTS = {
    "res": "resid-post",
    "mlp": "mlp-out",
    "att": "blocks.{layer}.attn.hook_z",
    "transcoders": "mlp-normed",  # Gemma Scope 1 folded the norm's gain into the MLP
    "resid_post": "resid-post",
    "mlp_out": "mlp-out",
    "attn_out": "model.layers.{layer}.self_attn.o_proj.input",
    "transcoder": "mlp-in",
}


def is_sae(tensor_names: Collection[str]) -> bool:
    return {name.lower() for name in tensor_names} - {_SKIP} == _TENSORS


def needs_no_config(file: Path) -> bool:
    return file.suffix == ".npz" or file.name in FILES


def check_config(options: Options) -> None:
    """Comes before the weights are fetched, since those of the kinds that span layers have other file names."""
    options.choice("type", ["sae", "transcoder"], "sae")
    options.choice("architecture", ["jump_relu"], "jump_relu")


def convert(options: Options, path: Path) -> SAE:
    """`options` is empty for Gemma Scope 1, and for those folders of Gemma Scope 2 that have no config."""
    tensors = Tensors.open(path)
    encoder, decoder = (name if name in tensors else _SAELENS_NAMES[name] for name in ("w_enc", "w_dec"))
    inputs, latents = tensors.check(encoder, None, options.get("width", int, None))
    _, outputs = tensors.check(decoder, latents, None)
    weights = {
        "encoder": tensors.floats(encoder, inputs, latents).T,
        "encoder_bias": tensors.floats("b_enc", latents),
        "threshold": tensors.floats("threshold", latents),
        "decoder": tensors.floats(decoder, latents, outputs),
        "decoder_bias": tensors.floats("b_dec", outputs),
    }
    if options.get("affine_connection", bool, _SKIP in tensors):
        weights["skip"] = tensors.floats(_SKIP, inputs, outputs).T
    tensors.finish()
    tensors.dtypes = {_SAELENS_NAMES.get(name, name): dtype for name, dtype in tensors.dtypes.items()}

    read = options.get("hf_hook_point_in", str, None)
    written = options.get("hf_hook_point_out", str, read)
    transcoder = options.get("type", str, None) == "transcoder" or written != read or outputs != inputs
    options.refuse_unknown(["model_name", "l0"])
    config = SAEConfig(activation="jumprelu", center=False, transcoder=transcoder)
    return SAE(_hook_point(read, written).applied_to(config), weights, origin("saelens", {}, tensors))


def _hook_point(read: str | None, written: str | None) -> HookPoint:
    if read is None:
        return HookPoint()
    start = hook_points.from_module_end(read) or HookPoint(read)
    end = hook_points.from_module_end(written or read) or HookPoint()
    return HookPoint(start.point, start.layer, end.raw_output)


def hook_point_from_path(file: PurePath) -> HookPoint:
    path = file.as_posix()
    layers = _LAYER.findall(path)
    if not layers:
        return HookPoint("hook_embed") if "/embedding/width_" in path else HookPoint()
    layer = int(layers[-1])
    kinds = _SCOPE_2_KIND.findall(path) or _SCOPE_1_KIND.findall(path)
    return HookPoint(_POINTS[kinds[-1]].format(layer=layer) if kinds else None, layer)
