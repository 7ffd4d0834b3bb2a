"""A form's quadratic part, checked and brought to unit scale for the solvers and closed forms."""

from typing import NamedTuple

import jax
import numpy as np

from jaxbil.errors import InputError
from jaxbil.tensor.interaction import Interaction


class Factors(NamedTuple):
    """Output `o` has the matrix `scale[o] * sym(left.T @ diag(out[o]) @ right)`.

    Rows of `left` and `right` have a norm from 0.5 to 1, and so has the largest entry in a row of `out`,
    unless they are zero. Only powers of two were moved, so no digit is lost.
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
    norms = [np.sqrt(np.einsum("hi,hi->h", side, side, dtype=np.float64)) for side in (left, right)]
    powers = [np.frexp(norm)[1] for norm in norms]
    gain = np.ldexp(((norms[0] > 0) & (norms[1] > 0)).astype(np.float64), powers[0] + powers[1])
    dtype = np.result_type(left, right, out)
    unit, scale = np.empty(out.shape, dtype), np.empty(len(out))
    for start in range(0, len(out), _ROWS):
        rows = slice(start, start + _ROWS)
        weights = out[rows] * gain
        scale[rows] = np.ldexp(1.0, np.frexp(np.abs(weights).max(1))[1])
        unit[rows] = weights / scale[rows, None]
    left, right = (np.ldexp(s, -p[:, None], dtype=dtype) for s, p in zip((left, right), powers, strict=True))
    return Factors(left, right, unit, scale)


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
