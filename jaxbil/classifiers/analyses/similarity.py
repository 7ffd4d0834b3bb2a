"""How alike two sets of eigenpairs are, and whether expected pairs of outputs stand out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbil.errors import InputError
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.arrays import as_floats, einsum
from jaxbil.tensor.spectrum import Spectrum, require_spectrum

_PERMUTATIONS = 100_000


def eigenvector_similarity(a: Spectrum, b: Spectrum) -> np.ndarray:
    """[outputs, k]: |cos| between the eigenvectors of equal output and rank. It is the plain cosine in any metric."""
    _require_comparable(a, b)
    if a.values.shape != b.values.shape:
        raise InputError(f"{a} and {b} need the same outputs and k. Truncate them alike.")
    return np.abs(np.asarray(einsum("oki,oki->ok", _unit_vectors(a), _unit_vectors(b))))


def spectrum_similarity(a: Spectrum, b: Spectrum) -> np.ndarray:
    """[outputs_a, outputs_b]: `sum(value_i * value_j * cos_ij ** 2)` over the norms of the two sets of values.

    With orthonormal vectors this is the Quadratic Form Similarity of the truncated forms, which spectra in a metric
    also give. With the pixel pictures from `mapped_back` it is what the reproduction study published, which is
    not bounded by 1.
    """
    _require_comparable(a, b)
    first, second = (np.asarray(spectrum.values, np.float64) for spectrum in (a, b))
    require_memory(20 * first.size * second.size, f"Comparing {a} with {b}", "Truncate them, or take fewer outputs.")
    overlaps = np.asarray(einsum("aiw,bjw->aibj", a.vectors, b.vectors), np.float64)
    inner = np.einsum("ai,aibj,bj->ab", first, overlaps**2, second)
    norms = np.outer(_norms(a), _norms(b))
    return inner / np.where(norms > 0, norms, np.nan)


def permutation_test(similarities: Any, pairs: Sequence[tuple[int, int]]) -> float:
    """The chance that the rows in `pairs`, matched with other columns at random, are as similar on average.

    >>> round(permutation_test([[0.9, 0.1], [0.2, 0.8]], [(0, 0), (1, 1)]), 1)
    0.5
    """
    matrix = np.asarray(as_floats("similarities", similarities, rows=None, columns=None), np.float64)
    inside = all(row in range(len(matrix)) and column in range(matrix.shape[1]) for row, column in pairs)
    if not (inside and 0 < len(pairs) == len({column for _, column in pairs})):
        raise InputError(f"pairs must be (row, column) within {list(matrix.shape)}, with no column twice; got {pairs}.")
    rows, columns = np.transpose(pairs)
    if not np.isfinite(matrix[rows]).all():
        return np.nan
    require_memory(16 * _PERMUTATIONS * matrix.shape[1], f"Permuting {matrix.shape[1]:,} columns", "Pass fewer.")
    drawn = np.random.default_rng(0).random((_PERMUTATIONS, matrix.shape[1])).argsort(1)[:, : len(rows)]
    as_high = np.sum(matrix[rows, drawn].mean(1) >= matrix[rows, columns].mean() - 1e-12)
    return float((1 + as_high) / (1 + _PERMUTATIONS))


def _unit_vectors(spectrum: Spectrum) -> np.ndarray:
    vectors = np.asarray(spectrum.vectors)
    return vectors if spectrum.duals is None else vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _norms(spectrum: Spectrum) -> np.ndarray:
    values = np.asarray(spectrum.values, np.float64)
    if spectrum.duals is None:
        return np.linalg.norm(values, axis=1)
    # The vectors overlap, so every two of them add to the truncated matrix's norm.
    vectors = np.asarray(spectrum.vectors, np.float64)
    return np.sqrt(np.einsum("oi,oij,oj->o", values, (vectors @ vectors.swapaxes(1, 2)) ** 2, values))


def _require_comparable(a: Spectrum, b: Spectrum) -> None:
    require_spectrum(a)
    require_spectrum(b)
    if a.vectors.shape[-1] != b.vectors.shape[-1]:
        raise InputError(f"{a} and {b} are over different inputs. Compare them in the input basis.")
