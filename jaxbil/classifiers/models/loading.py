"""Bilinear classifiers, as jaxbil or other people's code saved them."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxbil.classifiers.models.loading_classifier_weights import read_weights
from jaxbil.classifiers.models.tensor_names import obstacle
from jaxbil.classifiers.models.tensor_names_classifier_names import check_names
from jaxbil.errors import CheckpointError, InputError
from jaxbil.storage import models
from jaxbil.storage.export import Export
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source, local_path
from jaxbil.storage.tensors import Tensors, embedded_config
from jaxbil.tensor.activations import check_gate
from jaxbil.tensor.bilinear_mlp import BilinearMLP

SETTINGS = {"residual", "gate"}  # what the weights do not show


def load_classifier(
    path: str | os.PathLike[str],
    *,
    residual: bool = False,
    gate: str | None = None,
    names: Mapping[str, str] | None = None,
) -> BilinearMLP:
    """A bilinear MLP from a saved state dict, or from what `save_model` or `export_model` wrote.

    A state dict does not show a residual connection or a gate: say so if the model has one.

    Common names such as `body.left` and `blocks.0.mlp.L` are recognised. `names` maps the ends of any other modules'
    names to their roles, as in `{"fc_in": "embed", "w1": "left", "w2": "right", "w3": "down", "fc_out": "head"}`.
    """
    path = local_path(path)
    check_gate(gate)
    names = {} if names is None else names
    check_names(names)
    is_stored = path.is_dir() and not (path / "model.safetensors").is_file()
    try:
        if is_stored:
            settings, weights = models.load(Source.of(path), "bilinear_mlp")
            if names:
                raise InputError("It is in jaxbil's format, where every tensor has its role. Leave out the names.")
        else:
            tensors = Tensors.open(path)
            settings = _exported_settings(tensors.path)
            weights = read_weights(tensors, names, residual)
        residual = residual or settings.get("residual", False)
        return BilinearMLP.from_weights(weights, residual=residual, gate=gate or settings.get("gate"))
    except InputError as error:
        raise CheckpointError(f"Cannot read {path} as a bilinear classifier. {error}") from None


def classifier_export(model: BilinearMLP) -> Export:
    return Export(model.weights(), {"residual": model.residual, "gate": model.gate})


def is_classifier(tensors: Collection[str]) -> bool:
    return obstacle(tensors) is None


def _exported_settings(file: Path) -> dict[str, Any]:
    """The config that an export wrote with this file. Any other config is some other tool's."""
    options = embedded_config(file)
    beside = file.with_name("config.json")
    if options is None and file.name == "model.safetensors" and beside.is_file():
        options = Options.load(beside)
    if options is None or options.values.keys() != SETTINGS:
        return {}
    return {"residual": options.get("residual", bool), "gate": options.get("gate", str, None)}


def save_classifier(model: BilinearMLP, folder: str | os.PathLike[str]) -> None:
    models.write(folder, "bilinear_mlp", model.weights(), settings={"residual": model.residual, "gate": model.gate})
