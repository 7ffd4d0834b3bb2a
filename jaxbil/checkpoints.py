"""Models and spectra as safetensors for PyTorch, under their source's names. docs/checkpoints.md lists those."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxbil.boolean.net import BooleanNet
from jaxbil.classifiers.models import loading
from jaxbil.classifiers.models.cp import CPModel
from jaxbil.errors import InputError
from jaxbil.language.model import loading as transformer
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes import loading_writing
from jaxbil.language.saes.sae import SAE
from jaxbil.storage.export import Checkpoint
from jaxbil.storage.files_staging import destination, staged
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.bilinear_mlp_chain import as_classifier
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.spectrum import Spectrum, require_spectrum

Model = Transformer | SAE | BilinearMLP | Chain | CPModel | BooleanNet | Mapping[str, Any]

# A folder of such a name would pass for a file of that format.
_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".npz", ".npy", ".json", ".safetensor")


def export_model(model: Model, path: str | os.PathLike[str]) -> Path:
    """Write a model, or a dict of arrays, as safetensors under the tensor names of its source.

    A `path` that ends in `.safetensors` becomes one file, with the config in its header. Any other becomes a
    folder with the weights, the config and the tokenizer's files. Nothing is overwritten.

    Returns:
        The path of the safetensors file.
    """
    return _write(_checkpoint(model), path)


def export_spectrum(spectrum: Spectrum, path: str | os.PathLike[str]) -> Path:
    """Write `values`, `vectors`, and whichever of the spectrum's other arrays it has. `path` is as for a model."""
    require_spectrum(spectrum)
    arrays = {field.name: getattr(spectrum, field.name) for field in dataclasses.fields(spectrum)}
    present = {name: array for name, array in arrays.items() if array is not None}
    return _write(Checkpoint(present, weights_file="spectrum.safetensors"), path)


def _checkpoint(model: Model) -> Checkpoint:
    if isinstance(model, Transformer):
        return transformer.as_checkpoint(model)
    if isinstance(model, SAE):
        return loading_writing.as_checkpoint(model)
    if isinstance(model, BilinearMLP):
        return loading.as_checkpoint(model)
    if isinstance(model, Chain):
        return loading.as_checkpoint(as_classifier(model))
    if isinstance(model, CPModel | BooleanNet):
        return Checkpoint(model.weights())
    if isinstance(model, Mapping):
        return Checkpoint(model)
    advice = "Call export_spectrum." if isinstance(model, Spectrum) else "Pass its arrays as a dict."
    raise InputError(
        "export_model takes a transformer, an SAE, a BilinearMLP, a Chain, a CPModel, a BooleanNet or a dict of "
        f"arrays; got {type(model).__name__}. {advice}"
    )


def _write(checkpoint: Checkpoint, place: str | os.PathLike[str]) -> Path:
    path = destination(place)
    suffix = Path(place).suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"An export is safetensors, not {suffix}. End the name in .safetensors, or name a folder.")
    tensors = _named_arrays(checkpoint.tensors)
    config = None if checkpoint.config is None else json.dumps(checkpoint.config, indent=2) + "\n"

    if suffix == ".safetensors":
        with staged(path) as file:
            _save(tensors, file, {} if config is None else {checkpoint.config_file: config})
        return path
    with staged(path) as folder:
        folder.mkdir()
        _save(tensors, folder / checkpoint.weights_file, {})
        if config is not None:
            (folder / checkpoint.config_file).write_text(config)
        if checkpoint.tokenizer is not None:
            checkpoint.tokenizer.save_pretrained(folder)
    return path / checkpoint.weights_file


def _save(tensors: dict[str, np.ndarray], file: Path, header: dict[str, str]) -> None:
    # safetensors makes its file private. An export gets the permissions of any new file.
    file.touch()
    mode = file.stat().st_mode
    safetensors.numpy.save_file(tensors, file, {"format": "pt", **header})  # transformers looks for the format
    file.chmod(mode)


def _named_arrays(tree: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in _leaves(tree, ""):
        if name in arrays or name == "__metadata__":
            raise InputError(f"The name {name!r} is taken, by another array or by the format. Rename that array.")
        arrays[name] = _storable(name, value)
    if not arrays:
        raise InputError("There are no arrays to export. Pass a dict of arrays by name.")
    return arrays


def _leaves(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Nested keys are joined with dots, as in a PyTorch state dict."""
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if _is_container(value):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _is_container(value: Any) -> bool:
    """A list of layers is one, while a list of numbers is an array."""
    if isinstance(value, list | tuple):
        return any(hasattr(item, "shape") or _is_container(item) for item in value if not np.isscalar(item))
    return isinstance(value, Mapping)


def _storable(name: str, value: Any) -> np.ndarray:
    try:
        # safetensors copies the memory as it lies, which would scramble a transposed array.
        array = np.asarray(value, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers; got {type(value).__name__}: {error}") from error
    try:
        safetensors.numpy.save({name: np.zeros(1, array.dtype)})
    except safetensors.SafetensorError as error:
        raise InputError(f"{name} holds {array.dtype}, which safetensors cannot store. Cast or drop it.") from error
    return array
