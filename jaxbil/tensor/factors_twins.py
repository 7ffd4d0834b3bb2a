"""Hidden units that compute the same product, as in the difference of a layer and an edited copy of it.

Their weights can be added before anything is rounded, so a cancellation among them costs no accuracy.
"""

import collections
from typing import NamedTuple

import numpy as np

_CANCELLED = 1e-3  # a sum below this share of its largest term


class Twins(NamedTuple):
    """Hidden units whose products, times `signs`, are equal."""

    units: np.ndarray
    signs: np.ndarray


def find_twins(left: np.ndarray, right: np.ndarray, sizes: np.ndarray) -> list[Twins]:
    """`sizes` has a number per unit that twins share, so that only the rows of suspects need comparing."""
    _, group, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    suspects = np.flatnonzero((counts[group] > 1) & (sizes > 0))
    signs = np.ones(len(left))
    by_product = collections.defaultdict(list)
    for unit in suspects:
        sides = set()  # a set, since a product does not depend on its order
        for row in (left[unit], right[unit]):
            sign = np.sign(row[np.abs(row).argmax()])
            signs[unit] *= sign
            sides.add((sign * row + 0).tobytes())  # adding 0 turns -0.0 into 0.0
        by_product[frozenset(sides)].append(unit)
    return [Twins(np.array(units), signs[units]) for units in by_product.values() if len(units) > 1]


def merge_cancelling(weights: np.ndarray, twins: Twins) -> None:
    """In each row of `weights` where the twins cancel, give the first of them their sum and the others zero."""
    terms = weights[:, twins.units] * twins.signs
    # Largest first, so that the large terms have cancelled before a small one is added.
    terms = np.take_along_axis(terms, np.argsort(-np.abs(terms), axis=1), axis=1)
    totals = terms.cumsum(axis=1)[:, -1]
    rows = np.flatnonzero(np.abs(totals) < _CANCELLED * np.abs(terms[:, 0]))
    weights[np.ix_(rows, twins.units)] = 0
    weights[rows, twins.units[0]] = totals[rows] * twins.signs[0]
