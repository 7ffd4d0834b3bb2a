"""A user's own directions, from a file of arrays."""

import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxbil.errors import CheckpointError
from jaxbil.storage.source import check_contents
from jaxbil.storage.tensors import Tensors, require_finite
from jaxbil.storage.torch_file import load_torch

_NAMED = (".npz", ".safetensors")
_TORCH = (".pt", ".pth")


def load_directions(name: str | os.PathLike[str], width: int) -> dict[str, np.ndarray]:
    """By label. A vector has its name in the file, or else the file's; a matrix's rows add their numbers to it."""
    path = Path(name).expanduser()
    directions: dict[str, np.ndarray] = {}
    arrays = _arrays(path)
    for label, array in arrays.items():
        is_of_a_probe = array.shape[-1:] != (width,) or label.removesuffix("bias") + "weight" in arrays
        if label.rpartition(".")[2] == "bias" and is_of_a_probe:  # it shifts the output, and is no direction
            continue
        if array.ndim not in (1, 2) or array.shape[-1] != width or not array.size:
            raise CheckpointError(
                f"In {path}, {label} has shape {list(array.shape)}. Save vectors of the model's width, [{width}], or "
                f"a matrix with one in each row, [directions, {width}]."
            )
        if jnp.issubdtype(array.dtype, jnp.floating):
            require_finite(path, label, array)
        rows = array.reshape(-1, width)
        directions.update({label if len(rows) == 1 else f"{label}[{index}]": row for index, row in enumerate(rows)})
    return directions


def _arrays(path: Path) -> dict[str, np.ndarray]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {path.stem: _npy(path)}
    if suffix in _TORCH:
        return _torch(path)
    if suffix in _NAMED:
        return _named(Tensors.open(path))
    raise CheckpointError(f"Cannot read directions from {path}. Give a .npy, .npz, .safetensors or .pt file.")


def _torch(path: Path) -> dict[str, np.ndarray]:
    saved = load_torch(path)
    if isinstance(saved, np.ndarray):
        return {path.stem: saved}
    if isinstance(saved, list | tuple) and all(isinstance(item, np.ndarray) for item in saved):
        return {f"{path.stem}[{index}]": item for index, item in enumerate(saved)}
    return _named(Tensors.of(path, saved))


def _named(tensors: Tensors) -> dict[str, np.ndarray]:
    if tensors.beside:
        raise CheckpointError(
            f"{tensors.path} holds a state dict, and {tensors.beside[0]} beside it. Save the directions in one dict."
        )
    return {name: tensors.floats(name, *[None] * len(shape)) for name, shape in tensors.shapes().items()}


def _npy(path: Path) -> np.ndarray:
    check_contents(path)
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise CheckpointError(
            f"{path} is truncated, or holds no plain array ({error}). Save one array with np.save, or several by name "
            "with np.savez."
        ) from error
