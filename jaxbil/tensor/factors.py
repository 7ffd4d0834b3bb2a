"""A form's quadratic part, checked and brought to unit scale for the solvers and closed forms."""

from typing import NamedTuple

import jax
import numpy as np

from jaxbil.errors import InputError
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.twins import find_twins, merge_cancelling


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
        scaled = (values.T * self.scale).T
        sizes, limits = np.abs(scaled).reshape(len(scaled), -1).max(1), np.finfo(self.out.dtype)
        if (lost := np.flatnonzero((sizes > limits.max) | ((sizes > 0) & (sizes < limits.tiny)))).size:
            raise InputError(
                f"Output {lost[0]} has a size of {sizes[lost[0]]:.1e}, which {limits.dtype} cannot hold. "
                "Rescale the weights, or set JAX_ENABLE_X64=1 and pass float64."
            )
        return scaled.astype(self.out.dtype)

    def matrix(self, output: int) -> np.ndarray:
        """One output's unit-scale matrix in float64."""
        weights = self.out[output].astype(np.float64)
        matrix = (self.left.T * weights) @ self.right.astype(np.float64)
        matrix = (matrix + matrix.T) / 2
        # Terms that cancel exactly leave float64's rounding, which is no matrix.
        return matrix * (np.linalg.norm(matrix) > 64 * np.finfo(np.float64).eps * np.linalg.norm(weights))


_ROWS = 512  # of `out` at a time, which bounds the temporary arrays


def unit_factors(form: Interaction, name: str = "form") -> Factors:
    if not isinstance(form, Interaction):
        raise InputError(
            f"{name} must be an Interaction; got {type(form).__name__}. "
            "Pass model.interaction(), or Interaction(left, right, out)."
        )
    left, right, out = (finite_matrix(f"{name}.{part}", getattr(form, part)) for part in ("left", "right", "out"))
    dtype = np.result_type(left, right, out)
    left, left_norms, left_powers = _unit_rows(left, dtype)
    right, right_norms, right_powers = _unit_rows(right, dtype)
    sizes = left_norms * right_norms
    gain = np.ldexp((sizes > 0).astype(np.float64), left_powers + right_powers)
    all_twins = find_twins(left, right, sizes)

    unit = np.empty(out.shape, dtype)
    scale = np.empty(len(out))
    for start in range(0, len(out), _ROWS):
        rows = slice(start, start + _ROWS)
        weights = out[rows] * gain
        for twins in all_twins:
            merge_cancelling(weights, twins)
        scale[rows] = np.ldexp(1.0, np.frexp(np.abs(weights).max(1))[1])
        unit[rows] = weights / scale[rows, None]
    return Factors(left, right, unit, scale)


def _unit_rows(side: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows with a power of two taken out of each, their new norms, and those powers."""
    norms, powers = np.frexp(np.sqrt(np.einsum("hi,hi->h", side, side, dtype=np.float64)))
    return np.ldexp(side, -powers[:, None], dtype=dtype), norms, powers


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
