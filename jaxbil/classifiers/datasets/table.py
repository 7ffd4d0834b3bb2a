"""CSV files with a label column, alone or as a training and a test file in a folder."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxbil.classifiers.datasets import columns, numerals
from jaxbil.classifiers.datasets.assemble import Examples, Part, flat_images
from jaxbil.classifiers.datasets.sheet import read_sheet
from jaxbil.classifiers.datasets.sheet_cells import MOST_FEATURES, Table, check_filled, text_column
from jaxbil.errors import DataError
from jaxbil.storage.data_files import HELD_OUT, TRAINING, best_named, left_out

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")

_PIXEL = re.compile(r"(pixels?|pix|px)[ _.-]?\d+([x_]\d+)?|\d+x\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"p?_?\d+", re.IGNORECASE)
_ROW_NUMBERS = re.compile(r"id|index|unnamed: \d+", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user said about a table."""

    label: str
    drop_columns: Sequence[str] = ()
    encoding: str | None = None


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.name.lower().endswith(SUFFIXES))


def training_names(folder: Path) -> list[str]:
    """The names of the folder's tables that say they are for training."""
    names = [path.name for path in files(folder)]
    return best_named(names, TRAINING) or [name for name in names if "train" in name.lower()]  # mnisttrain.csv


def read_folder(folder: Path, options: Options) -> Examples:
    """A folder that has `training_names`."""
    train = training_names(folder)
    others = [path.name for path in files(folder) if path.name not in train]
    twins = [name for name in others if name.lower() == train[0].lower().replace("train", "test")]
    test = twins or best_named(others, HELD_OUT)
    for split in (train, test):
        if len(split) > 1:
            raise DataError(f"{folder} has {' and '.join(split[:5])} for one split. Keep one of them there.")
    paths = [folder / name for name in train + test]
    notes = left_out(folder, paths, has_test=bool(test))
    examples = read(paths, options)
    return dataclasses.replace(examples, notes=[*examples.notes, *notes])


def read(paths: Sequence[Path], options: Options) -> Examples:
    """`paths` are the training file, and the test file if there is one."""
    if options.label.casefold() in map(str.casefold, options.drop_columns):
        raise DataError(f"drop_columns names {options.label!r}, the column of classes. Drop only features.")
    sheets = [read_sheet(path, options.label, options.encoding, _check_count) for path in paths]
    notes = []
    tables = [Table(sheet.cells, str(path), "line", sheet.delimiter) for path, sheet in zip(paths, sheets, strict=True)]
    tables = columns.dropped(tables, options.drop_columns)
    for name in tables[0].frame.columns:
        if _numbers_rows(name, options.label):
            _check_row_numbers(tables[0], name)
            notes.append(f"Its column {name!r} was taken for row numbers, and left out.")

    inputs = columns.aligned([_inputs(table, options.label) for table in tables])
    labels = [_labels(table, options.label) for table in tables]
    found = columns.features(inputs)
    notes += found.notes
    parts = [Part(x, y, table.origin) for x, y, table in zip(found.values, labels, tables, strict=True)]

    names: list[str] | None = found.names
    side = math.isqrt(len(found.names))
    if side > 3 and side**2 == len(found.names) and all(map(_PIXEL.fullmatch, found.names)):
        parts = [part._replace(x=part.x.reshape(-1, side, side)) for part in parts]
        names = None
    elif all(map(_NUMBERED.fullmatch, found.names)) and flat_images(parts[0].x):
        names = None
    else:
        columns.check_identifiers(found.names, parts[0].x, parts[0].origin)
    return Examples(parts[0], parts[1] if len(parts) > 1 else None, names, notes=notes)


def _check_count(path: Path, names: Sequence[str]) -> None:
    """Before the rows are read, which takes seconds at such a width. The label is one of the `names`."""
    if sum(1 for name in names if name and not _PIXEL.fullmatch(name)) > MOST_FEATURES + 1:
        raise DataError(
            f"{path} has more than {MOST_FEATURES:,} features, which is the limit. Keep fewer columns, or if they "
            "are pixels, name them pixel0, pixel1 and so on."
        )


def _is_label(name: str, label: str) -> bool:
    return name.casefold() == label.casefold()


def _numbers_rows(name: str, label: str) -> bool:
    return bool(_ROW_NUMBERS.fullmatch(name)) and not _is_label(name, label)


def _check_row_numbers(table: Table, name: str) -> None:
    """A measurement may bear such a name, as a refractive index does. Joined tables repeat unnamed row numbers."""
    column = text_column(table._replace(frame=table.frame.loc[:, ~table.frame.columns.duplicated()]), name)
    repeats = name.casefold() == "index" and len(column.texts) < len(column.codes)
    if repeats or (numerals.numbers(column) % 1 > 0).any():
        raise DataError(
            f"The column {name!r} in {table.origin} is named as row numbers are, but has fractions or repeats. "
            "Give it another name, or leave it out with drop_columns."
        )


def _inputs(table: Table, label: str) -> Table:
    names = [name for name in table.frame.columns if not _numbers_rows(name, label)]
    name, count = Counter(map(str.casefold, names)).most_common(1)[0]
    if count > 1:
        raise DataError(f"{table.origin} has two columns named {name!r}. Rename one.")
    names = [name for name in names if not _is_label(name, label)]
    if not names:
        raise DataError(f"{table.origin} has no columns beside {label!r}. Add the inputs.")
    return table._replace(frame=table.frame[names])


def _labels(table: Table, label: str) -> np.ndarray:
    column = text_column(table, next(name for name in table.frame.columns if _is_label(name, label)))
    check_filled(column, allowed=("NA",))  # NA may be a class, such as a region
    return np.array(column.texts, object)[column.codes]
