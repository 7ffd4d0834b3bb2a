"""`load_sae`, and a converter per format."""

import dataclasses
import numbers
import os
from pathlib import Path

from jaxbil.convert import stored
from jaxbil.convert.options import Options
from jaxbil.convert.saes import dictionary_learning, gemma_scope, saelens, sparsify, tdooms
from jaxbil.convert.saes.naming import names_a_transcoder
from jaxbil.convert.saes.parts import REMARKS
from jaxbil.convert.source import Source, local_path
from jaxbil.convert.tensors import embedded_config
from jaxbil.errors import CheckpointError, InputError
from jaxbil.models.sae import SAE, SAEConfig

_WEIGHTS_FILES = {
    "saelens": ("sae_weights.safetensors",),
    "sparsify": ("sae.safetensors",),
    "dictionary_learning": ("ae.pt", "ae.safetensors"),
    "tdooms": ("model.safetensors",),
}


def load_sae(
    path_or_repo: str | os.PathLike[str],
    *,
    layer: int | None = None,
    point: str | None = None,
    expansion: int | None = None,
    k: int | None = None,
    tag: str | None = None,
    input_scale: float | None = None,
    transcoder: bool | None = None,
) -> SAE:
    """An SAE from a folder, or from `owner/repo/folder` on the Hub. The files tell the format.

    Args:
        layer, point, expansion, k, tag: choose from a collection of Pearce et al.'s SAEs, as in
            `load_sae("tdooms/fw-medium", layer=7, point="mlp-out")`.
        input_scale: what the inputs were multiplied by in training, for an SAELens SAE that was saved with
            `expected_average_only_in` and has no `activation_scaler.json` to record it.
        transcoder: whether it predicts another point than it reads, for files that do not say: Gemma Scope's,
            dictionary_learning's and old sparsify ones. By default, it does if its name holds "transcoder".
    """
    if input_scale is not None and not (isinstance(input_scale, numbers.Real) and 0 < input_scale < float("inf")):
        raise InputError(f"input_scale must be a positive number; got {input_scale!r}.")
    if not isinstance(transcoder, bool | None):
        raise InputError(f"transcoder must be True, False or None; got {transcoder!r}.")
    source = Source.of(path_or_repo)
    if any(choice is not None for choice in (layer, point, expansion, k, tag)):
        source = tdooms.locate(source, layer, point, expansion, k, tag)

    # A file that the user names wins over its neighbours: a folder may hold several checkpoints.
    file = local_path(path_or_repo)
    named = file if file.is_file() and file.suffix != ".json" else None
    if not embedded_config(file) and stored.kind_of(source):
        settings, weights = stored.load(source, "sae")
        _no_scale(source, input_scale)
        sae = SAE(SAEConfig(**settings), weights, stored.origin_of(source))
        return _marked(sae, transcoder, source)
    return _load_foreign(source, named, input_scale, transcoder)


def _load_foreign(source: Source, named: Path | None, input_scale: float | None, transcoder: bool | None) -> SAE:
    options = _config(source, named)
    path = options.path
    remarks = Options(path, options.get(REMARKS, dict, {}))
    library = library_of(options)
    if library is None:
        raise CheckpointError(
            f"{path} is not the config of an SAE from tdooms, SAELens, sparsify or dictionary_learning. "
            "Give the SAE's own folder, or choose one of a model's SAEs with layer= and point=."
        )
    sae = _convert(library, options, source, named, input_scale)
    files_say = library in ("saelens", "tdooms") or options.values.get("transcode") is not None
    if files_say and transcoder not in (None, sae.config.transcoder):
        raise InputError(f"{path} says that this is {'no' if transcoder else 'a'} transcoder. Leave transcoder out.")
    sae.config = dataclasses.replace(
        sae.config,
        point=remarks.get("point", str, sae.config.point),
        layer=remarks.get("layer", int, sae.config.layer),
        transcoder=remarks.get("transcoder", bool, sae.config.transcoder),
    )
    if transcoder is None and not files_say and names_a_transcoder(Path(str(source), (named or path).name)):
        transcoder = True
    return _marked(sae, transcoder, source)


def _config(source: Source, named: Path | None) -> Options:
    """An .npz file has no config, and stands for an empty one."""
    if named and (embedded := embedded_config(named)):
        return embedded
    path = named if named and named.suffix == ".npz" else source.require("cfg.json", "config.json", "params.npz")
    return Options(path, {}) if path.suffix == ".npz" else Options.load(path)


def library_of(options: Options) -> str | None:
    """Whose SAE this config describes, if anyone's."""
    keys = options.values.keys()
    if options.path.suffix == ".npz":
        return "gemma_scope"
    if keys & {"d_sae", "hook_point", "hook_name"}:
        return "saelens"
    if options.path.name == "cfg.json":
        return "sparsify" if "d_in" in keys else None
    if "trainer" in keys:
        return "dictionary_learning"
    return "tdooms" if "expansion" in keys else None


def _convert(library: str, options: Options, source: Source, named: Path | None, input_scale: float | None) -> SAE:
    if library != "saelens":
        _no_scale(source, input_scale)
    if library == "gemma_scope":
        return gemma_scope.convert(options.path)
    path = named or source.require(*_WEIGHTS_FILES[library])
    if library == "saelens":
        return saelens.convert(options, path, source, input_scale)
    if library == "sparsify":
        return sparsify.convert(options, path)
    if library == "dictionary_learning":
        return dictionary_learning.convert(options, path)
    return tdooms.convert(options, path)


def _no_scale(source: Source, input_scale: float | None) -> None:
    if input_scale is not None:
        raise InputError(f"{source} needs no input_scale. Leave it out.")


def _marked(sae: SAE, transcoder: bool | None, source: Source) -> SAE:
    """The mark changes where the SAE is accepted, and not what it computes."""
    if transcoder is None:
        return sae
    inputs = sae.weights()["encoder"].shape[1]
    outputs = sae.weights()["decoder"].shape[1]
    if not transcoder and inputs != outputs:
        raise InputError(f"{source} maps {inputs} inputs to {outputs} outputs, so it is no SAE. Leave transcoder out.")
    sae.config = dataclasses.replace(sae.config, transcoder=transcoder)
    return sae
