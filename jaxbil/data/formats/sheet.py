"""The cells of a CSV file, as people and spreadsheets save it."""

import io
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbil.data.decoding import decode
from jaxbil.data.unpacking import unpacked, unpacked_size
from jaxbil.errors import DataError, suggest
from jaxbil.resources import require_memory

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_ARCHIVE_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .xls


class Sheet(NamedTuple):
    """`cells` holds text. Its columns bear the header's names, and its index is the lines of the file."""

    cells: pd.DataFrame
    delimiter: str
    notes: list[str]


class _Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]


def read_sheet(path: Path, label: str, encoding: str | None) -> Sheet:
    """The rows below the header that names `label`, without the empty ones."""
    content, notes = _as_utf8(path, encoding)
    header = _find_header(content, path, label)
    rows = _parse(content, header.delimiter, path)
    rows = _without_blanks(rows.loc[header.line + 1 :])
    if rows.empty:
        raise DataError(f"{path} has a header but no examples.")
    names = [*header.names, *[""] * rows.shape[1]][: rows.shape[1]]
    # The first column needs no name, since it may number the rows.
    for place, name in enumerate(names[1:], 1):
        if not name and (filled := _filled(rows[place])).any():
            raise DataError(
                f"{path}, line {filled.idxmax()}, has more values than the header has names. Name every column, and "
                "with decimal commas separate the columns by semicolons."
            )
    rows.columns = names
    return Sheet(rows.loc[:, rows.columns != ""], header.delimiter, notes)


def _as_utf8(path: Path, encoding: str | None) -> tuple[bytes, list[str]]:
    """The file in one encoding and with one kind of line end, and a note if its encoding was guessed."""
    require_memory(8 * unpacked_size(path), f"Reading {path}", "Use fewer rows, or save the arrays as .npz.")
    with unpacked(path) as file:
        content = file.read()
    if content.startswith(_ARCHIVE_STARTS):
        raise DataError(f"{path} is a workbook or an archive, whatever its name. Save the sheet as CSV.")
    decoded = decode(content, path, encoding)
    if "\0" in decoded.text:
        raise DataError(f"{path} holds NUL characters, so it is no plain text. Save it as UTF-8, or set `encoding`.")
    if not decoded.text or decoded.text.isspace():
        raise DataError(f"{path} is empty. Save the table again.")
    notes = []
    if decoded.guessed:
        notes.append(
            f"{path.name} is not UTF-8, and was read as {decoded.encoding}, which is a guess. If its names come out "
            "wrong, set `encoding`, for instance to cp1251 for Cyrillic."
        )
    return decoded.text.replace("\r\n", "\n").replace("\r", "\n").encode(), notes


def _parse(content: bytes, delimiter: str, path: Path, count: int | None = None) -> pd.DataFrame:
    """The first `count` rows or all, as text, by the line on which each starts. Short rows are filled with ""."""
    line_count = content.count(b"\n") + (not content.endswith(b"\n"))
    if count is not None:
        line_count = min(line_count, 10 * count)  # a row may take several lines
    # pandas must be told the width, or it takes that of the first row, which may be a title.
    lines = itertools.islice(io.BytesIO(content), line_count)
    width = 1 + max(line.count(delimiter.encode()) for line in lines)
    require_memory(16 * width * line_count, f"Reading {path}", "Use fewer rows or columns.")
    try:
        rows = pd.read_csv(
            io.BytesIO(content),
            sep=delimiter,
            header=None,
            names=range(width),
            index_col=False,
            nrows=count,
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


def _find_header(content: bytes, path: Path, label: str) -> _Header:
    """Of the early rows that name the label, the one with the most names: titles may come before it."""
    candidates = []
    failures = []
    for delimiter in _DELIMITERS:
        try:
            rows = _parse(content, delimiter, path, _HEADER_WITHIN)
        except DataError as error:  # with a wrong delimiter, a quote may never close
            failures.append(error)
            continue
        for line, cells in zip(rows.index, rows.to_numpy(), strict=True):
            candidates.append(_Header(delimiter, line, [cell.strip() for cell in cells]))
    candidates.sort(key=lambda row: (-sum(map(bool, row.names)), row.line))
    for row in candidates:
        if label.casefold() in map(str.casefold, row.names):
            return row
    if failures:
        raise failures[0]
    raise DataError(
        f"{path} has no column named {label!r}. Set `label` to the column of classes. {_advice(label, candidates)}"
    )


def _advice(label: str, candidates: list[_Header]) -> str:
    for row in candidates:
        names = [name for name in row.names if name]
        has_letters = all(re.search(r"[^\W\d]", name) for name in names)
        if len(names) > 1 and has_letters:
            return suggest(label, names[:30])
    return "Its first row must name the columns."


def _without_blanks(rows: pd.DataFrame) -> pd.DataFrame:
    blank = rows.index
    for place in rows.columns:
        blank = blank[~_filled(rows[place].loc[blank])]
        if blank.empty:
            return rows
    return rows.drop(index=blank)


def _filled(column: pd.Series) -> pd.Series:
    return column.str.strip() != ""
