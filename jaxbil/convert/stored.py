"""Single models in jaxbil's own format. docs/formats.md describes it."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxbil import store
from jaxbil.convert.source import Source
from jaxbil.convert.tokenizer import LazyTokenizer
from jaxbil.errors import CheckpointError, InputError, StorageError
from jaxbil.files import PARTIAL_SUFFIX, read_json, write_json
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.models.sae import SAE
from jaxbil.models.transformer import Transformer

_MANIFEST = "model.json"
_LOADERS = {"transformer": "load_transformer", "sae": "load_sae", "bilinear_mlp": "load_classifier"}


def save_model(model: Transformer | SAE | BilinearMLP, folder: str | os.PathLike[str]) -> None:
    """Write a transformer, SAE or classifier into a new folder, whole or not at all. Its loader reads it back."""
    folder = Path(folder).expanduser().absolute()
    refuse_occupied(folder)
    kind, settings, tokenizer = _describe(model)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, folder.name + ".", folder.parent) as scratch:
            staging = Path(scratch, "model")
            [arrays] = store.save_arrays(staging, [jax.device_get(model.weights())])
            manifest = {"format_version": store.FORMAT_VERSION, "kind": kind, "settings": settings, "arrays": arrays}
            write_json(staging / _MANIFEST, manifest)
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)
            staging.rename(folder)  # fails if something has filled the folder meanwhile
    except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
        raise StorageError(f"Cannot write {folder}: {error}. Free some space, or choose another folder.") from error


def refuse_occupied(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} already exists. Choose a new folder, or remove that one first.")


def kind_of(source: Source) -> str | None:
    """The kind of model stored in a local folder, if jaxbil wrote it."""
    if source.repo is not None or not source.find(_MANIFEST) or not (source.folder / "arrays").is_dir():
        return None
    manifest = read_json(source.folder / _MANIFEST)
    store.check_version(manifest, source.folder / _MANIFEST)
    if manifest.get("kind") not in _LOADERS:
        raise CheckpointError(f"{source} holds a model of kind {manifest.get('kind')!r}. Upgrade jaxbil.")
    return manifest["kind"]


def load(source: Source, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the weights."""
    found = kind_of(source)
    if found != kind:
        advice = f"Open it with {_LOADERS[found]}." if found else "Give the checkpoint file itself."
        raise CheckpointError(f"{source} holds no {kind} in jaxbil's format. {advice}")
    manifest = read_json(source.folder / _MANIFEST)
    if not {"arrays", "settings"} <= manifest.keys():
        raise store.damaged(source.folder, f"{_MANIFEST} is incomplete")
    [arrays] = store.load_arrays(source.folder, [manifest["arrays"]])
    return manifest["settings"], {name: jnp.asarray(arrays.pop(name)) for name in list(arrays)}


def _describe(model: object) -> tuple[str, dict[str, Any], Any]:
    """The kind, the settings, and the tokenizer unless it is known by name alone."""
    if isinstance(model, Transformer):
        lazy = model._tokenizer if isinstance(model._tokenizer, LazyTokenizer) else None
        settings = {**dataclasses.asdict(model.config), "tokenizer": lazy and lazy.name}
        return "transformer", settings, model.tokenizer if not lazy or lazy.beside.find("tokenizer.json") else None
    if isinstance(model, SAE):
        return "sae", dataclasses.asdict(model.config), None
    if isinstance(model, BilinearMLP):
        return "bilinear_mlp", {"residual": model.residual, "gate": model.gate}, None
    raise InputError(f"save_model takes a transformer, an SAE or a BilinearMLP; got {type(model).__name__}.")
