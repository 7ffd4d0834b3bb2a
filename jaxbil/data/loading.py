"""`load_dataset`: tell what the user has, and hand it to its reader."""

import logging
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxbil.data import catalog
from jaxbil.data.assemble import Examples, assemble
from jaxbil.data.dataset import Dataset
from jaxbil.data.formats import arrays, idx_folder, pictures, table, tfds
from jaxbil.errors import DataError, suggest
from jaxbil.tensor.arrays import as_count

_log = logging.getLogger(__name__)

Data = str | os.PathLike[str] | tuple[Any, Any] | Mapping[str, Any] | Dataset


def load_dataset(name: Data, *, label: str | None = None, image_size: int | None = None) -> Dataset:
    """A named data set, "tfds:NAME", a path, or arrays as `(x, y)` or a dict. docs/data.md has the details.

    Args:
        label: the column of classes in a CSV file, or the feature in a TFDS set; by default "label".
        image_size: the longer side to which image files and TFDS images are resized; by default at most 64.

    >>> load_dataset("mnist_sample").train.x.shape
    (10000, 784)
    """
    if isinstance(name, Dataset):
        return name
    if isinstance(name, tuple | list) and len(name) == 2:
        name = {"x": name[0], "y": name[1]}
    if isinstance(name, Mapping):
        data = assemble("arrays", arrays.read(name, "the arrays"))
    elif not isinstance(name, str | os.PathLike):
        raise DataError(f"Expected a name, a path, (x, y) or a dict of arrays; got {type(name).__name__}.")
    elif isinstance(name, str) and name in catalog.NAMES:
        data = catalog.load(name)
    else:
        size = None if image_size is None else as_count("image_size", image_size)
        data = assemble(os.fspath(name), _read(os.fspath(name), label or "label", size))
    for note in data.notes:
        _log.warning("%s: %s", data.name, note)
    return data


def is_dataset(name: str) -> bool:
    """Whether `name` is meant as a data set rather than as a checkpoint."""
    path = Path(name).expanduser()
    if path.is_dir():
        has_model = any((path / file).exists() for file in ("config.json", "cfg.json", "model.json"))
        return not has_model and bool(any(idx_folder.find(path)) or _sheets(path) or pictures.image_files(path))
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return "W_enc.npy" not in archive.namelist() and arrays.has_labels(archive.namelist())
    return name in catalog.NAMES or name.startswith("tfds:") or name.lower().endswith(table.SUFFIXES)


def _read(name: str, label: str, size: int | None) -> Examples:
    path = Path(name).expanduser()
    if name.startswith("tfds:"):
        return tfds.read(name.removeprefix("tfds:"), label, size)
    if not path.exists():
        raise DataError(f"{name!r} is neither a named data set nor a file or folder. {suggest(name, catalog.NAMES)}")
    if path.is_dir():
        return _read_folder(path, label, size)
    if path.suffix.lower() == ".npz":
        return arrays.read_npz(path)
    if path.name.lower().endswith((*table.SUFFIXES, ".txt")):
        return table.read(path, None, label)
    raise DataError(f"{path} is no .csv or .npz file. Save a sheet as CSV; for images or IDX files, give their folder.")


def _read_folder(folder: Path, label: str, size: int | None) -> Examples:
    if any(idx_folder.find(folder)):
        return idx_folder.read(folder)
    if pictures.image_files(folder):
        return pictures.read(folder, size)
    train, test = ([path for path in _sheets(folder) if word in path.name.lower()] for word in ("train", "test"))
    if len(train) == 1 and len(test) <= 1:
        return table.read(train[0], test[0] if test else None, label)
    raise DataError(
        f"{folder} has no images in class folders and no train.csv, and lacks {idx_folder.IDX_FILES[0]} and its "
        "labels. Give a folder with one of those, or a .csv or .npz file itself."
    )


def _sheets(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.name.lower().endswith(table.SUFFIXES))
