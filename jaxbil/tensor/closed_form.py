"""Measures of the interaction matrices that need neither the matrices nor their spectra.

An output that cancels too far for the sums of `kernel.py` is measured through its matrix instead.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbil.errors import InputError
from jaxbil.tensor import closed_form_kernel
from jaxbil.tensor.factors import Factors, Units, narrowed_to, unit_factors
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum, readers, require_spectrum


def similarity(a: Interaction, b: Interaction) -> Float[Array, "outputs_a outputs_b"]:
    """Quadratic Form Similarity, `tr(A @ B) / (|A| |B|)`, between every output of `a` and every one of `b`.

    It lies in [-1, 1], and is NaN for a zero matrix. Both forms must read the same space: the embedding
    bases of two models are different spaces.

    >>> square, negated = Interaction([[1, 0]], [[1, 0]], [[1]]), Interaction([[2, 0]], [[2, 0]], [[-1]])
    >>> similarity(square, negated).tolist()
    [[-1.0]]
    """
    first = unit_factors(a, "a")
    second = unit_factors(b, "b")
    if a.n_inputs != b.n_inputs:
        raise InputError(
            f"Similarity needs forms over the same inputs; got {a.n_inputs} and {b.n_inputs}. "
            "Compare them in the input basis, or map one with compose(before=...)."
        )
    inner = closed_form_kernel.inner_products(first, second)
    first_norms, first_cancelled = closed_form_kernel.norms(first)
    second_norms, second_cancelled = closed_form_kernel.norms(second)
    for output, norm, products in _through_matrices(first, first_cancelled, second):
        first_norms[output] = norm
        inner[output] = products
    for output, norm, products in _through_matrices(second, second_cancelled, first):
        second_norms[output] = norm
        inner[:, output] = products
    norms = np.outer(first_norms, second_norms)
    cosines = np.divide(inner, norms, out=np.full_like(inner, np.nan), where=norms > 0)
    return jnp.asarray(np.clip(cosines, -1, 1).astype(first.out.dtype))


def frobenius_norm(form: Interaction) -> Float[Array, " outputs"]:
    """The root of the sum of each output's squared eigenvalues."""
    units = Units(form)
    return jnp.asarray(narrowed_to(units.dtype, _norms(units, form.n_outputs)))


def trace(form: Interaction) -> Float[Array, " outputs"]:
    """The sum of each output's eigenvalues."""
    units = Units(form)
    overlaps = np.einsum("hi,hi->h", units.left, units.right, dtype=np.float64)
    parts = _in_parts(units, np.arange(form.n_outputs))
    traces = [np.einsum("oh,h->o", factors.out, overlaps) * factors.scale for _, factors in parts]
    return jnp.asarray(narrowed_to(units.dtype, np.concatenate(traces)))


def explained_share(form: Interaction, spectrum: Spectrum) -> Float[Array, " outputs"]:
    """The share of each matrix's squared Frobenius norm in the eigenpairs of `spectrum`; NaN for a zero matrix.

    That is 1 less the share in what they leave out. Pairs that are not orthonormal may give less than 0.

    >>> from jaxbil import decompose
    >>> form = Interaction(np.eye(3), np.eye(3), [[2, -1, 1]])
    >>> round(explained_share(form, decompose(form, k=1)).item(), 3)
    0.667
    """
    units = Units(form)
    require_spectrum(spectrum)
    if spectrum.vectors.shape[::2] != (form.n_outputs, form.n_inputs):
        raise InputError(f"{spectrum} is not a spectrum of {form}. Pass decompose(form, k).")
    values = np.asarray(spectrum.values, np.float64)
    norms = _norms(units, form.n_outputs)
    divisors = np.where(norms > 0, norms, np.nan)
    if spectrum.duals is None and spectrum.lengths is None:
        return jnp.asarray(np.sum((values / divisors[:, None]) ** 2, axis=1), units.dtype)
    rows = np.asarray(readers(spectrum))
    shares = np.empty(form.n_outputs)
    for outputs, factors in _in_parts(units, np.arange(form.n_outputs)):
        kept = _kept_by(factors, values[outputs] / factors.scale[:, None], rows[outputs])
        shares[outputs] = kept / (divisors[outputs] / factors.scale) ** 2
    return jnp.asarray(shares, units.dtype)


def _in_parts(units: Units, outputs: np.ndarray) -> Iterator[tuple[np.ndarray, Factors]]:
    return ((outputs[some], units.factors(outputs[some])) for some in units.parts(len(outputs)))


def _kept_by(factors: Factors, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`|Q|**2 - |Q - P|**2` for each output, where P is the sum of `value * outer(row, row)`."""
    kept = np.empty(len(values))
    for output, (its_values, its_rows) in enumerate(zip(values, rows.astype(np.float64), strict=True)):
        along_rows = factors.out[output] @ ((factors.left @ its_rows.T) * (factors.right @ its_rows.T))
        kept[output] = 2 * its_values @ along_rows - its_values @ (its_rows @ its_rows.T) ** 2 @ its_values
    return kept


def _norms(units: Units, outputs: int) -> np.ndarray:
    """In float64, at the form's own scale."""
    norms = np.empty(outputs)
    pending = np.arange(outputs)
    if units.inner is not None and outputs > len(units.inner.out):
        norms, pending = closed_form_kernel.norms_of_sums(units.inner, outputs, units.weights_of_inner)
    for some, factors in _in_parts(units, pending):
        unit_norms, cancelled = closed_form_kernel.norms(factors)
        if cancelled.size:
            [narrow] = _within_span(factors)
            unit_norms[cancelled] = [np.linalg.norm(narrow.matrix(output)) for output in cancelled]
        norms[some] = unit_norms * factors.scale
    return norms


def _through_matrices(a: Factors, outputs: np.ndarray, b: Factors) -> Iterator[tuple[int, float, np.ndarray]]:
    """For each of those outputs of `a`: its index, its norm, and its inner product with every output of `b`."""
    if not outputs.size:
        return
    a, b = _within_span(a, b)
    for output in outputs:
        matrix = a.matrix(output)
        per_unit = np.einsum("hi,hi->h", b.left @ matrix, b.right)
        yield output, float(np.linalg.norm(matrix)), np.einsum("oh,h->o", b.out, per_unit)


def _within_span(factors: Factors, *others: Factors) -> list[Factors]:
    """All of them in a basis of the first one's rows, if that makes its matrices smaller."""
    hidden, width = factors.left.shape
    if 2 * hidden >= width:
        return [factors, *others]
    rows = np.concatenate([factors.left, factors.right], dtype=np.float64)
    basis = np.linalg.qr(rows.T).Q
    return [each._replace(left=each.left @ basis, right=each.right @ basis) for each in (factors, *others)]
