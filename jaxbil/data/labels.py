"""From labels as they were written to numbered classes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.data.names import lookalikes
from jaxbil.errors import DataError

_MOST_CLASSES = 1000
_MISSING = ("na", "nan", "null")  # in any case, where the other labels are numbers
_LEADING_ZEROS = re.compile(r"\s*[-+]?(0*)\d")


def numbered(
    labels: Sequence[np.ndarray], origins: Sequence[str], names: Sequence[str] | None
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """Class names, and each split's labels as their numbers. Labels that are all numbers sort as numbers."""
    labels = _comparable([_plain(y, origin) for y, origin in zip(labels, origins, strict=True)], origins[0])
    known = np.unique(labels[0]) if names is None else np.arange(len(names))
    if names is None and len(known) > min(_MOST_CLASSES, max(20, len(labels[0]) // 2)):
        raise DataError(
            f"{origins[0]} has {len(known):,} different labels in {len(labels[0]):,} examples. Labels name "
            f"classes, at most {_MOST_CLASSES:,}: sort a measured value into bins first."
        )
    for origin, y in zip(origins, labels, strict=True):
        if (unknown := np.setdiff1d(y, known)).size:
            raise DataError(
                f"{origin} has the label {_spelt(unknown[0].item())}, which is not among the classes "
                f"{', '.join(map(_spelt, known.tolist()))}. Use files of one data set."
            )
    return tuple(names or map(_spelt, known.tolist())), [np.searchsorted(known, y).astype(np.int32) for y in labels]


def doubts(classes: Sequence[str], y: np.ndarray) -> list[str]:
    """Notes on classes that look like slips."""
    odd: Mapping[str, list[str]] = {
        "differ only in case or form, and were kept apart": lookalikes(classes),
        "have one example each, as a row of totals or a typing slip would": [
            classes[i] for i in np.flatnonzero(np.bincount(y) == 1).tolist()
        ],
    }
    return [f"The classes {names[:10]} {cause}." for cause, names in odd.items() if names]


def _spelt(label: Any) -> str:
    return label if isinstance(label, str) else f"{label:.15g}"


def _plain(y: np.ndarray, origin: str) -> np.ndarray:
    if (missing := np.flatnonzero(pd.isna(y))).size:
        raise DataError(f"{origin} has a missing label in example {missing[0]}. Fill or drop it.")
    if y.dtype.kind in "iuf":
        return y
    texts = (label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in y.tolist())
    return np.array([unicodedata.normalize("NFC", text) for text in texts])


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
