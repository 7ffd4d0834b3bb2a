"""One prediction, taken apart by eigenvector."""

from typing import Any, NamedTuple

import numpy as np

from jaxbil.tensor.arrays import as_count, as_floats
from jaxbil.tensor.spectrum import Spectrum, readers, require_spectrum


class Explanation(NamedTuple):
    """For each output, `logits == terms.sum(1) + rest`.

    Attributes:
        x: the input, [inputs].
        logits: [outputs].
        terms: the largest contributions `value * (vector @ x) ** 2`, by magnitude, [outputs, k].
        vectors: the eigenvectors behind them, at the lengths with which they read x, [outputs, k, inputs].
        rest: all other contributions, with those of biases and a residual path, [outputs].
    """

    x: np.ndarray
    logits: np.ndarray
    terms: np.ndarray
    vectors: np.ndarray
    rest: np.ndarray


def explain(spectrum: Spectrum, x: Any, k: int = 4) -> Explanation:
    """The `k` eigenvectors that move each output most on the single input `x`."""
    require_spectrum(spectrum)
    x = as_floats("x", x, inputs=spectrum.vectors.shape[-1])
    terms = np.asarray(spectrum.terms(x))
    order = np.argsort(-np.abs(terms), axis=1, kind="stable")[:, : min(as_count("k", k), spectrum.k)]
    logits = np.asarray(spectrum(x))
    largest = np.take_along_axis(terms, order, 1)
    vectors = np.take_along_axis(np.asarray(readers(spectrum)), order[..., None], 1)
    return Explanation(np.asarray(x), logits, largest, vectors, logits - largest.sum(1))
