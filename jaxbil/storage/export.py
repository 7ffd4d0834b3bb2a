"""Exports: tensors as safetensors, with a config and a tokenizer, as another library reads them."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxbil.errors import InputError
from jaxbil.storage.files import destination, write_new

# A folder of such a name would pass for a file of that format.
_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".npz", ".npy", ".json", ".safetensor")


@dataclasses.dataclass(frozen=True)
class Export:
    """`tensors` have that library's names and orientations, and `config` its keys."""

    tensors: Mapping[str, Any]
    config: dict[str, Any] | None = None
    weights_file: str = "model.safetensors"
    config_file: str = "config.json"
    tokenizer: Any = None


def write_export(export: Export, place: str | os.PathLike[str]) -> Path:
    """As one file if `place` ends in .safetensors, and else as a folder. Returns the path of the tensors."""
    path = destination(place)
    suffix = Path(place).suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"An export is safetensors, not {suffix}. End the name in .safetensors, or name a folder.")
    tensors = _named_arrays(export.tensors)
    config = None if export.config is None else json.dumps(export.config, indent=2) + "\n"

    if suffix == ".safetensors":
        write_new(path, lambda file: _save(tensors, file, {} if config is None else {export.config_file: config}))
        return path

    def write_files(folder: Path) -> None:
        folder.mkdir()
        _save(tensors, folder / export.weights_file, {})
        if config is not None:
            (folder / export.config_file).write_text(config)
        if export.tokenizer is not None:
            export.tokenizer.save_pretrained(folder)

    write_new(path, write_files)
    return path / export.weights_file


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
