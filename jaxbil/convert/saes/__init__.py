"""`load_sae`, and a converter per format."""

import numbers
import os
from pathlib import Path

from jaxbil.convert import stored
from jaxbil.convert.options import Options
from jaxbil.convert.saes import dictionary_learning, gemma_scope, saelens, sparsify, tdooms
from jaxbil.convert.source import Source
from jaxbil.errors import CheckpointError, InputError
from jaxbil.models.sae import SAE, SAEConfig


def load_sae(
    path_or_repo: str | os.PathLike[str],
    *,
    layer: int | None = None,
    point: str | None = None,
    expansion: int | None = None,
    k: int | None = None,
    tag: str | None = None,
    input_scale: float | None = None,
) -> SAE:
    """An SAE from a folder, or from `owner/repo/folder` on the Hub. The files tell the format.

    Args:
        layer, point, expansion, k, tag: choose from a collection of Pearce et al.'s SAEs, as in
            `load_sae("tdooms/fw-medium", layer=7, point="mlp-out")`.
        input_scale: what the inputs were multiplied by in training, for an SAELens SAE that was saved with
            `expected_average_only_in` and so does not record it.
    """
    if input_scale is not None and not (isinstance(input_scale, numbers.Real) and 0 < input_scale < float("inf")):
        raise InputError(f"input_scale must be a positive number; got {input_scale!r}.")
    source = Source.of(path_or_repo)
    if any(choice is not None for choice in (layer, point, expansion, k, tag)):
        source = tdooms.locate(source, layer, point, expansion, k, tag)

    # A file that the user names wins over its neighbours: a folder may hold several checkpoints.
    file = Path(path_or_repo).expanduser()
    named = file if file.is_file() and file.suffix != ".json" else None
    if stored.kind_of(source):
        settings, weights = stored.load(source, "sae")
        _no_scale(source, input_scale)
        return SAE(SAEConfig(**settings), weights)
    return _convert(source, named, input_scale)


def _no_scale(source: Source, input_scale: float | None) -> None:
    if input_scale is not None:
        raise InputError(f"{source} needs no input_scale. Leave it out.")


def _convert(source: Source, named: Path | None, input_scale: float | None) -> SAE:
    path = named if named and named.suffix == ".npz" else source.require("cfg.json", "config.json", "params.npz")
    options = Options(path, {}) if path.suffix == ".npz" else Options.load(path)
    if {"d_sae", "hook_point", "hook_name"} & options.values.keys():
        return saelens.convert(options, named or source.require("sae_weights.safetensors"), input_scale)
    _no_scale(source, input_scale)
    if path.suffix == ".npz":
        return gemma_scope.convert(path)
    if path.name == "cfg.json":
        return sparsify.convert(options, named or source.require("sae.safetensors"))
    if "trainer" in options.values:
        return dictionary_learning.convert(options, named or source.require("ae.pt"))
    if "expansion" in options.values:
        return tdooms.convert(options, named or source.require("model.safetensors"))
    raise CheckpointError(
        f"{options.path} is not the config of an SAE from tdooms, SAELens, sparsify or dictionary_learning. "
        "Give the SAE's own folder, or choose one of a model's SAEs with layer= and point=."
    )
