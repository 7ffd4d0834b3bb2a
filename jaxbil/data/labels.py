"""From labels as they were written to numbered classes."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.errors import DataError

_MOST_CLASSES = 1000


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
    folded = [name.casefold() for name in classes]
    odd: Mapping[str, list[str]] = {
        "differ only in case, and were kept apart": [n for n in classes if folded.count(n.casefold()) > 1],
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
    """As numbers if all are, unless that would merge two that were written apart, such as 1.1 and 1.10."""
    texts = np.unique(np.concatenate([np.unique(y).astype(str) for y in labels]))
    values = pd.to_numeric(pd.Series(texts), errors="coerce").replace([np.inf, -np.inf], np.nan)
    if texts[values.isna()].tolist() == ["NA"] and len(texts) > 1:
        raise DataError(f"{origin} has the missing label NA among its numbers. Fill or drop those rows.")
    merges = values[values % 1 != 0].duplicated().any()
    return [y.astype(str if values.isna().any() or merges else np.float64) for y in labels]
