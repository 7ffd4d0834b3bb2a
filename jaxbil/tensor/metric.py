"""Eigenpairs in a metric: the directions that matter most on inputs of a given second moment."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import linalg

from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_floats
from jaxbil.tensor.spectrum import with_fixed_signs

_ASYMMETRY = 1e-4  # far above the rounding of a sum in float32
_SINGULAR = 1e-12  # a float64 moment of float32 inputs is no surer of its null space than this
_SHRINK = "Use shrinkage: add a little of the identity, as in S + 1e-3 * np.trace(S) / len(S) * np.eye(len(S))."


class MetricPairs(NamedTuple):
    """`values` [k] descend in magnitude. `vectors` [k, inputs] read an input, and `duals` are `vectors @ metric`."""

    values: np.ndarray
    vectors: np.ndarray
    duals: np.ndarray


def eigenpairs_in(matrix: np.ndarray, root: np.ndarray, k: int) -> MetricPairs:
    """The leading pairs of a symmetric `matrix` in the metric `root @ root.T`, where `root` is lower triangular."""
    values, rotation = np.linalg.eigh(root.T @ matrix @ root)
    leading = np.lexsort((-values, -np.abs(values)))[:k]
    return unwhitened(values[leading], rotation[:, leading].T, root)


def unwhitened(values: np.ndarray, rows: np.ndarray, root: np.ndarray) -> MetricPairs:
    """The pairs of Q in the metric `root @ root.T`, from the eigenvalues and eigenvectors of `root.T @ Q @ root`."""
    vectors = with_fixed_signs(linalg.solve_triangular(root, rows.T, trans="T", lower=True).T)
    return MetricPairs(values, vectors, vectors @ root @ root.T)


def as_metric(metric: Any, outputs: int, inputs: int) -> np.ndarray:
    """One finite matrix, or one for each output. It stays on the host, in float64 if it came so."""
    if isinstance(metric, jax.core.Tracer):
        raise InputError("metric is being traced. Call this outside jit, vmap and grad: it compiles itself.")
    if not (isinstance(metric, np.ndarray) and metric.dtype in (np.float32, np.float64)):
        metric = as_floats("metric", metric)
    metric = np.asarray(metric)
    if metric.shape not in ((inputs, inputs), (outputs, inputs, inputs)):
        raise InputError(
            f"metric must have shape [inputs={inputs}, inputs={inputs}], or [outputs={outputs}, {inputs}, {inputs}] "
            f"for one to each output; got {list(metric.shape)}. For rows of inputs x, pass x.T @ x / len(x)."
        )
    if not np.isfinite(metric).all():
        where = np.argwhere(~np.isfinite(metric))[0].tolist()
        raise InputError(f"metric holds NaN or infinity, first at {where}. Is it a mean over no inputs?")
    return metric


def root_of(metric: np.ndarray, name: str = "metric") -> np.ndarray:
    """The lower triangular root, in float64, of a matrix that must be symmetric and positive definite."""
    noise = max(2 * float(np.finfo(metric.dtype).eps), _SINGULAR)
    # Judged with a unit diagonal, so that the inputs' units do not matter.
    sizes = np.sqrt(np.abs(np.diag(metric)), dtype=np.float64)
    sizes[sizes == 0] = sizes.max() or 1
    unit = metric / np.outer(sizes, sizes)
    gaps = np.abs(unit - unit.T)
    if gaps.max() > _ASYMMETRY:
        row, column = np.unravel_index(gaps.argmax(), gaps.shape)
        raise InputError(
            f"{name} must be symmetric, but holds {metric[row, column]:.6g} at [{row}, {column}] and "
            f"{metric[column, row]:.6g} at [{column}, {row}]. Pass a second moment, or (S + S.T) / 2."
        )
    unit = (unit + unit.T) / 2
    values = np.linalg.eigvalsh(unit)
    if values[0] < -_ASYMMETRY * values[-1]:
        raise InputError(
            f"{name} must be positive definite, but has a negative eigenvalue. Pass a second moment, "
            "x.T @ x / len(x), with shrinkage towards the identity if that is singular."
        )
    if (lost := int(np.sum(values <= noise * values[-1]))) > 0:
        raise InputError(
            f"{name} is singular: it gives no weight to {lost} of its {len(values)} directions, "
            f"and must be positive definite. {_SHRINK}"
        )
    return sizes[:, None] * np.linalg.cholesky(unit)
