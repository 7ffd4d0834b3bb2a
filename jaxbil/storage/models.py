"""Single models in jaxbil's own format. docs/formats.md describes it."""

import dataclasses
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbil.errors import CheckpointError, InputError, StorageError
from jaxbil.language.model.layout import ModelConfig
from jaxbil.language.model.tokenizer import tokenizer_to_save
from jaxbil.language.model.transformer import Transformer, has_edits
from jaxbil.language.saes.sae import SAE, Origin
from jaxbil.storage import arrays as store
from jaxbil.storage.files import write_json
from jaxbil.storage.files_staging import destination, staged
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source
from jaxbil.storage.tensors import require_finite
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.bilinear_mlp_chain import as_classifier
from jaxbil.tensor.chains.chain import Chain

_MANIFEST = "model.json"
_LOADERS = {"transformer": "load_transformer", "sae": "load_sae", "bilinear_mlp": "load_classifier"}


def save_model(model: Transformer | SAE | BilinearMLP | Chain, folder: str | os.PathLike[str]) -> None:
    """Write a transformer, SAE or classifier into a new folder, whole or not at all. Its loader reads it back.

    A `Chain` is written as a classifier.
    """
    path = destination(folder)
    model = as_classifier(model) if isinstance(model, Chain) else model
    kind, settings, tokenizer = _describe(model)
    weights = jax.device_get(model.weights())
    manifest = {"format_version": store.FORMAT_VERSION, "kind": kind, "settings": settings}
    if isinstance(model, SAE) and model.origin is not None:
        manifest["origin"] = dataclasses.asdict(model.origin)
    with staged(path) as draft:
        [manifest["arrays"]] = store.save_arrays(draft, [weights])
        write_json(draft / _MANIFEST, manifest)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)


def kind_of(source: Source) -> str | None:
    """The kind of model stored in a local folder, if jaxbil wrote it."""
    if source.repo is not None or not source.find(_MANIFEST) or not (source.folder / "arrays").is_dir():
        return None
    manifest = _manifest(source)
    store.check_version(manifest, source.folder / _MANIFEST)
    if manifest.get("kind") not in _LOADERS:
        raise CheckpointError(f"{source} holds a model of kind {manifest.get('kind')!r}. Upgrade jaxbil.")
    return manifest["kind"]


def load(source: Source, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the weights."""
    settings, arrays = read(source, kind)
    return settings, {name: jnp.asarray(arrays.pop(name)) for name in list(arrays)}


def read(source: Source, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """As `load`, with the weights left on the host."""
    found = kind_of(source)
    if found != kind:
        advice = f"Open it with {_LOADERS[found]}." if found else "Give the checkpoint file itself."
        raise CheckpointError(f"{source} holds no {kind} in jaxbil's format. {advice}")
    manifest = _manifest(source)
    if not all(isinstance(manifest.get(key), dict) for key in ("arrays", "settings")):
        raise store.damaged(source.folder, f"{_MANIFEST} is incomplete")
    [arrays] = store.load_arrays(source.folder, [manifest["arrays"]])
    for name, array in arrays.items():
        require_finite(source.folder, name, array)
    return manifest["settings"], arrays


def _manifest(source: Source) -> dict[str, Any]:
    try:
        return Options.load(source.folder / _MANIFEST).values
    except CheckpointError as error:
        raise StorageError(str(error)) from error


def origin_of(source: Source) -> Origin | None:
    """Where a stored SAE came from, if it was converted and the folder records it."""
    origin = _manifest(source).get("origin")
    try:
        return None if origin is None else Origin(**origin)
    except TypeError as error:
        raise store.damaged(source.folder, f"the origin in {_MANIFEST} is incomplete") from error


def refuse_edits(lm: Transformer) -> None:
    if has_edits(lm):
        raise InputError(
            "This model has an edit at a hook point, which is no part of its weights and would be lost. "
            "Write the model without the edit, and call with_edit again after loading it."
        )


def _describe(model: object) -> tuple[str, dict[str, Any], Any]:
    """The kind, the settings, and the tokenizer unless it is known by name alone."""
    if isinstance(model, Transformer):
        refuse_edits(model)
        name, tokenizer = tokenizer_to_save(model)
        if isinstance(model.config, ModelConfig):
            return "transformer", {"config": json.loads(model.config.original), "tokenizer": name}, tokenizer
        return "transformer", {**dataclasses.asdict(model.config), "tokenizer": name}, tokenizer
    if isinstance(model, SAE):
        return "sae", dataclasses.asdict(model.config), None
    if isinstance(model, BilinearMLP):
        return "bilinear_mlp", {"residual": model.residual, "gate": model.gate}, None
    raise InputError(
        f"save_model takes a transformer, an SAE or a BilinearMLP; got {type(model).__name__}. "
        "export_model writes the other kinds."
    )
