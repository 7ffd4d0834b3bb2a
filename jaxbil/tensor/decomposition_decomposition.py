"""`decompose`: the eigenpairs of each output's matrix."""

import numbers
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxbil.errors import InputError, suggest
from jaxbil.runtime.resources import require_memory, resolve_budget
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.decomposition import RISK, TOLERANCE, Decomposer, warn_of_unsolved
from jaxbil.tensor.factors import Units, require_form
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.metric import as_metric
from jaxbil.tensor.solvers import in_metric
from jaxbil.tensor.spectrum import Spectrum

_METHODS = ("auto", "dense", "iterative")


def decompose(
    form: Interaction,
    k: int | None = None,
    *,
    metric: Any = None,
    method: str = "auto",
    tolerance: float = TOLERANCE,
    risk: float = RISK,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Spectrum:
    """The eigenpairs of each output's matrix: all of them, or the `k` of largest magnitude.

    Args:
        metric: a symmetric positive definite S, such as the inputs' second moment: [inputs, inputs], or
            [outputs, inputs, inputs]. The pairs are then those of `S^½ Q S^½`. The result's `vectors` are `S^-½ v`,
            which read an input as it is, and its `duals` are `vectors @ S`.
        method: "dense" builds the matrices, "iterative" does not, and "auto" takes the cheaper.
            An output that the iterative solver cannot finish is solved densely.
        tolerance: the largest residual that counts as converged, relative to the output's top |eigenvalue|.
        risk: the iterative solver starts from random vectors, and runs until the chance per output of having
            overlooked a larger eigenvalue is below this.
        memory_budget: bytes of working memory, beside the form and the result; by default half the device's.
        progress: show a bar if the call takes more than two seconds.

    >>> decompose(Interaction(np.eye(3), np.eye(3), [[1, -3, 2]]), k=2).values.round().tolist()
    [[-3.0, 2.0]]
    >>> decompose(Interaction(np.eye(3), np.eye(3), [[1, -3, 2]]), k=2, metric=np.diag([9, 1, 1])).values.tolist()
    [[9.0, -3.0]]
    """
    require_form(form)
    k = form.n_inputs if k is None else as_count("k", k, form.n_inputs)
    if method not in _METHODS:
        raise InputError(f"Unknown method {method!r}. {suggest(method, _METHODS)}")
    for name, value in (("tolerance", tolerance), ("risk", risk)):
        if not isinstance(value, numbers.Real) or not 0 < value < 1:
            raise InputError(f"{name} must be a number between 0 and 1, such as 1e-4; got {value!r}.")
    needed = form.n_outputs * k * form.n_inputs * form.left.dtype.itemsize
    require_memory(needed, f"Holding {k:,} eigenvectors for each output of {form}", "Lower k, or select outputs first.")
    budget = resolve_budget(memory_budget)
    tolerance = float(tolerance)

    def solve(plain: Interaction) -> Spectrum:
        decomposer = Decomposer(plain, k, method=method, tolerance=tolerance, risk=float(risk), memory_budget=budget)
        with tqdm(desc="Decomposing", total=form.n_outputs, unit="output", delay=2, disable=not progress) as bar:
            pairs = decomposer(slice(None), bar.update)
        return Spectrum(**pairs._asdict(), linear=form.linear, constant=form.constant)

    if metric is None:
        return solve(form)
    metric = as_metric(metric, form.n_outputs, form.n_inputs)
    # All pairs must add up to the form even where the metric is small, which takes float64.
    if metric.ndim == 2 and k < form.n_inputs and method != "dense":
        return in_metric.solve_whitened(form, metric, solve)
    spectrum = in_metric.solve_each(form, Units(form).factors(), metric, k, tolerance, progress)
    warn_of_unsolved(np.asarray(spectrum.converged), tolerance)
    return spectrum
