"""Bilinear image classifiers as Pearce et al.'s code saves them."""

import os
from pathlib import Path

from jaxbil.convert import stored
from jaxbil.convert.source import Source
from jaxbil.convert.tensors import Tensors
from jaxbil.errors import CheckpointError, InputError
from jaxbil.models.bilinear import check_gate
from jaxbil.models.bilinear_mlp import BilinearMLP


def load_classifier(path: str | os.PathLike[str], *, residual: bool = False, gate: str | None = None) -> BilinearMLP:
    """A bilinear MLP from a saved state dict, or from a folder that `save_model` wrote.

    A state dict does not show a residual connection or a gate: say so if the model has one.
    """
    path = Path(path).expanduser()
    check_gate(gate)
    if path.is_dir():
        settings, weights = stored.load(Source.of(path), "bilinear_mlp")
        return BilinearMLP.from_weights(
            weights, residual=residual or settings["residual"], gate=gate or settings["gate"]
        )
    tensors = Tensors.open(path)
    weights = {name: tensors.take(name, *shape) for name, shape in tensors.shapes().items()}
    try:
        return BilinearMLP.from_weights(weights, residual=residual, gate=gate)
    except InputError as error:
        raise CheckpointError(f"{path} is not a bilinear classifier. {error}") from None
