"""An interval for a mean over tokens, which are not independent within a document."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxbil.language.text.documents import FEWEST_DOCUMENTS


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def mean_by_document(values: np.ndarray, documents: np.ndarray) -> Interval:
    """The mean of `values`, with a 95% interval that is NaN if they come from too few `documents`.

    The standard error is the jackknife's, leaving out a document at a time. Unlike a bootstrap's, it stays wide
    enough when documents are few or unequal.

    >>> [round(end, 2) for end in mean_by_document(np.repeat([1, 2, 3, 4, 5], 100), np.repeat(range(5), 100))]
    [3.0, 1.04, 4.96]
    """
    if not len(values):
        return Interval(math.nan, math.nan, math.nan)
    mean = float(values.mean())
    _, places, sizes = np.unique(documents, return_inverse=True, return_counts=True)
    count = len(sizes)
    if count < FEWEST_DOCUMENTS:
        return Interval(mean, math.nan, math.nan)
    without_each = (values.sum() - np.bincount(places, values)) / (len(values) - sizes)
    error = math.sqrt((count - 1) * without_each.var())
    margin = float(special.stdtrit(count - 1, 0.975)) * error
    return Interval(mean, mean - margin, mean + margin)
