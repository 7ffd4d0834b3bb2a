"""Two ways to a spectrum in a metric. Both use its Cholesky root, which gives the same pairs as the symmetric one."""

import dataclasses
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.tensor.factors import Factors
from jaxbil.tensor.interaction import Interaction, with_sides
from jaxbil.tensor.metric import eigenpairs_in, root_of, unwhitened
from jaxbil.tensor.spectrum import Spectrum

_OUTPUTS = 256  # at a time, which bounds the float64 arrays


def solve_whitened(form: Interaction, metric: np.ndarray, solve: Callable[[Interaction], Spectrum]) -> Spectrum:
    """Folds one shared metric into the factors, so that any ordinary solver applies."""
    root = root_of(metric)
    left, right = (np.asarray(side) @ root for side in (form.left, form.right))
    spectrum = solve(with_sides(form, left.astype(form.left.dtype), right.astype(form.right.dtype)))

    values = np.asarray(spectrum.values)
    rows = np.asarray(spectrum.vectors)
    vectors, duals = np.empty((2, *rows.shape), rows.dtype)
    for start in range(0, len(rows), _OUTPUTS):
        some = slice(start, start + _OUTPUTS)
        pairs = unwhitened(values[some].ravel(), rows[some].reshape(-1, len(root)), root)
        vectors[some] = pairs.vectors.reshape(rows[some].shape)
        duals[some] = pairs.duals.reshape(rows[some].shape)
    return dataclasses.replace(spectrum, vectors=vectors, duals=duals)


def solve_each(
    form: Interaction, factors: Factors, metric: np.ndarray, k: int, tolerance: float, progress: bool
) -> Spectrum:
    """Builds each output's matrix in float64. The metric may be shared, or have a matrix for each output."""
    outputs = form.n_outputs
    shared_root = root_of(metric) if metric.ndim == 2 else None
    values, residuals = np.empty((2, outputs, k))
    vectors, duals = np.empty((2, outputs, k, form.n_inputs), factors.out.dtype)
    # NumPy and SciPy each have BLAS threads, which spin on the cores while the other one works.
    with threadpool_limits(1, "blas"):
        for output in tqdm(range(outputs), "Decomposing", unit="output", delay=2, disable=not progress):
            root = root_of(metric[output], f"metric[{output}]") if shared_root is None else shared_root
            matrix = factors.matrix(output)
            pairs = eigenpairs_in(matrix, root, k)
            values[output], vectors[output], duals[output] = pairs
            misses = pairs.duals @ matrix @ root - pairs.values[:, None] * (pairs.vectors @ root)
            residuals[output] = np.linalg.norm(misses, axis=1)
    return Spectrum(
        factors.rescale(values),
        vectors,
        residuals=(residuals * factors.scale[:, None]).astype(vectors.dtype),
        converged=residuals <= tolerance * np.abs(values[:, :1]),
        linear=form.linear,
        constant=form.constant,
        duals=duals,
    )
