"""A table's cells: as text, and as numbers that are written with a decimal point or a decimal comma."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbil.errors import DataError
from jaxbil.storage.csv_tables import LONGEST_CELL

MOST_FEATURES = 10_000  # a model has a term for each pair

# Case matters, since Na and Nan are names.
_MISSING = {"", "?", "NA", "na", "<NA>", "N/A", "n/a", "N/a", "#N/A", "#n/a", "NaN", "nan", "NAN", "NULL", "null"}

_BOOLEANS = {"true": 1.0, "false": 0.0}
_MAYBE_THOUSANDS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")
_BELOW_THOUSAND = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}")
# Digits in groups of three, with one mark between the groups and perhaps another before the decimals.
_GROUPED = re.compile(
    r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}(?P<mark>[.,'\u2019 \xa0\u202f])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?"
)


class RawTable(NamedTuple):
    """Columns before they become features. The index of `frame` numbers its rows in the `unit` that users know."""

    frame: pd.DataFrame
    origin: str
    unit: str = "example"
    delimiter: str = ","

    def place(self, row: int) -> str:
        return f"{self.origin}, {self.unit} {self.frame.index[row]},"


class Column(NamedTuple):
    """Row `i` holds `texts[codes[i]]`, so that a value which repeats is read once."""

    table: RawTable
    name: str
    texts: list[str]
    codes: np.ndarray

    def place_of(self, text: str) -> str:
        """Where `text` first stands."""
        return self.table.place(int(np.argmax(self.codes == self.texts.index(text))))


def text_column(table: RawTable, name: str) -> Column:
    codes, values = pd.factorize(table.frame[name].to_numpy(object))
    texts = [unicodedata.normalize("NFC", str(value).strip()) for value in values.tolist()]
    if (absent := codes < 0).any():  # None, NaN and their like
        codes[absent] = len(texts)
        texts.append("")
    return Column(table, name, texts, codes.astype(np.min_scalar_type(len(texts))))


def check_filled(column: Column, allowed: tuple[str, ...] = ()) -> None:
    """Refuse a missing value that is not `allowed`, and rows that a stray quote has drawn into one cell."""
    for text in column.texts:
        if len(text) > LONGEST_CELL:
            raise DataError(
                f"{column.place_of(text)} has more than {LONGEST_CELL:,} characters in column {column.name!r}, which "
                "is the limit. Shorten it, or close a quote that is left open."
            )
        if text in _MISSING and text not in allowed:
            spelling = f" If {text!r} is a name, spell it in another way." if text else ""
            raise DataError(
                f"{column.place_of(text)} has a missing value in column {column.name!r}. "
                f"Fill it in, or drop the row.{spelling}"
            )
        if "\n" in text and text.endswith('"'):
            raise DataError(
                f"{column.place_of(text)} has several lines in column {column.name!r}. Is a quote left open?"
            )


def numbers(column: Column) -> np.ndarray:
    """The `_number` in each of the column's distinct texts."""
    with contextlib.suppress(ValueError):  # plain numbers are read at once, which is several times faster
        values = np.array(column.texts, np.float64)
        if np.isfinite(values).all() and not has_mark("_", column):
            return values
    return np.fromiter(map(_number, column.texts), np.float64, len(column.texts))


def _number(text: str) -> float:
    """The value of a number or of true or false, and otherwise NaN. Either mark is taken for a decimal mark."""
    plain = text.lower().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if plain in _BOOLEANS:
        return _BOOLEANS[plain]
    try:
        value = float(plain)
    except ValueError:
        return math.nan
    return value if math.isfinite(value) and "_" not in plain else math.nan  # Python reads 1_000


def ungrouped(columns: Sequence[Column]) -> list[Column]:
    """One column of each table without its thousands marks, if a value shows what they are, as 1,234.5 does."""
    texts = [text for column in columns for text in column.texts]
    marks = {text: match["mark"] for text in texts if (match := _GROUPED.fullmatch(text))}
    proven = {mark for text, mark in marks.items() if not _MAYBE_THOUSANDS.fullmatch(text)}
    if len(proven) != 1:
        return list(columns)
    mark = proven.pop()
    if any(mark in text and marks.get(text) != mark for text in texts):
        return list(columns)
    return without_mark(mark, columns)


def thousands_mark(columns: Sequence[Column]) -> str | None:
    """The mark that always has three digits after it, in tables that have another mark before their decimals."""
    usual = {_usual_mark(column) for column in columns}
    if len(usual) != 1:
        return None
    decimal = usual.pop()
    mark = "." if decimal == "," else ","
    marked = {text for column in columns if has_mark(mark, column) for text in column.texts if mark in text}
    # A single one may be a typing slip.
    if len(marked) > 1 and all(map(_MAYBE_THOUSANDS.fullmatch, marked)) and _surely_decimal(decimal, columns):
        return mark
    return None


def has_mark(mark: str, column: Column) -> bool:
    return mark in "".join(column.texts)


def without_mark(mark: str, columns: Sequence[Column]) -> list[Column]:
    return [column._replace(texts=[text.replace(mark, "") for text in column.texts]) for column in columns]


def check_marks(columns: Sequence[Column]) -> list[str]:
    """Refuse numbers whose points or commas cannot be taken for decimal marks. Returns notes on doubtful ones."""
    notes = []
    for origin in dict.fromkeys(column.table.origin for column in columns):
        of_table = [column for column in columns if column.table.origin == origin]
        point = _first_with(".", of_table)
        comma = _first_with(",", of_table)
        if point and comma:
            raise DataError(f"{point}, and {comma}. Use one decimal mark, and none between thousands.")
        mark = "." if point else ","
        if (point or comma) and not _surely_decimal(mark, columns):
            notes += _doubt(mark, of_table)
    return notes


def _doubt(mark: str, columns: Sequence[Column]) -> list[str]:
    """Every number with this mark has three digits after it, so it may mark thousands."""
    # A column that is written with three decimals has no bare 900 in it.
    mixed = [
        column for column in columns if has_mark(mark, column) and any(map(_BELOW_THOUSAND.fullmatch, column.texts))
    ]
    example = _first_with(mark, mixed or columns)
    if mark != _usual_mark(columns[0]) or mixed:
        raise DataError(
            f"{example}, where the {mark!r} may mark thousands or decimals. If thousands, save the table without "
            "those marks. If decimals, write one of the numbers with four."
        )
    if mark == ",":
        return [f"{example}, where the {mark!r} was taken to mark decimals. If it marks thousands, remove it."]
    return []


def _usual_mark(column: Column) -> str:
    """The decimal mark that goes with the table's delimiter."""
    return "," if column.table.delimiter == ";" else "."


def _first_with(mark: str, columns: Sequence[Column]) -> str | None:
    for column in columns:
        if has_mark(mark, column):
            text = next(text for text in column.texts if mark in text)
            return f"{column.place_of(text)} has {text!r} in column {column.name!r}"
    return None


def _surely_decimal(mark: str, columns: Sequence[Column]) -> bool:
    texts = (text for column in columns for text in column.texts)
    return any(mark in text and not _MAYBE_THOUSANDS.fullmatch(text) for text in texts)
