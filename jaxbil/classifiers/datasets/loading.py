"""`load_dataset`: tell what the user has, and hand it to its reader."""

import dataclasses
import logging
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxbil.classifiers.datasets import arrays, catalog, csv_files, idx, pictures, tfds
from jaxbil.classifiers.datasets.assemble import Examples, assemble
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.errors import DataError, InputError, suggest
from jaxbil.storage import csv_tables
from jaxbil.storage.data_files import left_out
from jaxbil.tensor.arrays import as_count

_log = logging.getLogger(__name__)

Data = str | os.PathLike[str] | tuple[Any, Any] | Mapping[str, Any] | Dataset

_TASKS = ("classification", "regression")


class _ReadOptions(NamedTuple):
    label: str
    drop_columns: tuple[str, ...]
    encoding: str | None
    image_size: int | None
    regression: bool

    def refuse_unused(self, name: str, *usable: str) -> None:
        for key, given, applies_to in (
            ("drop_columns", self.drop_columns, "a CSV file or a DataFrame"),
            ("label", self.label != "label", "a CSV file or a TFDS set"),
            ("encoding", self.encoding, "a CSV file"),
            ("image_size", self.image_size, "a folder of image files or a TFDS set"),
            ("task", self.regression, "a table"),
        ):
            if given and key not in usable:
                raise InputError(f"{key} applies to {applies_to}, and has no effect on {name}. Leave it out.")


def load_dataset(
    name: Data,
    *,
    label: str | None = None,
    image_size: int | None = None,
    drop_columns: str | Iterable[str] | None = None,
    encoding: str | None = None,
    task: str = "classification",
) -> Dataset:
    """A named data set, "tfds:NAME", a path, or arrays as `(x, y)` or a dict. docs/vision.md has the details.

    Args:
        label: the column to predict in a CSV file, or the feature in a TFDS set; by default "label".
        image_size: the longer side to which image files and TFDS images are resized; by default at most 64.
        drop_columns: the columns of a CSV file or a DataFrame to leave out.
        encoding: a CSV file's encoding, such as "cp1251"; by default UTF-8, or what its byte-order mark names.
        task: "regression" for a table whose `label` is a number to predict.

    >>> load_dataset("mnist_sample").train.x.shape
    (10000, 784)
    """
    size = None if image_size is None else as_count("image_size", image_size)
    if task not in _TASKS:
        raise InputError(f"Unknown task {task!r}. {suggest(task, _TASKS)}")
    options = _ReadOptions(label or "label", _column_names(drop_columns), encoding, size, task == "regression")
    if isinstance(name, Dataset):
        if name.task != task:
            raise InputError(f"{name.name} was loaded for {name.task}, but task is {task}. Give both the same task.")
        options.refuse_unused(name.name, "task")
        return name
    if isinstance(name, tuple | list) and len(name) == 2:
        name = {"x": name[0], "y": name[1]}
    if isinstance(name, Mapping):
        options.refuse_unused("the arrays", "drop_columns", "task")
        data = assemble("arrays", arrays.read(name, "the arrays", options.drop_columns, options.regression))
    elif not isinstance(name, str | os.PathLike):
        raise DataError(f"Expected a name, a path, (x, y) or a dict of arrays; got {type(name).__name__}.")
    elif isinstance(name, str) and name in catalog.NAMES:
        options.refuse_unused(name)
        data = catalog.load(name)
    else:
        data = assemble(os.fspath(name), _read(os.fspath(name), options))
    for note in data.notes:
        _log.warning("%s: %s", data.name, note)
    return data


def is_dataset(name: str) -> bool:
    """Whether `name` is meant as a data set rather than as a checkpoint."""
    path = Path(name).expanduser()
    if path.is_dir():
        has_model = any((path / file).exists() for file in ("config.json", "cfg.json", "model.json"))
        return not has_model and bool(any(idx.find(path)) or csv_files.files(path) or pictures.image_files(path))
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return "W_enc.npy" not in archive.namelist() and arrays.has_labels(archive.namelist())
    return name in catalog.NAMES or name.startswith("tfds:") or name.lower().endswith(csv_tables.SUFFIXES)


def _column_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    if names is None:
        return ()
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, Iterable):
        raise InputError(f"drop_columns must be a list of column names; got {names!r}.")
    return tuple(map(str, names))


def _read(name: str, options: _ReadOptions) -> Examples:
    if name.startswith("tfds:"):
        options.refuse_unused(name, "label", "image_size")
        return tfds.read(name.removeprefix("tfds:"), options.label, options.image_size)
    path = Path(name).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists fails on a name that is too long)
        raise DataError(f"{name!r} is neither a named data set nor a file or folder. {suggest(name, catalog.NAMES)}")
    if path.is_dir():
        return _read_folder(path, options)
    if path.name.lower().endswith((*csv_tables.SUFFIXES, ".txt")):
        return _read_csv(path, name, options)
    if path.suffix.lower() == ".npz":
        options.refuse_unused(name, "task")
        return arrays.read_npz(path, options.regression)
    raise DataError(f"{path} is no .csv or .npz file. Save a sheet as CSV; for images or IDX files, give their folder.")


def _read_folder(folder: Path, options: _ReadOptions) -> Examples:
    if any(idx.find(folder)):
        options.refuse_unused(str(folder))
        examples = idx.read(folder)
        used = [path for path in idx.find(folder) if path]
        return dataclasses.replace(examples, notes=left_out(folder, used, has_test=len(examples.splits) > 1))
    images = pictures.image_files(folder)
    tables = csv_files.training_names(folder)
    # Images that cannot be two classes, such as plot.png or figures/plot.png, only lie beside a table.
    class_folders = {path.parent for path in images} - {folder}
    if tables and len(class_folders) < 2:
        return _read_csv(folder, str(folder), options)
    if not images:
        raise DataError(
            f"{folder} has no images in class folders and no train.csv, and lacks {idx.IDX_FILES[0]} and its "
            "labels. Give a folder with one of those, or a .csv or .npz file itself."
        )
    options.refuse_unused(f"the folder of images {folder}", "image_size")
    return pictures.read(folder, options.image_size)


def _read_csv(path: Path, name: str, options: _ReadOptions) -> Examples:
    options.refuse_unused(name, "label", "drop_columns", "encoding", "task")
    return csv_files.read(path, options.label, options.drop_columns, options.encoding, options.regression)
