"""95% intervals that leave out one document or prompt at a time.

The standard error is the jackknife's. Unlike a bootstrap's, it stays wide enough when the groups are few or unequal.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxbil.language.text.documents import FEWEST_DOCUMENTS


class Interval(NamedTuple):
    """The ends are NaN if there are too few groups."""

    mean: float
    low: float
    high: float


def mean_by_document(values: np.ndarray, documents: np.ndarray) -> Interval:
    """The mean of `values`, of which those of one of the `documents` are not independent.

    >>> [round(end, 2) for end in mean_by_document(np.repeat([1, 2, 3, 4, 5], 100), np.repeat(range(5), 100))]
    [3.0, 1.04, 4.96]
    """
    if not len(values):
        return Interval(math.nan, math.nan, math.nan)
    _, places, sizes = np.unique(documents, return_inverse=True, return_counts=True)
    return ratio_of_sums(np.bincount(places, values), sizes)


def ratio_of_sums(above: np.ndarray, below: np.ndarray) -> Interval:
    """Each has an entry for each group."""
    count = len(above)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = float(above.sum() / below.sum())
        if count < FEWEST_DOCUMENTS:
            return Interval(ratio, math.nan, math.nan)
        without_each = (above.sum() - above) / (below.sum() - below)
        margin = float(special.stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * without_each.var()))
    return Interval(ratio, ratio - margin, ratio + margin)
