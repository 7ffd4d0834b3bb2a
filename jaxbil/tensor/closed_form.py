"""Measures of the interaction matrices that need neither the matrices nor their spectra.

`tr(A @ B)` is `out_a @ K @ out_b`, where K[g, h] is the inner product of two hidden units' matrices.
The sums cancel heavily when an output is a small difference of large terms, so they run in float64.
They also square the terms, which spends half of the digits. An output that cancels too far for that is measured
through its matrix instead.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbil.errors import InputError
from jaxbil.tensor.factors import Factors, unit_factors
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum, readers, require_spectrum

_BLOCK = 1024
# A squared norm below this share of its squared terms has fewer than six correct digits.
_CANCELLED = 1e-9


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
    inner = np.zeros((a.n_outputs, b.n_outputs))
    for rows, units, product in _kernel_products(first, second):
        inner[rows] += product @ second.out[:, units].T
    first_norms, first_cancelled = _kernel_norms(first)
    second_norms, second_cancelled = _kernel_norms(second)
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
    factors = unit_factors(form)
    return jnp.asarray(factors.rescale(_unit_norms(factors)))


def trace(form: Interaction) -> Float[Array, " outputs"]:
    """The sum of each output's eigenvalues."""
    factors = unit_factors(form)
    overlaps = np.einsum("hi,hi->h", factors.left, factors.right, dtype=np.float64)
    return jnp.asarray(factors.rescale(np.einsum("oh,h->o", factors.out, overlaps)))


def explained_share(form: Interaction, spectrum: Spectrum) -> Float[Array, " outputs"]:
    """The share of each matrix's squared Frobenius norm in the eigenpairs of `spectrum`; NaN for a zero matrix.

    That is 1 less the share in what they leave out. Pairs that are not orthonormal may give less than 0.

    >>> from jaxbil import decompose
    >>> form = Interaction(np.eye(3), np.eye(3), [[2, -1, 1]])
    >>> round(explained_share(form, decompose(form, k=1)).item(), 3)
    0.667
    """
    factors = unit_factors(form)
    require_spectrum(spectrum)
    if spectrum.vectors.shape[::2] != (form.n_outputs, form.n_inputs):
        raise InputError(f"{spectrum} is not a spectrum of {form}. Pass decompose(form, k).")
    values = np.asarray(spectrum.values) / factors.scale[:, None]
    is_orthonormal = spectrum.duals is None and spectrum.lengths is None
    kept = np.sum(values**2, axis=1) if is_orthonormal else _kept_by(factors, values, np.asarray(readers(spectrum)))
    whole = _unit_norms(factors) ** 2
    return jnp.asarray(np.divide(kept, whole, out=np.full_like(kept, np.nan), where=whole > 0), factors.out.dtype)


def _kept_by(factors: Factors, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`|Q|**2 - |Q - P|**2` for each output, where P is the sum of `value * outer(row, row)`."""
    kept = np.empty(len(values))
    for output, (its_values, its_rows) in enumerate(zip(values, rows.astype(np.float64), strict=True)):
        along_rows = factors.out[output] @ ((factors.left @ its_rows.T) * (factors.right @ its_rows.T))
        kept[output] = 2 * its_values @ along_rows - its_values @ (its_rows @ its_rows.T) ** 2 @ its_values
    return kept


def _kernel_products(a: Factors, b: Factors) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Blocks of `a.out @ K`, with the outputs of `a` and the hidden units of `b` that each covers."""
    left, right = a.left.astype(np.float64), a.right.astype(np.float64)
    for units in _blocks(len(b.left)):
        other_left, other_right = b.left[units].T.astype(np.float64), b.right[units].T.astype(np.float64)
        kernel = ((left @ other_left) * (right @ other_right) + (left @ other_right) * (right @ other_left)) / 2
        for rows in _blocks(len(a.out)):
            yield rows, units, a.out[rows].astype(np.float64) @ kernel


def _unit_norms(factors: Factors) -> np.ndarray:
    norms, cancelled = _kernel_norms(factors)
    if cancelled.size:
        [narrow] = _within_span(factors)
        norms[cancelled] = [np.linalg.norm(narrow.matrix(output)) for output in cancelled]
    return norms


def _kernel_norms(factors: Factors) -> tuple[np.ndarray, np.ndarray]:
    """Each output's norm, and the outputs that cancel too far for that norm to be trusted."""
    squares = np.zeros(len(factors.out))
    for rows, units, product in _kernel_products(factors, factors):
        squares[rows] += np.einsum("oh,oh->o", product, factors.out[rows, units])
    terms = np.einsum("oh,oh->o", factors.out, factors.out)
    return np.sqrt(np.maximum(squares, 0)), np.flatnonzero(squares < _CANCELLED * terms)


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


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]
