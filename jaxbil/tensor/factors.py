"""A form's quadratic part, checked and brought to unit scale for the solvers and closed forms."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxbil.errors import InputError
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.interaction import Interaction, readout_of

_CANCELLED = 1e-3  # a sum below this share of its largest term
_ROWS = 512  # of `out` at a time, which bounds the temporary arrays
_PART_NUMBERS = 2**24  # in the rows of `out` that exist at once


class Factors(NamedTuple):
    """Output `o` has the matrix `scale[o] * sym(left.T @ diag(out[o]) @ right)`.

    Rows of `left` and `right` have a norm from 0.5 to 1, and so has the largest entry in a row of `out`,
    unless they are zero. Only powers of two were moved, so no digit is lost. Where units with the same
    product cancel, one of them holds what remains.
    """

    left: np.ndarray
    right: np.ndarray
    out: np.ndarray
    scale: np.ndarray

    def rescale(self, values: np.ndarray) -> np.ndarray:
        """Values of the unit-scale matrices, [outputs, ...], in the form's own scale and precision."""
        return narrowed_to(self.out.dtype, (values.T * self.scale).T)

    def matrix(self, output: int) -> np.ndarray:
        """One output's unit-scale matrix in float64."""
        return matrix_in_float64(self.left, self.right, self.out[output])


def unit_factors(form: Interaction, name: str = "form") -> Factors:
    return Units(form, name).factors()


