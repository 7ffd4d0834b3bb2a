"""How much of a classifier survives when each class keeps only its leading eigenpairs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbil.tensor.arrays import as_floats, as_labels
from jaxbil.tensor.interaction import plus_affine
from jaxbil.tensor.spectrum import Spectrum, require_spectrum

_ROWS = 1000


def truncation_accuracy(spectrum: Spectrum, x: Any, y: Any) -> Float[np.ndarray, " k"]:
    """Entry `i` is the accuracy on `x`, `y` when each class keeps its `i + 1` leading eigenpairs.

    Biases and a residual path stay whole.
    """
    require_spectrum(spectrum)
    x = as_floats("x", x, examples=None, inputs=spectrum.vectors.shape[-1])
    y = as_labels(y, len(x), len(spectrum.values))
    starts = range(0, len(x), _ROWS)
    hits = sum(np.asarray(_hits(spectrum, x[i : i + _ROWS], y[i : i + _ROWS])) for i in starts)
    return np.asarray(hits) / len(x)


@jax.jit
def _hits(spectrum: Spectrum, x: Array, y: Array) -> Array:
    def add(logits: Array, term: Array) -> tuple[Array, Array]:
        return logits + term, jnp.sum((logits + term).argmax(-1) == y)

    terms = jnp.moveaxis(spectrum.terms(x), -1, 0)
    start = plus_affine(jnp.zeros_like(terms[0]), x, spectrum.linear, spectrum.constant)
    return jax.lax.scan(add, start, terms)[1]
