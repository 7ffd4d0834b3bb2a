"""From labels as they were written to numbered classes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.classifiers.datasets.sheet_cells import LONGEST_CELL
from jaxbil.errors import DataError
from jaxbil.storage.data_files import check_spellings

_MOST_CLASSES = 1000
_MISSING = ("na", "nan", "null")  # in any case, where the other labels are numbers
_MOST_FRACTIONS = 10  # as in ratings by half stars
_MOST_LEVELS = 20  # of whole numbers that are classes, whatever they count
_QUANTITY = re.compile(r"[$€£¥]?\s?(?P<number>[-+]?(\d{1,15}([.,]\d*)?|[.,]\d+)(e-\d+)?)(?P<unit>\D*)")
_IN_THOUSANDS = re.compile(r"\d,\d{3}[.,]\d")
_SUMMARY = re.compile(r"(grand |sub-?)?totals?:?|sum|mean|average|median|count", re.IGNORECASE)
_LEADING_ZEROS = re.compile(r"\s*[-+]?(0*)\d")


def numbered(
    labels: Sequence[np.ndarray], origins: Sequence[str], names: Sequence[str] | None
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """Class names, and each split's labels as their numbers. Labels that are all numbers sort as numbers."""
    codes, distinct = zip(*map(_factorized, labels, origins), strict=True)
    labels = _comparable(list(distinct), origins[0])
    known = np.unique(labels[0]) if names is None else np.arange(len(names))
    if names is None and len(known) > min(_MOST_CLASSES, max(_MOST_LEVELS, len(codes[0]) // 2)):
        raise _too_many(origins[0], len(known), len(codes[0]))
    for origin, y in zip(origins, labels, strict=True):
        if (unknown := np.setdiff1d(y, known)).size:
            raise DataError(
                f"{origin} has the label {_spelt(unknown[0].item())}, which is not among the classes "
                f"{', '.join(map(_spelt, known.tolist()))}. Use files of one data set."
            )
    classes = tuple(names or map(_spelt, known.tolist()))
    return classes, [np.searchsorted(known, y).astype(np.int32)[own] for y, own in zip(labels, codes, strict=True)]


def check_classes(classes: Sequence[str], y: np.ndarray, origin: str, is_table: bool) -> list[str]:
    """Refuse labels that are not what they would be taken for. Returns a note on classes of one example."""
    counts = np.bincount(y, minlength=len(classes))
    check_spellings(classes, origin)
    if _is_measurement(classes, counts, is_table):
        raise DataError(
            f"The labels in {origin} seem to be a measurement: {len(classes):,} different numbers, such as "
            f"{', '.join(classes[:3])} and {classes[-1]}. jaxbil trains classifiers, and does no regression. Sort the "
            "values into a few bins, or if they do name classes, put a letter before each."
        )
    single = [name for name, count in zip(classes, counts, strict=True) if count == 1]
    if is_table and (summary := next(filter(_SUMMARY.fullmatch, single), None)):
        raise DataError(f"{origin} has one row labelled {summary!r}, which seems to sum up the others. Remove it.")
    return [f"The classes {single[:10]} have one example each, as a typing slip would."] if single else []


def _is_measurement(classes: Sequence[str], counts: np.ndarray, is_table: bool) -> bool:
    """Many fractions are. So are a table's many whole numbers, unless they are laid out as class numbers or codes."""
    if len(classes) > _MOST_FRACTIONS and any(map(_IN_THOUSANDS.search, classes)):
        return True
    found = [match for name in classes if (match := _QUANTITY.fullmatch(name))]
    if len(found) < 0.9 * len(classes) or len({match["unit"] for match in found}) > 1:
        return False
    values = np.unique([float(match["number"].replace(",", ".")) for match in found])
    if (values % 1).any():
        return len(values) > _MOST_FRACTIONS
    if not is_table or len(values) <= _MOST_LEVELS or (counts.min() > 1 and np.ptp(counts) <= 1):
        return False
    places = 1 + np.ptp(values) / np.gcd.reduce(np.diff(values).astype(np.int64))
    if values[0] in (0, 1) and values[1] - values[0] == 1:
        # A count thins out and leaves gaps. The sizes of classes, unlike a measurement's, do not follow a curve.
        is_curve = counts.max() > 3 * counts.min() and np.mean(np.diff(counts) ** 2) < 0.6 * counts.var()
        return bool(is_curve or (places > len(values) + 1 and counts.min() == 1))
    return bool(places < 3 * len(values) or np.median(counts) <= 2)


def _too_many(origin: str, count: int, examples: int) -> DataError:
    return DataError(
        f"{origin} has {count:,} different labels in {examples:,} examples. Labels name classes, at most "
        f"{_MOST_CLASSES:,}. jaxbil does no regression, so sort a measurement into a few bins first."
    )


def _spelt(label: Any) -> str:
    return label if isinstance(label, str) else f"{label:.15g}"


def _factorized(y: np.ndarray, origin: str) -> tuple[np.ndarray, np.ndarray]:
    """Each example's place among the distinct labels, and those labels, as numbers or as text."""
    if (missing := np.flatnonzero(pd.isna(y))).size:
        raise DataError(f"{origin} has a missing label in example {missing[0]}. Fill or drop it.")
    is_numeric = y.dtype.kind in "iuf"
    codes, distinct = np.unique(y, return_inverse=True)[::-1] if is_numeric else pd.factorize(_texts(y))
    if len(distinct) > 10 * _MOST_CLASSES:  # a class may have several spellings
        raise _too_many(origin, len(distinct), len(y))
    if is_numeric:
        return codes, distinct
    if max(map(len, distinct)) > LONGEST_CELL:
        raise DataError(f"{origin} has a label of more than {LONGEST_CELL:,} characters. Give each class a short name.")
    return codes, np.array([unicodedata.normalize("NFC", text) for text in distinct])


def _texts(y: np.ndarray) -> np.ndarray:
    """As objects, since an array of text would give every label the room of the longest."""
    texts = [
        label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label) for label in y.tolist()
    ]
    return np.array(texts, object)


def _comparable(labels: list[np.ndarray], origin: str) -> list[np.ndarray]:
    """As numbers if all are, unless that would merge two that were written apart."""
    spellings = [np.unique(y).astype(str) for y in labels]
    texts = np.unique(np.concatenate(spellings))
    values = pd.to_numeric(pd.Series(texts, index=texts), errors="coerce").replace([np.inf, -np.inf], np.nan)
    words = texts[values.isna()].tolist()
    if len(words) == 1 and len(texts) > 1 and words[0].lower() in _MISSING:
        raise DataError(f"{origin} has the missing label {words[0]} among its numbers. Fill or drop those rows.")
    as_text = bool(words) or _would_merge(values.astype(np.float64), spellings)
    return [y.astype(str if as_text else np.float64) for y in labels]


def _would_merge(values: pd.Series, spellings: Sequence[np.ndarray]) -> bool:
    """`values` is indexed by the labels' texts, and `spellings` has those of each split. 1 and 1.0 are one class."""
    if values[values % 1 != 0].duplicated().any():  # 1.1 and 1.10
        return True
    if values.map(_spelt).nunique() < values.nunique() or values[values.abs() >= 2**53].duplicated().any():
        return True  # codes too long for a float
    for texts in spellings:  # 01 and 1
        in_split = values.loc[texts]
        padded = {(value, _leading_zeros(text)) for text, value in in_split.items()}
        if len(padded) > in_split.nunique():
            return True
    return False


def _leading_zeros(text: str) -> int:
    match = _LEADING_ZEROS.match(text)
    return len(match[1]) if match else 0
