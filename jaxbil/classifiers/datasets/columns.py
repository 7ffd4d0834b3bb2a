"""From the columns of a training table and its test table to features, which are numbers."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbil.classifiers.datasets import cells
from jaxbil.classifiers.datasets.cells import MOST_FEATURES, Column, RawTable, check_filled, text_column
from jaxbil.errors import DataError, suggest
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.data_files import check_spellings, words

_IDENTIFIER_WORDS = {"id", "uid", "uuid", "guid"}
_SHORTEST_COUNT = 30  # fewer rows may count up by chance, or by design
_FAULTS_LISTED = 8
_DROP = "set drop_columns, as in --config.drop_columns=A,B (for `jaxbil info`, --drop-columns A B)"

_MOST_CATEGORIES = 250
_ALWAYS_ALLOWED = 10  # however few the rows
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b.*|\d{1,2}:\d\d\b.*")
_AMOUNT = re.compile(
    r"[-+\N{MINUS SIGN}(]?([$€£¥]\s?-?[\d.,]+|[\d.,]+\s?[$€£¥%]|[\d.,]+\s[^\d\s]+|\d+[.,]\d+[^\d\s.,]+)\)?"
)


class Features(NamedTuple):
    """`values` has an array of [rows, names] for each table. `written` is the text that numbers were read from."""

    names: list[str]
    values: list[np.ndarray]
    notes: list[str]
    written: Sequence[Column] = ()


def dropped(tables: Sequence[RawTable], names: Sequence[str]) -> list[RawTable]:
    """The tables without those columns, whatever their case."""
    known = [name for table in tables for name in table.frame.columns]
    unwanted = set()
    for name in names:
        matches = [name] if name in known else [other for other in known if other.casefold() == name.casefold()]
        if not matches:
            choices = list(dict.fromkeys(known))[:30]
            raise DataError(f"{tables[0].origin} has no column {name!r} to drop. {suggest(name, choices)}")
        unwanted.update(matches)
    if not unwanted:
        return list(tables)
    return [table._replace(frame=table.frame.drop(columns=list(unwanted), errors="ignore")) for table in tables]


def aligned(tables: Sequence[RawTable]) -> list[RawTable]:
    """The tables with their columns in the order of the first."""
    train = tables[0]
    test = tables[-1]
    names = list(train.frame.columns)
    if list(test.frame.columns) == names:
        return list(tables)
    if sorted(test.frame.columns) != sorted(names) or not test.frame.columns.is_unique:
        unshared = sorted(set(names) ^ set(test.frame.columns))
        raise DataError(
            f"{train.origin} and {test.origin} have different columns: only one has {unshared[:10]}. "
            f"Give both the same, or {_DROP}."
        )
    return [train, test._replace(frame=test.frame[names])]


def features(tables: Sequence[RawTable], target: str | None = None) -> Features:
    """The features in `aligned` tables. One error lists every column that cannot be read, or only the `target`."""
    names = tables[0].frame.columns
    if not names.is_unique:
        raise DataError(f"{tables[0].origin} has two columns named {names[names.duplicated()][0]!r}. Rename one.")
    blocks = []
    faults = {}
    count = 0
    rows = sum(len(table.frame) for table in tables)
    for name in names:
        try:
            blocks.append(_column_features(tables, name, is_target=name == target))
        except DataError as error:
            if name == target:  # which cannot be dropped
                raise
            faults[name] = str(error)
            continue
        count += len(blocks[-1].names)
        if len(blocks[-1].names) > 1 and count > MOST_FEATURES:
            raise DataError(
                f"{tables[0].origin} gives more than {MOST_FEATURES:,} features, which is the limit; each category "
                f"is one. Group the categories, or {_DROP}."
            )
        if len(blocks[-1].names) > 1:
            require_memory(32 * rows * count, f"Encoding the column {name!r}", "Group the categories.")
    if faults:
        raise DataError(_listed(faults))
    if not any(block.names for block in blocks):
        raise DataError(f"{tables[0].origin} has no columns to learn from. Add the inputs.")

    if mark := cells.thousands_mark(_written(blocks)):
        blocks = [_without_thousands(block, mark) for block in blocks]
    notes = cells.check_marks(_written(blocks))
    return Features(
        [name for block in blocks for name in block.names],
        [np.ascontiguousarray(np.hstack([block.values[place] for block in blocks])) for place in range(len(tables))],
        notes + [note for block in blocks for note in block.notes],
    )


def check_identifiers(names: Sequence[str], x: np.ndarray, origin: str, target: np.ndarray | None = None) -> None:
    """Refuse features that may tell the rows apart rather than describe them. `x` is [rows, names].

    Tables are often sorted by class, and such a column then gives the class away. If they are sorted by a
    regression's `target`, so does one that counts in larger steps.
    """
    if len(x) < _SHORTEST_COUNT:
        return
    is_sorted = target is not None and any(pd.Series(y).is_monotonic_increasing for y in (target, target[::-1]))
    for name, values in zip(names, x.T, strict=True):
        steps = np.diff(values)
        rises = steps.min() > 0 and not (values % 1).any()
        if rises and (np.ptp(values) < 2 * len(values) or (is_sorted and not np.ptp(steps))):
            remedy = "If it is a measurement, shuffle the rows"
        elif name.lower().endswith("id") and not (values % 1).any() and len(np.unique(values)) == len(values):
            remedy = "If it is a measurement, rename it"  # userid, or lipid
        else:
            continue
        raise DataError(
            f"The column {name!r} in {origin} seems to number the rows, which could give their labels away. "
            f"{remedy}. To leave it out, {_DROP}."
        )


def named_as_identifier(name: str) -> bool:
    return not _IDENTIFIER_WORDS.isdisjoint(words(name))


def _column_features(tables: Sequence[RawTable], name: str, is_target: bool) -> Features:
    if named_as_identifier(name) and (found := _identifiers(tables, name)):
        return found
    dtypes = [table.frame[name].dtype for table in tables]
    if all(map(_holds_numbers, dtypes)):
        return Features([name], [_stored_numbers(table, name)[:, None] for table in tables], [])
    columns = [text_column(table, name) for table in tables]
    for column in columns:
        check_filled(column)
    if isinstance(dtypes[0], pd.CategoricalDtype):
        return _one_hot(columns)

    values = [cells.numbers(column) for column in columns]
    if np.isnan(np.concatenate(values)).any():
        columns = cells.ungrouped(columns)
        values = [cells.numbers(column) for column in columns]
    is_number = ~np.isnan(np.concatenate(values))
    if is_number.all():
        return _read_numbers(columns, values)
    texts = [text for column in columns for text in column.texts]
    # Beside other words, true and false are categories too.
    if any(not text.isalpha() for text in itertools.compress(texts, is_number)):
        raise _text_among_numbers(columns, values, is_target)
    _check_categories(columns[0])
    return _one_hot(columns)


def _identifiers(tables: Sequence[RawTable], name: str) -> Features | None:
    """Identifiers are no quantities, even as numbers: a few are categories, and many are left out."""
    columns = [text_column(table, name) for table in tables]
    values = cells.numbers(columns[0])
    is_numeric = not np.isnan(values).any()
    if is_numeric and (len(set(values)) <= 2 or (values % 1).any()):
        return None  # a flag such as has_id, or a measurement
    if _too_many(columns[0]) or len(columns[0].texts) == len(columns[0].codes):
        nothing = [np.empty((len(table.frame), 0), np.float32) for table in tables]
        note = f"Its column {name!r} holds identifiers, and was left out. If it is a measurement, rename it."
        return Features([], nothing, [note])
    if not is_numeric:
        return None
    for column in columns:
        check_filled(column)
    whole = [column._replace(texts=[text.removesuffix(".0") for text in column.texts]) for column in columns]
    return _one_hot(whole)


def _holds_numbers(dtype: object) -> bool:
    if isinstance(dtype, pd.CategoricalDtype):
        dtype = dtype.categories.dtype
    return pd.api.types.is_numeric_dtype(dtype) and not pd.api.types.is_complex_dtype(dtype)


def _stored_numbers(table: RawTable, name: str) -> np.ndarray:
    values = table.frame[name].astype(np.float64).to_numpy()
    if (rows := np.flatnonzero(~np.isfinite(values))).size:
        raise DataError(
            f"{table.place(rows[0])} has a missing or infinite value in column {name!r}. Fill it in, or drop the row."
        )
    return values


def _read_numbers(columns: Sequence[Column], values: Sequence[np.ndarray]) -> Features:
    """`values` are the numbers in the columns' distinct texts."""
    by_row = [_compact(numbers)[column.codes, None] for numbers, column in zip(values, columns, strict=True)]
    return Features([columns[0].name], by_row, [], columns)


