"""`decompose`: choose a solver, and hand whatever it cannot solve to a surer one."""

import dataclasses
import logging
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.errors import InputError, suggest
from jaxbil.resources import in_threads, resolve_budget
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.factors import Factors, unit_factors
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.metric import as_metric
from jaxbil.tensor.solvers import dense, in_metric, lanczos
from jaxbil.tensor.solvers.problem import Problem, Solved
from jaxbil.tensor.spectrum import Spectrum, with_fixed_signs

_log = logging.getLogger(__name__)
_METHODS = ("auto", "dense", "iterative")

Solver = Callable[[Problem, np.ndarray], Iterator[Solved]]


def decompose(
    form: Interaction,
    k: int | None = None,
    *,
    metric: Any = None,
    method: str = "auto",
    tolerance: float = 1e-3,
    risk: float = 1e-5,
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
    factors = unit_factors(form)
    k = form.n_inputs if k is None else as_count("k", k, form.n_inputs)
    if method not in _METHODS:
        raise InputError(f"Unknown method {method!r}. {suggest(method, _METHODS)}")
    for name, value in (("tolerance", tolerance), ("risk", risk)):
        if not isinstance(value, numbers.Real) or not 0 < value < 1:
            raise InputError(f"{name} must be a number between 0 and 1, such as 1e-4; got {value!r}.")
    budget = resolve_budget(memory_budget)

    def solve(plain: Interaction, its_factors: Factors) -> Spectrum:
        return _solve(plain, Problem(its_factors, k, float(tolerance), float(risk), budget), method, progress)

    if metric is None:
        spectrum = solve(form, factors)
    else:
        metric = as_metric(metric, form.n_outputs, form.n_inputs)
        # All pairs must add up to the form even where the metric is small, which takes float64.
        if metric.ndim == 3 or k == form.n_inputs or method == "dense":
            spectrum = in_metric.solve_each(form, factors, metric, k, float(tolerance), progress)
        else:
            spectrum = in_metric.solve_whitened(form, metric, solve)
    if unsolved := int(np.sum(~np.asarray(spectrum.converged).all(1))):
        _log.warning(
            "%d outputs missed the tolerance of %g; see Spectrum.converged. Loosen it, or raise memory_budget.",
            *(unsolved, tolerance),
        )
    return spectrum


class Decomposer:
    """`decompose` for one part of a form's outputs after another. What the parts share is prepared once."""

    def __init__(self, form: Interaction, k: int, *, memory_budget: float | None = None) -> None:
        self._form = form
        self._k = k
        self._memory_budget = memory_budget

    @property
    def outputs_at_once(self) -> int:
        """How many outputs a call needs to keep all of this host's devices busy."""
        return 768 * jax.local_device_count()

    def __call__(self, outputs: slice | np.ndarray) -> Spectrum:
        return decompose(self._form.select(outputs), self._k, memory_budget=self._memory_budget, progress=False)


def _solve(form: Interaction, whole: Problem, method: str, progress: bool) -> Spectrum:
    result = _Result(form.n_outputs, whole.k, form.n_inputs, whole.factors.out.dtype, whole.tolerance)
    factors, basis = _narrowed(whole.factors, whole.k)
    problem = dataclasses.replace(whole, factors=factors, k=min(whole.k, factors.left.shape[1]))
    with tqdm(desc="Decomposing", total=form.n_outputs, unit="output", delay=2, disable=not progress) as bar:
        for solver in _solvers(problem, method):
            if (pending := np.flatnonzero(~result.converged.all(1))).size:
                for solved in _on_all_devices(solver, problem, pending):
                    bar.update(result.add(solved, basis))
    residuals = (result.residuals * factors.scale[:, None]).astype(factors.out.dtype)
    return Spectrum(
        factors.rescale(result.values),
        result.vectors,
        residuals=residuals,
        converged=result.converged,
        linear=form.linear,
        constant=form.constant,
    )


def _solvers(problem: Problem, method: str) -> list[Solver]:
    outputs = len(problem.factors.out)
    dense_solvers: list[Solver] = [dense.solve, dense.solve_in_float64]
    if method == "dense" or not lanczos.applies(problem):
        return dense_solvers
    if not dense.fits(problem):
        return [lanczos.solve]
    if method == "iterative" or lanczos.cost(problem, outputs) < dense.cost(problem, outputs):
        return [lanczos.solve, *dense_solvers]
    return dense_solvers


def _on_all_devices(solver: Solver, problem: Problem, outputs: np.ndarray) -> Iterator[Solved]:
    """Each of this host's devices solves a share, at its own pace: in lockstep, all would wait for the slowest."""
    devices = jax.local_devices()[: len(outputs)]
    streams = [
        (d, solver(problem, part)) for d, part in zip(devices, np.array_split(outputs, len(devices)), strict=True)
    ]

    def advance(stream: tuple[jax.Device, Iterator[Solved]]) -> Solved | None:
        with jax.default_device(stream[0]):
            return next(stream[1], None)

    # Lanczos needs no BLAS threads, and `eigh` gains little from them. Idle, they spin on the cores that XLA needs.
    with threadpool_limits(1 if len(outputs) > 1 and solver is not dense.solve_in_float64 else None, "blas"):
        if len(streams) == 1:
            yield from streams[0][1]
        while len(streams) > 1 and (
            results := [s for s in in_threads(advance, streams, len(streams)) if s is not None]
        ):
            yield from results


def _narrowed(factors: Factors, k: int) -> tuple[Factors, np.ndarray | None]:
    """The factors within the span of their own rows, if that is narrower than the input.

    Also returns orthonormal rows: a basis of that span, then enough of the null space to make up `k`.
    """
    hidden, width = factors.left.shape
    if 2 * hidden >= width:
        return factors, None
    columns = np.concatenate([factors.left, factors.right, np.zeros((max(0, k - 2 * hidden), width))]).T
    basis, triangle = np.linalg.qr(columns)
    left, right = np.split(triangle[: 2 * hidden, : 2 * hidden].T, 2)
    return factors._replace(left=left, right=right), basis.T.astype(factors.out.dtype)


class _Result:
    """Collects solved chunks in the order, signs and width of a Spectrum."""

    def __init__(self, outputs: int, k: int, width: int, dtype: np.dtype, tolerance: float) -> None:
        self.tolerance = tolerance
        self.values, self.residuals = np.zeros((2, outputs, k), dtype)
        self.vectors = np.empty((outputs, k, width), dtype)
        self.converged = np.zeros((outputs, k), bool)

    def add(self, solved: Solved, basis: np.ndarray | None) -> int:
        """Returns how many outputs are now done."""
        outputs, first = np.unique(solved.outputs, return_index=True)
        values = solved.values[first]
        order = (first[:, None], np.lexsort((-values, -np.abs(values))))
        found, vectors = values.shape[1], solved.vectors[order]
        if basis is not None:
            vectors = vectors @ basis[: vectors.shape[-1]]
            self.vectors[outputs, found:] = with_fixed_signs(basis[found : self.values.shape[1]])
        self.values[outputs, :found] = solved.values[order]
        self.residuals[outputs, :found] = solved.residuals[order]
        self.vectors[outputs, :found] = with_fixed_signs(vectors)
        self.converged[outputs] = self.residuals[outputs] <= self.tolerance * np.abs(self.values[outputs, :1])
        return int(self.converged[outputs].all(1).sum())
