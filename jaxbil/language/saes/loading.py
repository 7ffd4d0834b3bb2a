"""SAEs in and out: telling whose files they are, and reading, saving and exporting them. formats/ converts them."""

import dataclasses
import json
import numbers
import os
from pathlib import Path, PurePath

import jax
import jax.numpy as jnp
import numpy as np

from jaxbil.errors import CheckpointError, InputError
from jaxbil.language.saes import collection
from jaxbil.language.saes.formats import dictionary_learning, gemma_scope, saelens, sparsify, tdooms
from jaxbil.language.saes.formats.hook_points import REMARKS, HookPoint, with_remarks
from jaxbil.language.saes.sae import SAE, Origin, SAEConfig, placed
from jaxbil.runtime import devices
from jaxbil.storage import models
from jaxbil.storage.export import Export
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source
from jaxbil.storage.store import damaged
from jaxbil.storage.tensors import embedded_config

# Each has the `FILES` that may hold the weights, and a `convert` that reads them.
_FORMATS = {
    "saelens": saelens,
    "sparsify": sparsify,
    "dictionary_learning": dictionary_learning,
    "tdooms": tdooms,
    "gemma_scope": gemma_scope,
}
_CONFIG_FILES = ("cfg.json", "config.json")

# Each takes the config, the weights and the library's own config, and gives None if it cannot express that SAE.
_WRITERS = {
    "saelens": saelens.as_export,
    "sparsify": sparsify.as_export,
    "tdooms": tdooms.as_export,
    "dictionary_learning": dictionary_learning.as_export,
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
    shard: bool | None = None,
) -> SAE:
    """An SAE from a folder, or from `owner/repo[@revision]/folder` on the Hub. The files tell the format.

    Args:
        layer, point: choose from a collection, as in `load_sae("EleutherAI/sae-pythia-70m-32k", layer=3)`. With no
            point, the MLP's output comes first. Pearce et al.'s collections need both.
        expansion, k, tag: choose among Pearce et al.'s SAEs of one layer and point.
        input_scale: what the inputs were multiplied by in training, for an SAELens SAE that was saved with
            `expected_average_only_in` and has no `activation_scaler.json` to record it.
        transcoder: whether it predicts another point than it reads, for files that do not say: Gemma Scope's,
            dictionary_learning's and old sparsify ones. By default, it does if its name holds "transcoder".
        shard: whether to split its matrices over this host's devices. By default they are split if they take more
            than a sixteenth of one device's memory.
    """
    shard = devices.checked_choice(shard)
    if input_scale is not None and not (isinstance(input_scale, numbers.Real) and 0 < input_scale < float("inf")):
        raise InputError(f"input_scale must be a positive number; got {input_scale!r}.")
    if not isinstance(transcoder, bool | None):
        raise InputError(f"transcoder must be True, False or None; got {transcoder!r}.")
    source = Source.of(path_or_repo)
    if all(choice is None for choice in (layer, point, expansion, k, tag)):
        return placed(_load(source, source.named_file(path_or_repo), input_scale, transcoder), shard)
    chosen = collection.locate(source, layer, point, expansion, k, tag)
    sae = _load(chosen, None, input_scale, transcoder)
    collection.check_choice(sae.config, point, chosen)
    return placed(sae, shard)


def load_sae_for(name: str | os.PathLike[str], layer: int, point: str | None) -> SAE:
    """`name` itself if it is one SAE, wherever that belongs; or else its collection's SAE of that layer and point.

    The point "mlp-out" also finds a transcoder, which writes it.
    """
    source = Source.of(name)
    file = source.named_file(name)
    if file or _is_one_sae(source):
        return _load(source, file, None, None)
    return load_sae(name, layer=layer, point=point)


def _is_one_sae(source: Source) -> bool:
    """A collection may have a config too: that of its training, or of its language model."""
    if models.kind_of(source) == "sae":
        return True
    path = next(filter(None, map(config_source(source).find, (*_CONFIG_FILES, *gemma_scope.FILES))), None)
    return path is not None and library_of(_read_config(path)) is not None


def _load(source: Source, file: Path | None, input_scale: float | None, transcoder: bool | None) -> SAE:
    # A file that the user names wins over its neighbours: a folder may hold several checkpoints.
    named = None if file is None or file.suffix == ".json" else file
    embedded = embedded_config(named) if named else None
    if not embedded and models.kind_of(source):
        return _marked_as_transcoder(_load_stored(source, input_scale), transcoder, source)
    if named and named.suffix == ".npz":
        options = _read_config(named)
    else:
        options = embedded or _read_config(config_source(source).require(*_CONFIG_FILES, *gemma_scope.FILES))
    return _load_foreign(options, source, named, input_scale, transcoder)


def _load_stored(source: Source, input_scale: float | None) -> SAE:
    settings, weights = models.read(source, "sae")
    _refuse_input_scale(source, input_scale)
    options = Options(source.folder / "model.json", settings)
    options.count("k", len(weights.get("decoder", ())), default=1)
    options.refuse_unknown([field.name for field in dataclasses.fields(SAEConfig)])
    recorded = models.manifest_of(source).get("origin")
    try:
        origin = None if recorded is None else Origin(**recorded)
    except TypeError as error:
        raise damaged(source.folder, "the origin in model.json is incomplete") from error
    return SAE(SAEConfig(**settings), weights, origin)