class Units:
    """A form's hidden units at unit scale. It gives the factors of some outputs without building all of `out`."""

    def __init__(self, form: Interaction, name: str = "form") -> None:
        require_form(form, name)
        left = finite_matrix(f"{name}.left", form.left)
        right = finite_matrix(f"{name}.right", form.right)
        self._name = name
        self._readout = readout_of(form)
        # A row for each output: of `out` itself, or of its first factor.
        self._rows = finite_matrix(f"{name}.out", form.out if self._readout is None else self._readout.after)
        self.dtype = np.result_type(left, right, self._rows, *([self._readout.inner.dtype] if self._readout else []))

        self.left, left_norms, left_powers = _unit_rows(left, self.dtype)
        self.right, right_norms, right_powers = _unit_rows(right, self.dtype)
        sizes = left_norms * right_norms
        self._gain = np.ldexp((sizes > 0).astype(np.float64), left_powers + right_powers)
        self._duplicates = _find_duplicates(self.left, self.right, sizes)
        self.inner: Factors | None = None
        if self._readout is not None:
            self.inner = self._at_unit_scale(finite_matrix(f"{name}.out", self._readout.inner))

    def factors(self, outputs: np.ndarray | None = None) -> Factors:
        """Of those outputs, or of all."""
        rows = self._rows if outputs is None else self._rows[outputs]
        if self._readout is None:
            return self._at_unit_scale(rows)
        pieces = [einsum("po,oh->ph", rows[s : s + _ROWS], self._readout.inner) for s in range(0, len(rows), _ROWS)]
        out = np.concatenate(pieces)
        if not np.isfinite(out).all():
            raise InputError(f"{self._name}.out is too large for {out.dtype}. Rescale what was composed onto it.")
        return self._at_unit_scale(out)

    def parts(self, outputs: int, least: int = 1) -> Iterator[slice]:
        """Slices of that many outputs, each of which is small enough for `factors`."""
        size = least * max(1, _PART_NUMBERS // len(self.left) // least)
        return (slice(start, start + size) for start in range(0, outputs, size))

    def weights_of_inner(self, outputs: np.ndarray | slice) -> np.ndarray:
        """[outputs, inner], in float64: those outputs as sums of the unit-scale matrices of `inner`."""
        assert self.inner is not None
        return self._rows[outputs] * (self.inner.scale * self.inner.out.any(1))

    def _at_unit_scale(self, out: np.ndarray) -> Factors:
        unit = np.empty(out.shape, self.dtype)
        scale = np.empty(len(out))
        for start in range(0, len(out), _ROWS):
            rows = slice(start, start + _ROWS)
            weights = out[rows] * self._gain
            for duplicates in self._duplicates:
                _merge_cancelling(weights, duplicates)
            scale[rows] = power_of_two_above(np.abs(weights).max(1))
            unit[rows] = weights / scale[rows, None]
        return Factors(self.left, self.right, unit, scale)


def require_form(form: object, name: str = "form") -> None:
    if not isinstance(form, Interaction):
        raise InputError(
            f"{name} must be an Interaction; got {type(form).__name__}. "
            "Pass model.interaction(), or Interaction(left, right, out). For several layers, use class_tree."
        )


def finite_matrix(name: str, array: jax.Array) -> np.ndarray:
    if isinstance(array, jax.core.Tracer):
        raise InputError(f"{name} is being traced. Call this outside jit, vmap and grad: it compiles itself.")
    if array.ndim != 2:
        raise InputError(f"{name} has a batch axis, with shape {list(array.shape)}. Pass one form at a time.")
    values = np.asarray(array)
    if not np.isfinite(values).all():
        where = np.argwhere(~np.isfinite(values))[0].tolist()
        raise InputError(f"{name} holds NaN or infinity, first at {where}. Did the model diverge in training?")
    return values


def power_of_two_above(sizes: np.ndarray) -> np.ndarray:
    """It is 1 for a size of zero."""
    return np.ldexp(1.0, np.frexp(sizes)[1])


def narrowed_to(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    """Float64 values, [outputs, ...], in a type that must be able to hold each output's largest."""
    sizes = np.abs(values).reshape(len(values), -1).max(1)
    limits = np.finfo(dtype)
    if (lost := np.flatnonzero((sizes > limits.max) | ((sizes > 0) & (sizes < limits.tiny)))).size:
        raise InputError(
            f"Output {lost[0]} has a size of {sizes[lost[0]]:.1e}, which {limits.dtype} cannot hold. "
            "Rescale the weights, or set JAX_ENABLE_X64=1 and pass float64."
        )
    return values.astype(dtype)


def matrix_in_float64(left: np.ndarray, right: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """That of one output, whose row of `out` is `weights`."""
    weights = weights.astype(np.float64)
    matrix = (left.T * weights) @ right.astype(np.float64)
    matrix = (matrix + matrix.T) / 2
    # Terms that cancel exactly leave float64's rounding, which is no matrix.
    return matrix * (np.linalg.norm(matrix) > 64 * np.finfo(np.float64).eps * np.linalg.norm(weights))


def _unit_rows(side: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows with a power of two taken out of each, their new norms, and those powers."""
    norms, powers = np.frexp(np.sqrt(np.einsum("hi,hi->h", side, side, dtype=np.float64)))
    return np.ldexp(side, -powers[:, None], dtype=dtype), norms, powers


class _Duplicates(NamedTuple):
    """Hidden units whose products, times `signs`, are equal, as in the difference of a layer and an edited copy.

    Their weights can be added before anything is rounded, so a cancellation among them costs no accuracy.
    """

    units: np.ndarray
    signs: np.ndarray


def _find_duplicates(left: np.ndarray, right: np.ndarray, sizes: np.ndarray) -> list[_Duplicates]:
    """`sizes` has a number per unit that duplicates share, so that only the rows of suspects need comparing."""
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
    return [_Duplicates(np.array(units), signs[units]) for units in by_product.values() if len(units) > 1]


def _merge_cancelling(weights: np.ndarray, duplicates: _Duplicates) -> None:
    """In each row of `weights` where the duplicates cancel, give the first their sum and the others zero."""
    terms = weights[:, duplicates.units] * duplicates.signs
    # Largest first, so that the large terms have cancelled before a small one is added.
    terms = np.take_along_axis(terms, np.argsort(-np.abs(terms), axis=1), axis=1)
    totals = terms.cumsum(axis=1)[:, -1]
    rows = np.flatnonzero(np.abs(totals) < _CANCELLED * np.abs(terms[:, 0]))
    weights[np.ix_(rows, duplicates.units)] = 0
    weights[rows, duplicates.units[0]] = totals[rows] * duplicates.signs[0]
