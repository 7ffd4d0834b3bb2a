"""A data set in CSV files: one with a label column, or a training and a test file."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxbil.classifiers.datasets import columns
from jaxbil.classifiers.datasets.assemble import Examples, RawSplit, flat_images, split_paths
from jaxbil.classifiers.datasets.cells import MOST_FEATURES, RawTable, check_filled, numbers, text_column
from jaxbil.errors import DataError
from jaxbil.storage import csv_tables
from jaxbil.storage.data_files import HELD_OUT, TRAINING, best_named, left_out

_PIXEL = re.compile(r"(pixels?|pix|px)[ _.-]?\d+([x_]\d+)?|\d+x\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"p?_?\d+", re.IGNORECASE)
_ROW_NUMBERS = re.compile(r"id|index|unnamed: \d+", re.IGNORECASE)


def read(
    path: Path, label: str, drop_columns: Sequence[str], encoding: str | None, regression: bool = False
) -> Examples:
    """A file, or a folder that has `training_names`."""
    paths = _split_files(path) if path.is_dir() else [path]
    unread = left_out(path, paths, has_test=len(paths) > 1) if path.is_dir() else []
    if label.casefold() in map(str.casefold, drop_columns):
        raise DataError(f"drop_columns names {label!r}, the column to predict. Drop only features.")
    tables = columns.dropped([_read_table(file, label, encoding) for file in paths], drop_columns)
    notes = []
    for name in tables[0].frame.columns:
        if _is_row_number(name, label):
            _check_row_numbers(tables[0], name)
            notes.append(f"Its column {name!r} was taken for row numbers, and left out.")

    inputs = columns.aligned([_inputs(table, label) for table in tables])
    if regression:
        found, target, labels = _with_target(inputs, tables, label)
        splits = [RawSplit(x, y, table.origin) for x, y, table in zip(found.values, labels, tables, strict=True)]
        columns.check_identifiers(found.names, splits[0].x, splits[0].origin, labels[0])
        return Examples(splits, found.names, notes=[*notes, *found.notes, *unread], target=target)

    labels = [_labels(table, label) for table in tables]
    found = columns.features(inputs)
    notes += found.notes
    splits = [RawSplit(x, y, table.origin) for x, y, table in zip(found.values, labels, tables, strict=True)]

    names: list[str] | None = found.names
    side = math.isqrt(len(found.names))
    if side > 3 and side**2 == len(found.names) and all(map(_PIXEL.fullmatch, found.names)):
        splits = [split._replace(x=split.x.reshape(-1, side, side)) for split in splits]
        names = None
    elif all(map(_NUMBERED.fullmatch, found.names)) and flat_images(splits[0].x):
        names = None
    else:
        columns.check_identifiers(found.names, splits[0].x, splits[0].origin)
    return Examples(splits, names, notes=[*notes, *unread])


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.name.lower().endswith(csv_tables.SUFFIXES))


def training_names(folder: Path) -> list[str]:
    """The names of the folder's tables that say they are for training."""
    names = [path.name for path in files(folder)]
    return best_named(names, TRAINING) or [name for name in names if "train" in name.lower()]  # mnisttrain.csv


def _split_files(folder: Path) -> list[Path]:
    train = training_names(folder)
    others = [path.name for path in files(folder) if path.name not in train]
    named_alike = [name for name in others if name.lower() == train[0].lower().replace("train", "test")]
    return split_paths(folder, train, named_alike or best_named(others, HELD_OUT))


def _is_label(name: str, label: str) -> bool:
    return name.casefold() == label.casefold()


def _is_row_number(name: str, label: str) -> bool:
    return bool(_ROW_NUMBERS.fullmatch(name)) and not _is_label(name, label)


def _check_row_numbers(table: RawTable, name: str) -> None:
    """A measurement may bear such a name, as a refractive index does. Joined tables repeat unnamed row numbers."""
    column = text_column(table._replace(frame=table.frame.loc[:, ~table.frame.columns.duplicated()]), name)
    repeats = name.casefold() == "index" and len(column.texts) < len(column.codes)
    if repeats or (numbers(column) % 1 > 0).any():
        raise DataError(
            f"The column {name!r} in {table.origin} is named as row numbers are, but has fractions or repeats. "
            "Give it another name, or leave it out with drop_columns."
        )


def _inputs(table: RawTable, label: str) -> RawTable:
    names = [name for name in table.frame.columns if not _is_row_number(name, label)]
    name, count = Counter(map(str.casefold, names)).most_common(1)[0]
    if count > 1:
        raise DataError(f"{table.origin} has two columns named {name!r}. Rename one.")
    names = [name for name in names if not _is_label(name, label)]
    if not names:
        raise DataError(f"{table.origin} has no columns beside {label!r}. Add the inputs.")
    return table._replace(frame=table.frame[names])


def _label_column(table: RawTable, label: str) -> str:
    return next(name for name in table.frame.columns if _is_label(name, label))


def _with_target(
    inputs: Sequence[RawTable], tables: Sequence[RawTable], label: str
) -> tuple[columns.Features, str, list[np.ndarray]]:
    """The features, and the target's name and values. All are read together, since they share their decimal marks."""
    target = _label_column(tables[0], label)
    joined = [
        given._replace(frame=given.frame.assign(**{target: table.frame[_label_column(table, label)]}))
        for given, table in zip(inputs, tables, strict=True)
    ]
    found = columns.features(joined, target)
    if found.names[-1] != target:
        raise DataError(
            f"The column {target!r} in {tables[0].origin} holds no measurements, which a regression needs. "
            "Set `label` to another column, or leave task out."
        )
    if len(found.names) == 1:
        raise DataError(f"{tables[0].origin} has no columns to learn from. Add the inputs.")
    rest = found._replace(names=found.names[:-1], values=[values[:, :-1] for values in found.values])
    return rest, target, [values[:, -1] for values in found.values]


def _labels(table: RawTable, label: str) -> np.ndarray:
    column = text_column(table, _label_column(table, label))
    check_filled(column, allowed=("NA",))  # NA may be a class, such as a region
    return np.array(column.texts, object)[column.codes]


def _read_table(path: Path, label: str, encoding: str | None) -> RawTable:
    header = csv_tables.find_header(path, [label], encoding, "Set `label` to the column to predict.")
    _check_feature_count(path, header.names)
    return RawTable(csv_tables.rows_below(header, path, encoding), str(path), "line", header.delimiter)


def _check_feature_count(path: Path, names: Sequence[str]) -> None:
    """Before the rows are read, which takes seconds at such a width. The label is one of the `names`."""
    if sum(1 for name in names if name and not _PIXEL.fullmatch(name)) > MOST_FEATURES + 1:
        raise DataError(
            f"{path} has more than {MOST_FEATURES:,} features, which is the limit. Keep fewer columns, or if they "
            "are pixels, name them pixel0, pixel1 and so on."
        )