def _load_foreign(
    options: Options, source: Source, named: Path | None, input_scale: float | None, transcoder: bool | None
) -> SAE:
    """What the files leave open comes from the caller, or else from their path."""
    path = options.path
    options.get(REMARKS, dict, {})  # so that no converter calls it unknown
    library = library_of(options)
    if library is None:
        raise CheckpointError(
            f"{path} is not the config of an SAE from tdooms, SAELens, sparsify, dictionary_learning or Gemma Scope. "
            "Give the SAE's own folder, or choose one of a model's SAEs with layer= and point=."
        )
    sae = _convert(library, options, source, named, input_scale)
    key = "type" if library == "gemma_scope" else "transcode"
    files_say = library in ("saelens", "tdooms") or options.values.get(key) is not None
    if files_say and transcoder not in (None, sae.config.transcoder):
        raise InputError(f"{path} says that this is {'no' if transcoder else 'a'} transcoder. Leave transcoder out.")
    sae.config = with_remarks(sae.config, options)

    name = PurePath(os.path.normpath(str(source)), (named or path).name)
    # Only a transcoder has a use for a skip connection: an SAE would learn the identity.
    if transcoder is None and not files_say and (collection.names_a_transcoder(name) or "skip" in sae.weights()):
        transcoder = True
    sae = _marked_as_transcoder(sae, transcoder, source)
    if HookPoint.of(sae.config) == HookPoint():
        if library == "sparsify":
            sae.config = sparsify.hook_point_from_path(name, sae.config.transcoder).applied_to(sae.config)
        elif library == "gemma_scope":
            sae.config = gemma_scope.hook_point_from_path(name).applied_to(sae.config)
    return sae


def _read_config(path: Path) -> Options:
    """Gemma Scope's weights stand for an empty config."""
    return Options(path, {}) if gemma_scope.needs_no_config(path) else Options.load(path)


def config_source(source: Source) -> Source:
    """The folder with the config. dictionary_learning keeps that of its `checkpoints` one folder up."""
    if source.folder.name != "checkpoints" or any(map(source.find, _CONFIG_FILES)):
        return source
    above = dataclasses.replace(source, folder=source.folder.parent)
    path = above.find("config.json")
    return above if path and library_of(Options.load(path)) == "dictionary_learning" else source


def library_of(options: Options) -> str | None:
    """Whose SAE this config describes, if anyone's."""
    keys = options.values.keys()
    if gemma_scope.needs_no_config(options.path) or "hf_hook_point_in" in keys:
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
        _refuse_input_scale(source, input_scale)
    if library == "gemma_scope":
        gemma_scope.check_config(options)
    if library == "dictionary_learning" and named is None and config_source(source) != source:
        raise CheckpointError(f"{source} holds a run's checkpoints. Name one of them, as in {source / 'ae_1000.pt'}.")
    module = _FORMATS[library]
    path = named or source.require(*module.FILES)
    if library == "saelens":
        return saelens.convert(options, path, source, input_scale)
    return module.convert(options, path)


def _refuse_input_scale(source: Source, input_scale: float | None) -> None:
    if input_scale is not None:
        raise InputError(f"{source} needs no input_scale. Leave it out.")


def _marked_as_transcoder(sae: SAE, transcoder: bool | None, source: Source) -> SAE:
    """The mark changes where the SAE is accepted, and not what it computes."""
    if transcoder is None:
        return sae
    inputs = sae.weights()["encoder"].shape[1]
    outputs = sae.weights()["decoder"].shape[1]
    if not transcoder and inputs != outputs:
        raise InputError(f"{source} maps {inputs} inputs to {outputs} outputs, so it is no SAE. Leave transcoder out.")
    sae.config = dataclasses.replace(sae.config, transcoder=transcoder)
    return sae


def save_sae(sae: SAE, folder: str | os.PathLike[str]) -> None:
    origin = {} if sae.origin is None else {"origin": dataclasses.asdict(sae.origin)}
    models.write(folder, "sae", sae.weights(), settings=dataclasses.asdict(sae.config), **origin)


def sae_export(sae: SAE) -> Export:
    """For the library that it came from, or else for the first that computes the same function."""
    weights = jax.device_get(sae.weights())
    if sae.origin is not None and sae.origin.library in _WRITERS:
        write = _WRITERS[sae.origin.library]
        if export := write(sae.config, weights, json.loads(sae.origin.config)):
            return _as_in_the_origin(export, sae.origin)
    for write in _WRITERS.values():
        if export := write(sae.config, weights, {}):
            return export
    raise InputError(
        f"No SAE library has a class for {sae.config}. Export its arrays alone, with export_model(sae.weights(), path)."
    )


def _as_in_the_origin(export: Export, origin: Origin) -> Export:
    """With the tensors that only training reads, and in the file's own precision if that loses nothing."""
    dtypes = {name: jnp.dtype(dtype) for name, dtype in json.loads(origin.dtypes).items()}
    tensors = dict(export.tensors)
    narrow = {
        name: dtypes[name] for name in tensors if name in dtypes and dtypes[name].itemsize < tensors[name].itemsize
    }
    with np.errstate(over="ignore"):
        narrowed = {name: tensors[name].astype(dtype) for name, dtype in narrow.items()}
    config = dict(export.config or {})
    # All or none, since the libraries give a whole module one dtype.
    if all(np.array_equal(array, tensors[name]) for name, array in narrowed.items()):
        tensors.update(narrowed)
    elif "dtype" in config:
        config["dtype"] = "float32"
    for name, values in json.loads(origin.unused).items():
        tensors[name] = np.array(values, dtypes[name])
    return dataclasses.replace(export, tensors=tensors, config=config)
