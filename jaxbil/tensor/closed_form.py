"""Measures of the interaction matrices that need neither the matrices nor their spectra.

`tr(A @ B)` is `out_a @ K @ out_b`, where K[g, h] is the inner product of two hidden units' matrices. These sums cancel
heavily when an output is a small difference of large terms, and squaring the terms spends half of the digits. So they
run in float64 where the device has it, and an output that still cancels too far is measured through its matrix.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from threadpoolctl import threadpool_limits

from jaxbil.errors import InputError
from jaxbil.runtime import backends
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.tensor.factors import Factors, Units, narrowed_to, power_of_two_above, unit_factors
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum, readers, require_spectrum

_BLOCK = 1024
# A squared norm below this share of its squared terms has fewer than six correct digits, or in float32 five.
_CANCELLED_IN_FLOAT64 = 1e-9
_CANCELLED_IN_FLOAT32 = 3e-2

ToDevice = Callable[[np.ndarray], Any]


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
    return jnp.asarray(_cosines(_with_norms(first), _with_norms(second)))


def similarities(forms: Mapping[int, Interaction], pairs: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    """`similarity` for those pairs of forms over the same inputs. Each form's norms are found once."""
    with threadpool_limits(1, "blas"):  # a pair on each core is quicker than all cores on one
        normed = in_threads(lambda form: _with_norms(unit_factors(form)), forms.values(), cpu_cores())
        by_key = dict(zip(forms, normed, strict=True))
        return list(in_threads(lambda pair: _cosines(by_key[pair[0]], by_key[pair[1]]), pairs, cpu_cores()))


class _Normed(NamedTuple):
    factors: Factors
    norms: np.ndarray
    cancelled: np.ndarray


def _with_norms(factors: Factors) -> _Normed:
    return _Normed(factors, *_unit_scale_norms(factors))


def _cosines(a: _Normed, b: _Normed) -> np.ndarray:
    inner = _inner_products(a.factors, b.factors)
    first_norms, second_norms = a.norms.copy(), b.norms.copy()
    for output, norm, products in _through_matrices(a.factors, a.cancelled, b.factors):
        first_norms[output] = norm
        inner[output] = products
    for output, norm, products in _through_matrices(b.factors, b.cancelled, a.factors):
        second_norms[output] = norm
        inner[:, output] = products
    sizes = np.outer(first_norms, second_norms)
    cosines = np.divide(inner, sizes, out=np.full_like(inner, np.nan), where=sizes > 0)
    return np.clip(cosines, -1, 1).astype(a.factors.out.dtype)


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
        norms, pending = _norms_of_sums(units.inner, outputs, units.weights_of_inner)
    for some, factors in _in_parts(units, pending):
        unit_norms, cancelled = _unit_scale_norms(factors)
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


def _inner_products(a: Factors, b: Factors) -> np.ndarray:
    """Of the unit-scale matrices, [outputs of a, outputs of b]."""
    inner = np.zeros((len(a.out), len(b.out)))
    with _on_device() as place:
        for rows, units, product in _products(a, b, place):
            inner[rows] += np.asarray(product @ place(b.out[:, units]).T)
    return inner


def _unit_scale_norms(factors: Factors) -> tuple[np.ndarray, np.ndarray]:
    """Each output's norm, and the outputs that cancel too far for that norm to be trusted."""
    squares = np.zeros(len(factors.out))
    with _on_device() as place:
        for rows, units, product in _products(factors, factors, place):
            squares[rows] += np.asarray((product * place(factors.out[rows, units])).sum(1))
    return _roots_and_cancelled(squares, _squared_terms(factors))


def _norms_of_sums(
    inner: Factors, outputs: int, weights_of: Callable[[slice], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """As `_unit_scale_norms`, for many outputs that are weighted sums of the few matrices of `inner`."""
    gram = _inner_products(inner, inner)
    inner_terms = _squared_terms(inner)
    squares, terms, scale = np.empty((3, outputs))
    with _on_device() as place:
        placed_gram = place(gram)
        for rows in _blocks(outputs):
            weights = weights_of(rows)
            scale[rows] = power_of_two_above(np.abs(weights).max(1))
            weights /= scale[rows, None]
            placed = place(weights)
            squares[rows] = np.asarray(((placed @ placed_gram) * placed).sum(1))
            terms[rows] = weights**2 @ inner_terms
    unit_norms, cancelled = _roots_and_cancelled(squares, terms)
    return unit_norms * scale, cancelled


def unit_products(left: Any, right: Any, other_left: Any, other_right: Any) -> Any:
    """K, for two sets of hidden units."""
    return ((left @ other_left.T) * (right @ other_right.T) + (left @ other_right.T) * (right @ other_left.T)) / 2


def _products(a: Factors, b: Factors, place: ToDevice) -> Iterator[tuple[slice, slice, Any]]:
    """Blocks of `a.out @ K`, with the outputs of `a` and the hidden units of `b` that each covers."""
    left = place(a.left)
    right = place(a.right)
    for units in _blocks(len(b.left)):
        kernel = unit_products(left, right, place(b.left[units]), place(b.right[units]))
        for rows in _blocks(len(a.out)):
            yield rows, units, place(a.out[rows]) @ kernel


def _squared_terms(factors: Factors) -> np.ndarray:
    """Each output's squared norm if no two of its hidden units' matrices overlapped, to within a factor of two."""
    sizes = np.einsum("hi,hi->h", factors.left, factors.left) * np.einsum("hi,hi->h", factors.right, factors.right)
    return np.einsum("oh,oh,h->o", factors.out, factors.out, sizes)


def _roots_and_cancelled(squares: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    least = _CANCELLED_IN_FLOAT64 if backends.current().has_float64 else _CANCELLED_IN_FLOAT32
    return np.sqrt(np.maximum(squares, 0)), np.flatnonzero(squares < least * terms)


@contextlib.contextmanager
def _on_device() -> Iterator[ToDevice]:
    """Gives a function that moves an array to the device, in its widest float. A CPU's arrays stay NumPy's."""
    backend = backends.current()
    if backend.is_host:
        yield lambda array: np.asarray(array, np.float64)
        return
    with jax.enable_x64(backend.has_float64), jax.default_matmul_precision("highest"):
        yield lambda array: jnp.asarray(array).astype(float)


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]
