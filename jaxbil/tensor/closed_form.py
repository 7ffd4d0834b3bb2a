"""Measures of the interaction matrices that need neither the matrices nor their spectra.

`tr(A @ B)` is `out_a @ K @ out_b`, where K[g, h] is the inner product of two hidden units' matrices.
The sums cancel heavily when an output is a small difference of large terms, so they run in float64.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbil.errors import InputError
from jaxbil.tensor.factors import Factors, unit_factors
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum, require_spectrum

_BLOCK = 1024


def similarity(a: Interaction, b: Interaction) -> Float[Array, "outputs_a outputs_b"]:
    """Quadratic Form Similarity, `tr(A @ B) / (|A| |B|)`, between every output of `a` and every one of `b`.

    It lies in [-1, 1], and is NaN for a zero matrix. Both forms must read the same space: the embedding
    bases of two models are different spaces.

    >>> square, negated = Interaction([[1, 0]], [[1, 0]], [[1]]), Interaction([[2, 0]], [[2, 0]], [[-1]])
    >>> similarity(square, negated).tolist()
    [[-1.0]]
    """
    first, second = unit_factors(a, "a"), unit_factors(b, "b")
    if a.n_inputs != b.n_inputs:
        raise InputError(
            f"Similarity needs forms over the same inputs; got {a.n_inputs} and {b.n_inputs}. "
            "Compare them in the input basis, or map one with compose(before=...)."
        )
    inner = np.zeros((a.n_outputs, b.n_outputs))
    for rows, units, product in _kernel_products(first, second):
        inner[rows] += product @ second.out[:, units].T
    norms = np.outer(_unit_norms(first), _unit_norms(second))
    cosines = np.divide(inner, norms, out=np.full_like(inner, np.nan), where=norms > 0)
    return jnp.asarray(np.clip(cosines, -1, 1).astype(first.out.dtype))


def frobenius_norm(form: Interaction) -> Float[Array, " outputs"]:
    """The root of the sum of each output's squared eigenvalues."""
    factors = unit_factors(form)
    return jnp.asarray(factors.rescale(_unit_norms(factors)))


def trace(form: Interaction) -> Float[Array, " outputs"]:
    """The sum of each output's eigenvalues."""
    factors = unit_factors(form)
    overlaps = np.einsum("hi,hi->h", factors.left, factors.right, dtype=np.float64)
    return jnp.asarray(factors.rescale(np.einsum("oh,h->o", factors.out, overlaps)))


def explained_share(form: Interaction, spectrum: Spectrum) -> Float[Array, " outputs"]:
    """The share of each matrix's squared Frobenius norm in the eigenpairs of `spectrum`; NaN for a zero matrix.

    >>> from jaxbil import decompose
    >>> form = Interaction(np.eye(3), np.eye(3), [[2, -1, 1]])
    >>> round(explained_share(form, decompose(form, k=1)).item(), 3)
    0.667
    """
    factors = unit_factors(form)
    require_spectrum(spectrum)
    if spectrum.vectors.shape[::2] != (form.n_outputs, form.n_inputs):
        raise InputError(f"{spectrum} is not a spectrum of {form}. Pass decompose(form, k).")
    kept = np.sum((np.asarray(spectrum.values) / factors.scale[:, None]) ** 2, axis=1)
    whole = _unit_norms(factors) ** 2
    return jnp.asarray(np.divide(kept, whole, out=np.full_like(kept, np.nan), where=whole > 0), factors.out.dtype)


def _kernel_products(a: Factors, b: Factors) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Blocks of `a.out @ K`, with the outputs of `a` and the hidden units of `b` that each covers."""
    left, right = a.left.astype(np.float64), a.right.astype(np.float64)
    for units in _blocks(len(b.left)):
        other_left, other_right = b.left[units].T.astype(np.float64), b.right[units].T.astype(np.float64)
        kernel = ((left @ other_left) * (right @ other_right) + (left @ other_right) * (right @ other_left)) / 2
        for rows in _blocks(len(a.out)):
            yield rows, units, a.out[rows].astype(np.float64) @ kernel


def _unit_norms(factors: Factors) -> np.ndarray:
    squares = np.zeros(len(factors.out))
    for rows, units, product in _kernel_products(factors, factors):
        squares[rows] += np.einsum("oh,oh->o", product, factors.out[rows, units])
    # Terms that cancel exactly leave float64's rounding, which is no matrix.
    rounding = 16 * np.finfo(np.float64).eps * np.einsum("oh,oh->o", factors.out, factors.out)
    return np.sqrt(np.where(squares > rounding, squares, 0))


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]
