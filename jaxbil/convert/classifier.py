"""Bilinear image classifiers as Pearce et al.'s code saves them."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxbil.convert import stored
from jaxbil.convert.checkpoint import Checkpoint
from jaxbil.convert.options import Options
from jaxbil.convert.source import Source, local_path
from jaxbil.convert.tensors import Tensors, embedded_config
from jaxbil.errors import CheckpointError, InputError
from jaxbil.models.bilinear import check_gate
from jaxbil.models.bilinear_mlp import BilinearMLP

SETTINGS = {"residual", "gate"}  # what the weights do not show
_REQUIRED = {"embed.weight", "blocks.0.weight", "head.weight"}
_BLOCK = re.compile(r"blocks\.\d+\.(weight|bias)")


def load_classifier(path: str | os.PathLike[str], *, residual: bool = False, gate: str | None = None) -> BilinearMLP:
    """A bilinear MLP from a saved state dict, or from what `save_model` or `export_model` wrote.

    A state dict does not show a residual connection or a gate: say so if the model has one.
    """
    path = local_path(path)
    check_gate(gate)
    if path.is_dir() and not (path / "model.safetensors").is_file():
        settings, weights = stored.load(Source.of(path), "bilinear_mlp")
    else:
        tensors = Tensors.open(path)
        settings = _exported_settings(tensors.path)
        weights = {name: tensors.take(name, *shape) for name, shape in tensors.shapes().items()}
    residual = residual or settings.get("residual", False)
    try:
        return BilinearMLP.from_weights(weights, residual=residual, gate=gate or settings.get("gate"))
    except InputError as error:
        raise CheckpointError(f"{path} is not a bilinear classifier. {error}") from None


def as_checkpoint(model: BilinearMLP) -> Checkpoint:
    return Checkpoint(model.weights(), {"residual": model.residual, "gate": model.gate})


def is_classifier(names: Collection[str]) -> bool:
    """Whether these are all the tensors of a classifier, and no others."""
    return _REQUIRED.issubset(names) and all(name in _REQUIRED or _BLOCK.fullmatch(name) for name in names)


def _exported_settings(file: Path) -> dict[str, Any]:
    """The config that an export wrote with this file. Any other config is some other tool's."""
    options = embedded_config(file)
    beside = file.with_name("config.json")
    if options is None and file.name == "model.safetensors" and beside.is_file():
        options = Options.load(beside)
    if options is None or options.values.keys() != SETTINGS:
        return {}
    return {"residual": options.get("residual", bool), "gate": options.get("gate", str, None)}
