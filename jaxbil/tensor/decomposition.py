"""The eigenpairs of a form: choose a solver, run it on all devices, and hand what it cannot solve to a surer one."""

import logging
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.errors import InputError, suggest
from jaxbil.runtime import backends
from jaxbil.runtime.resources import in_threads, require_memory, resolve_budget
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.factors import Units, narrowed_to, require_form, unit_factors
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.metric import as_metric
from jaxbil.tensor.solvers import dense, in_metric, lanczos
from jaxbil.tensor.solvers.problem import Part, Problem, Solved
from jaxbil.tensor.spectrum import Spectrum, with_fixed_signs

_log = logging.getLogger(__name__)

_METHODS = ("auto", "dense", "iterative")
_TOLERANCE = 1e-3
_RISK = 1e-5
_FEWEST_AT_ONCE = 768  # outputs for each device

Solver = Callable[[Problem, Part], Iterator[Solved]]
Solve = Callable[[Interaction], Spectrum]  # `whole_spectrum`, or `decompose` for all pairs


def decompose(
    form: Interaction,
    k: int | None = None,
    *,
    metric: Any = None,
    method: str = "auto",
    tolerance: float = _TOLERANCE,
    risk: float = _RISK,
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
    spectrum = in_metric.solve_each(form, unit_factors(form), metric, k, tolerance, progress)
    _warn_of_unsolved(np.asarray(spectrum.converged), tolerance)
    return spectrum


def whole_spectrum(form: Interaction) -> Spectrum:
    """All eigenpairs, inside a compiled program. Signs are not fixed. What has not `converged` needs `decompose`."""
    values, vectors, residuals = dense.all_pairs(form, backends.current())
    converged = residuals <= _TOLERANCE * abs(values[:, :1])
    return Spectrum(values, vectors, converged=converged, linear=form.linear, constant=form.constant)


def cost(outputs: int, hidden: int, width: int, k: int, memory_budget: int) -> float:
    """Of directions in an MLP's output, from the sizes alone, in floating-point operations at matmul speed."""
    side = np.broadcast_to(np.float32(0), (hidden, width))
    problem = Problem(
        left=side,
        right=side,
        inner=side.T if width < min(outputs, hidden) else None,
        dtype=side.dtype,
        outputs=outputs,
        k=k,
        tolerance=_TOLERANCE,
        risk=_RISK,
        budget=memory_budget,
        backend=backends.current(),
    )
    return min(lanczos.cost(problem), dense.cost(problem))


class Decomposer:
    """`decompose` for one part of a form's outputs after another. What the parts share is prepared once.

    `outputs` is how many it will be asked for in all, if that is not all of the form's.
    """

    def __init__(
        self,
        form: Interaction,
        k: int,
        *,
        outputs: int | None = None,
        method: str = "auto",
        tolerance: float = _TOLERANCE,
        risk: float = _RISK,
        memory_budget: float | None = None,
    ) -> None:
        self._form = form
        self._k = k
        self._units = Units(form)
        left, right, self._basis = _within_span(self._units.left, self._units.right, k)
        inner = self._units.inner
        self.problem = Problem(
            left=left,
            right=right,
            inner=inner.out if inner is not None and len(inner.out) < form.n_hidden else None,
            dtype=self._units.dtype,
            outputs=math.ceil((outputs or form.n_outputs) / jax.local_device_count()),
            k=min(k, left.shape[1]),
            tolerance=tolerance,
            risk=risk,
            budget=resolve_budget(memory_budget),
            backend=backends.current(),
        )
        self.solvers = self._solvers_for(method)

    @property
    def outputs_at_once(self) -> int:
        """How many outputs a call needs to keep all of this host's devices busy."""
        tile = self.problem.backend.matmul_columns // self.problem.k
        each = max(_FEWEST_AT_ONCE, tile * max(lanczos.TILES_PER_CHUNK, 2 * self.problem.workers))
        return each * jax.local_device_count()

    def __call__(
        self, outputs: slice | np.ndarray, on_done: Callable[[int], object] = lambda count: None
    ) -> "SolvedPairs":
        """`on_done` hears how many more of those outputs are solved."""
        outputs = np.arange(self._form.n_outputs)[outputs]
        dtype = self.problem.dtype
        result = _Result(len(outputs), self._k, self._form.n_inputs, dtype, self.problem.tolerance, self._basis)
        scale = np.empty((len(outputs), 1))
        for some in self._units.parts(len(outputs), self.outputs_at_once):
            part, scale[some, 0] = self._part(outputs[some])
            for solver in self.solvers:
                if (pending := np.flatnonzero(~result.converged[some].all(1))).size:
                    for solved in self._on_all_devices(solver, part, pending):
                        on_done(result.add(solved._replace(outputs=some.start + solved.outputs)))
        _warn_of_unsolved(result.converged, self.problem.tolerance)
        values = narrowed_to(dtype, result.values * scale)
        return SolvedPairs(values, result.vectors, (result.residuals * scale).astype(dtype), result.converged)

    def _solvers_for(self, method: str) -> list[Solver]:
        """Each gets the outputs that those before it left unsolved."""
        problem = self.problem
        surer: list[Solver] = [dense.solve, dense.solve_in_float64]
        first: list[Solver] = [dense.WithTable(), dense.solve_in_float64] if dense.wants_table(problem) else surer
        if method == "dense" or not lanczos.applies(problem):
            return first
        if not dense.fits(problem):
            return [lanczos.solve]
        if method == "iterative" or lanczos.cost(problem) < dense.cost(problem):
            return [lanczos.solve, *surer]
        return first

    def _part(self, outputs: np.ndarray) -> tuple[Part, np.ndarray]:
        """Those outputs at unit scale, and their scales."""
        factors = self._units.factors(outputs)
        if self.problem.inner is None:
            return Part(factors.out, None), factors.scale
        return Part(factors.out, self._units.weights_of_inner(outputs) / factors.scale[:, None]), factors.scale

    def _on_all_devices(self, solver: Solver, part: Part, outputs: np.ndarray) -> Iterator[Solved]:
        """Each of this host's devices solves a share, at its own pace: in lockstep, all would wait for the slowest."""
        devices = jax.local_devices()[: len(outputs)]

        def solve_share(share: np.ndarray) -> Iterator[Solved]:
            for solved in solver(self.problem, part.take(share)):
                yield solved._replace(outputs=share[solved.outputs])

        def advance(stream: tuple[jax.Device, Iterator[Solved]]) -> Solved | None:
            with jax.default_device(stream[0]):
                return next(stream[1], None)

        streams = list(zip(devices, map(solve_share, np.array_split(outputs, len(devices))), strict=True))
        # Each core runs LAPACK calls of its own. Idle BLAS threads would spin on the cores that XLA needs.
        with threadpool_limits(1 if len(outputs) > 1 and solver is not dense.solve_in_float64 else None, "blas"):
            if len(streams) == 1:
                yield from streams[0][1]
                return
            while results := [solved for solved in in_threads(advance, streams, len(streams)) if solved is not None]:
                yield from results


def _within_span(left: np.ndarray, right: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The factors within the span of their own rows, if that is narrower than the input.

    Also returns orthonormal rows: a basis of that span, then enough of the null space to make up `k`.
    """
    hidden, width = left.shape
    if 2 * hidden >= width:
        return left, right, None
    columns = np.concatenate([left, right, np.zeros((max(0, k - 2 * hidden), width))]).T
    basis, triangle = np.linalg.qr(columns)
    narrow_left, narrow_right = np.split(triangle[: 2 * hidden, : 2 * hidden].T, 2)
    return narrow_left, narrow_right, basis.T.astype(left.dtype)


class SolvedPairs(NamedTuple):
    """Those fields of a `Spectrum`, in host memory."""

    values: np.ndarray
    vectors: np.ndarray
    residuals: np.ndarray
    converged: np.ndarray


class _Result:
    """Gathers the solvers' pairs at unit scale, in order and with fixed signs. `basis` is that of `_within_span`."""

    def __init__(
        self, outputs: int, k: int, width: int, dtype: np.dtype, tolerance: float, basis: np.ndarray | None
    ) -> None:
        self.values, self.residuals = np.zeros((2, outputs, k), dtype)
        self.vectors = np.empty((outputs, k, width), dtype)
        self.converged = np.zeros((outputs, k), bool)
        self._tolerance = tolerance
        self._basis = basis

    def add(self, solved: Solved) -> int:
        """Returns how many outputs are now done."""
        outputs = solved.outputs
        found = solved.values.shape[1]
        order = (np.arange(len(outputs))[:, None], np.lexsort((-solved.values, -np.abs(solved.values))))
        vectors = solved.vectors[order]
        if self._basis is not None:
            vectors = vectors @ self._basis[: vectors.shape[-1]]
            self.vectors[outputs, found:] = with_fixed_signs(self._basis[found : self.values.shape[1]])
        self.values[outputs, :found] = solved.values[order]
        self.residuals[outputs, :found] = solved.residuals[order]
        self.vectors[outputs, :found] = with_fixed_signs(vectors)
        self.converged[outputs] = self.residuals[outputs] <= self._tolerance * np.abs(self.values[outputs, :1])
        return int(self.converged[outputs].all(1).sum())


def _warn_of_unsolved(converged: np.ndarray, tolerance: float) -> None:
    if unsolved := int(np.sum(~converged.all(1))):
        _log.warning(
            "%d outputs missed the tolerance of %g; see Spectrum.converged. Loosen it, or raise memory_budget.",
            *(unsolved, tolerance),
        )
