"""Plain arrays in orbax's format beside versioned JSON. docs/formats.md describes what is stored this way."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxbil.errors import StorageError

FORMAT_VERSION = 1

Arrays = dict[str, np.ndarray]


class NewerFormatError(StorageError):
    """Not damage: falling back to an older checkpoint would discard good work."""


def check_version(content: Mapping[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise StorageError(f"{path} has no format_version, so jaxbil did not write it. Choose another folder.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this jaxbil reads up to {FORMAT_VERSION}. Upgrade jaxbil."
        )


def save_arrays(folder: Path, groups: list[Arrays]) -> list[dict[str, Any]]:
    """Write `folder/arrays`. Returns each group's description, which `load_arrays` needs."""
    with _checkpointer() as checkpointer:
        checkpointer.save(folder.absolute() / "arrays", {str(i): arrays for i, arrays in enumerate(groups)})
    return [_describe(arrays) for arrays in groups]


def load_arrays(folder: Path, descriptions: list[dict[str, Any]]) -> list[Arrays]:
    try:
        target = {
            str(i): {name: np.empty(about["shape"], about["dtype"]) for name, about in description.items()}
            for i, description in enumerate(descriptions)
        }
        with _checkpointer() as checkpointer:
            restored = checkpointer.restore(folder.absolute() / "arrays", target)
        groups = [restored[key] for key in target]
    except Exception as error:  # orbax raises a bare Exception for a damaged file
        raise damaged(folder, str(error)[:200]) from error
    if [_describe(arrays) for arrays in groups] != descriptions:
        raise damaged(folder, "its arrays do not match their checksums")
    return groups


def damaged(folder: Path, cause: str) -> StorageError:
    return StorageError(f"The checkpoint {folder} is damaged: {cause}. Restore it from a copy, or make it again.")


def _checkpointer() -> Any:
    """For this process alone: by default orbax waits for every host."""
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    return ocp.StandardCheckpointer(**({"multiprocessing_options": alone} if jax.process_count() > 1 else {}))


def _describe(arrays: Arrays) -> dict[str, Any]:
    return {
        name: {
            "shape": list(array.shape),
            "dtype": array.dtype.name,
            "crc32": zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data),
        }
        for name, array in arrays.items()
    }
