"""Eigenpairs in a metric: the directions that matter most on inputs of a given second moment."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxbil.tensor.spectrum import with_fixed_signs


class MetricPairs(NamedTuple):
    """`values` [k] descend in magnitude. `vectors` [k, inputs] read an input, and `duals` are `vectors @ metric`."""

    values: np.ndarray
    vectors: np.ndarray
    duals: np.ndarray


def eigenpairs_in(matrix: np.ndarray, root: np.ndarray, k: int) -> MetricPairs:
    """The leading pairs of a symmetric `matrix` in the metric `root @ root.T`, where `root` is lower triangular."""
    values, rotation = np.linalg.eigh(root.T @ matrix @ root)
    leading = np.lexsort((-values, -np.abs(values)))[:k]
    vectors = with_fixed_signs(linalg.solve_triangular(root, rotation[:, leading], trans="T", lower=True).T)
    return MetricPairs(values[leading], vectors, vectors @ root @ root.T)
