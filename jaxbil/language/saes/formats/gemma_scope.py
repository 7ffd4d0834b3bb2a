"""Gemma Scope 1 and 2. Their tensors are those of SAELens's JumpReLU, which is what they are exported as."""

from collections.abc import Collection
from pathlib import Path

from jaxbil.language.saes.formats import common
from jaxbil.language.saes.formats.common import Place, origin
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.options import Options
from jaxbil.storage.tensors import Tensors

FILES = ("params.npz", "params.safetensors")
_TENSORS = {"w_enc", "w_dec", "b_enc", "b_dec", "threshold"}
_SKIP = "affine_skip_connection"
_SAELENS_NAMES = {"w_enc": "W_enc", "w_dec": "W_dec", _SKIP: "W_skip"}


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
    return SAE(_place(read, written).given_to(config), weights, origin("saelens", {}, tensors))


def _place(read: str | None, written: str | None) -> Place:
    if read is None:
        return Place()
    start = common.of_module_end(read) or Place(read)
    end = common.of_module_end(written or read) or Place()
    return Place(start.point, start.layer, end.raw_output)