def _written(blocks: Sequence[Features]) -> list[Column]:
    return [column for block in blocks for column in block.written]


def _without_thousands(block: Features, mark: str) -> Features:
    if not any(cells.has_mark(mark, column) for column in block.written):
        return block
    columns = cells.without_mark(mark, block.written)
    note = f"The {mark!r} in its column {block.names[0]!r} was taken to mark thousands, since decimals have another."
    return _read_numbers(columns, [cells.numbers(column) for column in columns])._replace(notes=[note])


def _compact(values: np.ndarray) -> np.ndarray:
    """Whole pixels are exact in float32, at half the memory."""
    exact = np.abs(values).max() <= 2**24 and not (values % 1).any()
    return values.astype(np.float32) if exact else values


def _text_among_numbers(columns: Sequence[Column], values: Sequence[np.ndarray], is_target: bool) -> DataError:
    place = next(place for place, numbers in enumerate(values) if np.isnan(numbers).any())
    column = columns[place]
    text = column.texts[np.isnan(values[place]).argmax()]
    remedy = "drop the row" if is_target else "if the column holds categories, put a letter before its numbers"
    return DataError(
        f"{column.place_of(text)} has {text!r} in column {column.name!r}, which is no plain number, in a column "
        f"that has numbers. Make it a number, or {remedy}."
    )


