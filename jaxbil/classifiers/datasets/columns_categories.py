"""A column of text, as one feature of 0 and 1 for each of its categories."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxbil.classifiers.datasets.sheet_cells import Column
from jaxbil.errors import DataError
from jaxbil.storage.data_files import check_spellings

_MOST_CATEGORIES = 250
_ALWAYS_ALLOWED = 10  # however few the rows
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b.*|\d{1,2}:\d\d\b.*")
_AMOUNT = re.compile(
    r"[-+\N{MINUS SIGN}(]?([$€£¥]\s?-?[\d.,]+|[\d.,]+\s?[$€£¥%]|[\d.,]+\s[^\d\s]+|\d+[.,]\d+[^\d\s.,]+)\)?"
)


def too_many(column: Column) -> bool:
    """Whether the values repeat too little for categories, as names and free text do."""
    limit = min(_MOST_CATEGORIES, max(_ALWAYS_ALLOWED, len(column.codes) // 2))
    return len(set(column.texts)) > limit


def check_categories(column: Column) -> None:
    """Refuse text that stands for something else than categories."""
    example = column.texts[0]
    found = f"{column.place_of(example)} has {example!r} in column {column.name!r}"
    if all(map(_AMOUNT.fullmatch, column.texts)):
        raise DataError(f"{found}, which is no plain number. Remove the units.")
    if all(map(_DATE.fullmatch, column.texts)):
        raise DataError(f"{found}, which is a date or a time. Turn it into numbers, such as a year and a month.")
    if too_many(column):
        raise DataError(
            f"{found}, one of {len(set(column.texts)):,} different texts in {len(column.codes):,} rows. That is too "
            f"many for categories, which must repeat and number at most {_MOST_CATEGORIES}. Group them."
        )


def one_hot(columns: Sequence[Column]) -> tuple[list[str], list[np.ndarray], list[str]]:
    """The features' names, their values in each table, and notes. The first table decides the categories."""
    name = columns[0].name
    categories = sorted(set(columns[0].texts))
    unseen = sorted(set(columns[-1].texts) - set(categories))
    check_spellings([*categories, *unseen], f"The column {name!r} in {columns[-1].table.origin}")
    places = [pd.Index(categories).get_indexer(column.texts)[column.codes] for column in columns]
    values = [np.equal.outer(place, np.arange(len(categories))) for place in places]
    notes = [f"Its column {name!r} holds categories, and became a feature of 0 and 1 for each: {_some(categories)}."]
    if unseen:
        notes.append(f"Only the test rows have {_some(unseen)} in column {name!r}. There all its features are 0.")
    return [f"{name}={category}" for category in categories], values, notes


def _some(texts: Sequence[str]) -> str:
    shown = ", ".join(map(repr, texts[:10]))
    return shown if len(texts) <= 10 else f"{shown} and {len(texts) - 10} more"
