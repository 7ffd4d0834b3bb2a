"""Models of any subject: telling which kind a path holds, saving one, and exporting it. See docs/checkpoints.md."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxbil.boolean.net import BooleanNet
from jaxbil.classifiers.models.cp import CPModel
from jaxbil.classifiers.models.loading import classifier_export, save_classifier
from jaxbil.errors import InputError
from jaxbil.language.model.loading import save_transformer, transformer_export
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.loading import save_sae
from jaxbil.language.saes.loading_writing import sae_export
from jaxbil.language.saes.sae import SAE
from jaxbil.storage.export import Export, write_export
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.bilinear_mlp_chain import as_classifier
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.spectrum import Spectrum, require_spectrum

Model = Transformer | SAE | BilinearMLP | Chain | CPModel | BooleanNet | Mapping[str, Any]


def save_model(model: Transformer | SAE | BilinearMLP | Chain, folder: str | os.PathLike[str]) -> None:
    """Write a transformer, SAE or classifier into a new folder, whole or not at all. Its loader reads it back.

    A `Chain` is written as a classifier.
    """
    if isinstance(model, Transformer):
        save_transformer(model, folder)
    elif isinstance(model, SAE):
        save_sae(model, folder)
    elif isinstance(model, BilinearMLP | Chain):
        save_classifier(as_classifier(model) if isinstance(model, Chain) else model, folder)
    else:
        raise InputError(
            f"save_model takes a transformer, an SAE or a BilinearMLP; got {type(model).__name__}. "
            "export_model writes the other kinds."
        )


def export_model(model: Model, path: str | os.PathLike[str]) -> Path:
    """Write a model, or a dict of arrays, as safetensors under the tensor names of its source.

    A `path` that ends in `.safetensors` becomes one file, with the config in its header. Any other becomes a
    folder with the weights, the config and the tokenizer's files. Nothing is overwritten.

    Returns:
        The path of the safetensors file.
    """
    return write_export(_as_export(model), path)


def export_spectrum(spectrum: Spectrum, path: str | os.PathLike[str]) -> Path:
    """Write `values`, `vectors`, and whichever of the spectrum's other arrays it has. `path` is as for a model."""
    require_spectrum(spectrum)
    arrays = {field.name: getattr(spectrum, field.name) for field in dataclasses.fields(spectrum)}
    present = {name: array for name, array in arrays.items() if array is not None}
    return write_export(Export(present, weights_file="spectrum.safetensors"), path)


def _as_export(model: Model) -> Export:
    if isinstance(model, Transformer):
        return transformer_export(model)
    if isinstance(model, SAE):
        return sae_export(model)
    if isinstance(model, BilinearMLP):
        return classifier_export(model)
    if isinstance(model, Chain):
        return classifier_export(as_classifier(model))
    if isinstance(model, CPModel | BooleanNet):
        return Export(model.weights())
    if isinstance(model, Mapping):
        return Export(model)
    advice = "Call export_spectrum." if isinstance(model, Spectrum) else "Pass its arrays as a dict."
    raise InputError(
        "export_model takes a transformer, an SAE, a BilinearMLP, a Chain, a CPModel, a BooleanNet or a dict of "
        f"arrays; got {type(model).__name__}. {advice}"
    )