def _listed(faults: dict[str, str]) -> str:
    lines = list(faults.values())[:_FAULTS_LISTED]
    if len(faults) > _FAULTS_LISTED:
        lines.append(f"{len(faults) - _FAULTS_LISTED:,} more columns cannot be read.")
    return "\n".join([*lines, f"To leave out {list(faults)[:_FAULTS_LISTED]} instead, {_DROP}."])


def _too_many(column: Column) -> bool:
    """Whether the values repeat too little for categories, as names and free text do."""
    limit = min(_MOST_CATEGORIES, max(_ALWAYS_ALLOWED, len(column.codes) // 2))
    return len(set(column.texts)) > limit


def _check_categories(column: Column) -> None:
    """Refuse text that stands for something else than categories."""
    example = column.texts[0]
    found = f"{column.place_of(example)} has {example!r} in column {column.name!r}"
    if all(map(_AMOUNT.fullmatch, column.texts)):
        raise DataError(f"{found}, which is no plain number. Remove the units.")
    if all(map(_DATE.fullmatch, column.texts)):
        raise DataError(f"{found}, which is a date or a time. Turn it into numbers, such as a year and a month.")
    if _too_many(column):
        raise DataError(
            f"{found}, one of {len(set(column.texts)):,} different texts in {len(column.codes):,} rows. That is too "
            f"many for categories, which must repeat and number at most {_MOST_CATEGORIES}. Group them."
        )


def _one_hot(columns: Sequence[Column]) -> Features:
    """A feature for each category. The first table decides the categories."""
    name = columns[0].name
    categories = sorted(set(columns[0].texts))
    unseen = sorted(set(columns[-1].texts) - set(categories))
    check_spellings([*categories, *unseen], f"The column {name!r} in {columns[-1].table.origin}")
    places = [pd.Index(categories).get_indexer(column.texts)[column.codes] for column in columns]
    values = [np.equal.outer(place, np.arange(len(categories))) for place in places]
    notes = [f"Its column {name!r} holds categories, and became a feature of 0 and 1 for each: {_some(categories)}."]
    if unseen:
        notes.append(f"Only the test rows have {_some(unseen)} in column {name!r}. There all its features are 0.")
    return Features([f"{name}={category}" for category in categories], values, notes)


def _some(texts: Sequence[str]) -> str:
    first = ", ".join(map(repr, texts[:10]))
    return first if len(texts) <= 10 else f"{first} and {len(texts) - 10} more"
