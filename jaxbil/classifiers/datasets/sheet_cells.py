"""A table and its columns of text, which know where each value stands so that an error can name the place."""

import unicodedata
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbil.errors import DataError

MOST_FEATURES = 10_000  # a model has a term for each pair
LONGEST_CELL = 1000  # characters

# Case matters, since Na and Nan are names.
_MISSING = {"", "?", "NA", "na", "<NA>", "N/A", "n/a", "N/a", "#N/A", "#n/a", "NaN", "nan", "NAN", "NULL", "null"}


class Table(NamedTuple):
    """The index of `frame` numbers its rows in the `unit` that the user knows them by."""

    frame: pd.DataFrame
    origin: str
    unit: str = "example"
    delimiter: str = ","

    def place(self, row: int) -> str:
        return f"{self.origin}, {self.unit} {self.frame.index[row]},"


class Column(NamedTuple):
    """Row `i` holds `texts[codes[i]]`, so that a value which repeats is read once."""

    table: Table
    name: str
    texts: list[str]
    codes: np.ndarray

    def place_of(self, text: str) -> str:
        """Where `text` first stands."""
        return self.table.place(int(np.argmax(self.codes == self.texts.index(text))))


def text_column(table: Table, name: str) -> Column:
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
