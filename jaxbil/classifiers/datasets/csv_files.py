"""CSV files as people and spreadsheets save them: one with a label column, or a training and a test file."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbil.classifiers.datasets import columns
from jaxbil.classifiers.datasets.assemble import Examples, RawSplit, flat_images, split_paths
from jaxbil.classifiers.datasets.cells import LONGEST_CELL, MOST_FEATURES, RawTable, check_filled, numbers, text_column
from jaxbil.errors import DataError, suggest
from jaxbil.runtime.resources import require_memory
from jaxbil.storage import decoding
from jaxbil.storage.data_files import HELD_OUT, TRAINING, best_named, left_out
from jaxbil.storage.decoding import unpacked, unpacked_size

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")

_PIXEL = re.compile(r"(pixels?|pix|px)[ _.-]?\d+([x_]\d+)?|\d+x\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"p?_?\d+", re.IGNORECASE)
_ROW_NUMBERS = re.compile(r"id|index|unnamed: \d+", re.IGNORECASE)

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_START = 4_000_000  # the characters in which the header must end
_MOST_COLUMNS = 20_000
_MOST_PADDING = 10_000_000  # cells that short rows lack
_ARCHIVE_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .xls


class _Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]


def read(path: Path, label: str, drop_columns: Sequence[str], encoding: str | None) -> Examples:
    """A file, or a folder that has `training_names`."""
    paths = _split_files(path) if path.is_dir() else [path]
    unread = left_out(path, paths, has_test=len(paths) > 1) if path.is_dir() else []
    if label.casefold() in map(str.casefold, drop_columns):
        raise DataError(f"drop_columns names {label!r}, the column of classes. Drop only features.")
    tables = columns.dropped([_read_table(file, label, encoding) for file in paths], drop_columns)
    notes = []
    for name in tables[0].frame.columns:
        if _is_row_number(name, label):
            _check_row_numbers(tables[0], name)
            notes.append(f"Its column {name!r} was taken for row numbers, and left out.")

    inputs = columns.aligned([_inputs(table, label) for table in tables])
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
    return sorted(path for path in folder.glob("[!.]*") if path.name.lower().endswith(SUFFIXES))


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


def _labels(table: RawTable, label: str) -> np.ndarray:
    column = text_column(table, next(name for name in table.frame.columns if _is_label(name, label)))
    check_filled(column, allowed=("NA",))  # NA may be a class, such as a region
    return np.array(column.texts, object)[column.codes]


def _read_table(path: Path, label: str, encoding: str | None) -> RawTable:
    """The rows below the header that names `label`, as text and without the empty ones."""
    header = _find_header(_start(path, encoding), path, label)
    _check_feature_count(path, header.names)
    unpacked_size(
        path, lambda size: require_memory(8 * size, f"Reading {path}", "Use fewer rows, or save the arrays as .npz.")
    )
    rows = _parse(decoding.read(path, encoding=encoding).encode(), header, path)
    rows = _without_blanks(rows.loc[header.line + 1 :])
    if rows.empty:
        raise DataError(f"{path} has a header but no examples.")
    names = [*header.names, *[""] * rows.shape[1]][: rows.shape[1]]
    # The first column needs no name, since it may number the rows.
    unnamed = [place for place, name in enumerate(names[1:], 1) if not name]
    if unnamed and (filled := _filled(rows.loc[:, unnamed].to_numpy())).any():
        raise DataError(
            f"{path}, line {rows.index[filled.argmax()]}, has more values than the header has names. Name every "
            "column, and with decimal commas separate the columns by semicolons."
        )
    rows.columns = names
    return RawTable(rows.loc[:, rows.columns != ""], str(path), "line", header.delimiter)


def _check_feature_count(path: Path, names: Sequence[str]) -> None:
    """Before the rows are read, which takes seconds at such a width. The label is one of the `names`."""
    if sum(1 for name in names if name and not _PIXEL.fullmatch(name)) > MOST_FEATURES + 1:
        raise DataError(
            f"{path} has more than {MOST_FEATURES:,} features, which is the limit. Keep fewer columns, or if they "
            "are pixels, name them pixel0, pixel1 and so on."
        )


def _start(path: Path, encoding: str | None) -> str:
    with unpacked(path) as file:
        if file.peek().startswith(_ARCHIVE_STARTS):
            raise DataError(f"{path} is a workbook or an archive, whatever its name. Save the sheet as CSV.")
    start = decoding.read(path, _START, encoding)
    if not start.strip():
        raise DataError(f"{path} is empty, or starts with millions of empty lines. Save the table again.")
    return start


def _find_header(start: str, path: Path, label: str) -> _Header:
    """Of the early rows that name the label, the one with the most names: titles may come before it."""
    candidates = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
        line = 1
        with contextlib.suppress(csv.Error):  # with a wrong delimiter, a cell may never end
            for cells in itertools.islice(reader, _HEADER_WITHIN):
                _check_width(len(cells), path, line)
                candidates.append(_Header(delimiter, line, [cell.strip() for cell in cells]))
                line = reader.line_num + 1
    candidates.sort(key=lambda row: (-sum(map(bool, row.names)), row.line))
    candidates = [row for row in candidates if max(map(len, row.names), default=0) <= LONGEST_CELL]
    for row in candidates:
        if label.casefold() in map(str.casefold, row.names):
            return row
    if start.partition("\n")[0].count('"') % 2:
        raise DataError(f"{path}, line 1, is not CSV. Is a quote left open?")
    raise DataError(
        f"{path} has no column named {label!r}. Set `label` to the column of classes. {_advice(label, candidates)}"
    )


def _advice(label: str, candidates: list[_Header]) -> str:
    for row in candidates:
        names = [name for name in row.names if name]
        has_letters = all(re.search(r"[^\W\d]", name) for name in names)
        if len(names) > 1 and has_letters:
            return suggest(label, names[:30])
    return f"Its first row must name the columns, each in at most {LONGEST_CELL:,} characters."


def _parse(content: bytes, header: _Header, path: Path) -> pd.DataFrame:
    """All rows as text, by the line on which each starts. Short rows are filled with ""."""
    line_count = content.count(b"\n") + (not content.endswith(b"\n"))
    width = _width(content, header, path, line_count)
    require_memory(16 * width * line_count, f"Reading {path}", "Use fewer rows or columns.")
    try:
        rows = pd.read_csv(
            io.BytesIO(content),
            sep=header.delimiter,
            header=None,
            names=range(width),
            index_col=False,
            dtype=object,  # pandas would turn the label 01 into 1, and 1,011 into whatever it was told
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise DataError(f"{path} is not CSV ({cause}). Is a quote left open?") from error
    heights = np.ones(len(rows), int)
    if 0 < len(rows) < line_count:  # a quoted cell may hold line breaks
        heights += ["".join(row).count("\n") for row in rows.to_numpy()]
    rows.index = heights.cumsum() - heights + 1
    return rows


def _width(content: bytes, header: _Header, path: Path, line_count: int) -> int:
    """The cells in the longest row. pandas must be told, or it takes the first row, which may be a title."""
    delimiter = header.delimiter.encode()
    most_cells = _MOST_PADDING + 2 * content.count(delimiter)
    width = len(header.names)
    if width * line_count > most_cells:
        raise DataError(
            f"{path} has {line_count:,} lines, most of them empty or far shorter than its header. Remove those."
        )
    quoted = re.compile(rb'(?<![^%b ])"[^"]*"' % re.escape(delimiter))
    for number, line in enumerate(io.BytesIO(content), 1):
        if (count := line.count(delimiter)) < width:
            continue
        width = max(width, 1 + (quoted.sub(b"", line).count(delimiter) if count < _START else count))
        _check_width(width, path, number)
        if width * line_count > most_cells:
            raise DataError(f"{path}, line {number}, has {width:,} cells, far more than the other rows. Correct it.")
    return width


def _check_width(width: int, path: Path, line: int) -> None:
    if width > _MOST_COLUMNS:
        raise DataError(
            f"{path}, line {line}, has more than {_MOST_COLUMNS:,} cells, which is the limit. Give one example on "
            "each line, and fewer columns; save large images as .npz."
        )


def _without_blanks(rows: pd.DataFrame) -> pd.DataFrame:
    doubtful = rows[rows[0].str.strip() == ""]
    blank = doubtful.index[~_filled(doubtful.to_numpy())]
    return rows.drop(index=blank) if len(blank) else rows


def _filled(cells: np.ndarray) -> np.ndarray:
    """For each row, whether it has more than white space."""
    return np.array([bool("".join(row).strip()) for row in cells], bool)
