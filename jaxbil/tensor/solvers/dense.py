"""Build each matrix and find its k leading pairs, a batch of outputs at a time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.runtime.backends import Backend
from jaxbil.runtime.resources import in_threads
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.factors import matrix_in_float64
from jaxbil.tensor.interaction import Interaction, symmetric_matrices
from jaxbil.tensor.solvers import lapack, table
from jaxbil.tensor.solvers.problem import Part, Problem, Solved, padded

_BATCH = 256  # outputs that share one pass over the table or the factors: enough for full matmul speed
_SMALLEST_TABLE_BATCH = 16  # with fewer, reading the table takes as long as building each matrix


class _Batch(NamedTuple):
    """What gives some outputs' matrices. `columns` is `left` transposed, and `tiles` are from the table, if any."""

    columns: Array
    right: Array
    out: Array
    tiles: Array | None


def cost(problem: Problem) -> float:
    """In floating-point operations at matmul speed."""
    building = table.cost(problem) if wants_table(problem) else _cost_without_table(problem)
    each = lapack.cost(problem.width, problem.k) if _uses_lapack(problem) else problem.backend.eigh_cost(problem.width)
    return building + problem.outputs * each


def fits(problem: Problem) -> bool:
    return problem.outputs_that_fit(*_footprint(problem, tabulated=False)) > 0


def wants_table(problem: Problem) -> bool:
    """Whether a shared table saves time, and fits in the budget."""
    shared, each = _footprint(problem, tabulated=True)
    shared += _SMALLEST_TABLE_BATCH * _batch_footprint(problem, tabulated=True)
    has_room = problem.outputs_that_fit(shared, each) >= problem.workers
    return has_room and table.cost(problem) < _cost_without_table(problem)


def solve(problem: Problem, part: Part, shared_table: Array | None = None) -> Iterator[Solved]:
    workers, chunk_size, batch_size = _sizes(problem, len(part.out), tabulated=shared_table is not None)
    left, right = problem.sides
    columns, right = jax.device_put((left.T.copy(), right))
    solve_batch = _with_lapack if _uses_lapack(problem) else _with_eigh
    for start in range(0, len(part.out), batch_size):
        outputs = np.arange(start, min(start + batch_size, len(part.out)))
        some = part.take(padded(outputs, batch_size)[0])
        weights, usable = table.weights_of(some)
        batch = _Batch(columns, right, jnp.asarray(some.out), None)
        if shared_table is not None:
            batch = batch._replace(tiles=table.combined(shared_table, weights))
        found = solve_batch(problem, batch, padded(outputs - start, chunk_size), workers)
        values, vectors, residuals = (array[: len(outputs)] for array in found)
        if shared_table is not None:
            residuals = np.where(usable[: len(outputs), None], residuals, np.inf)
        yield Solved(outputs, values, vectors, residuals)


class WithTable:
    """`solve` for the parts of one problem. Each device builds the table when it meets its first part."""

    def __init__(self) -> None:
        self._tables: dict[jax.Device, Array] = {}

    def __call__(self, problem: Problem, part: Part) -> Iterator[Solved]:
        device = jax.device_put(0).device
        if device not in self._tables:
            self._tables[device] = table.build(problem)
        return solve(problem, part, self._tables[device])


def solve_in_float64(problem: Problem, part: Part) -> Iterator[Solved]:
    """The last resort, on the host: for outputs that are small differences of large terms."""
    for output, weights in enumerate(part.out):
        matrix = matrix_in_float64(problem.left, problem.right, weights)
        values, vectors = np.linalg.eigh(matrix)
        order = np.argsort(-np.abs(values))[: problem.k]
        values = values[order].astype(problem.dtype)
        vectors = vectors.T[order].astype(problem.dtype)
        residuals = np.linalg.norm(vectors @ matrix - values[:, None].astype(np.float64) * vectors, axis=1)
        yield Solved(np.array([output]), values[None], vectors[None], residuals[None])


def _uses_lapack(problem: Problem) -> bool:
    return problem.backend.is_host and lapack.applies(problem.width, problem.k)


def _cost_without_table(problem: Problem) -> float:
    return problem.outputs * 2 * problem.hidden * problem.width**2


def _footprint(problem: Problem, tabulated: bool) -> tuple[int, int]:
    """Numbers held by all outputs together, and by each that is being solved, with the workspace of `eigh`."""
    factor = problem.hidden * problem.width
    matrices = 6 * problem.width**2
    if tabulated:
        return 3 * factor + table.rows(problem) * table.entries(problem.width), matrices
    return 3 * factor, factor + matrices


def _batch_footprint(problem: Problem, tabulated: bool) -> int:
    """Numbers held by each output of a batch."""
    return 5 * problem.hidden + (table.entries(problem.width) if tabulated else 0)


def _sizes(problem: Problem, outputs: int, tabulated: bool) -> tuple[int, int, int]:
    """How many threads run, how many outputs each solves in a call, and how many outputs make a batch."""
    shared, solving = _footprint(problem, tabulated)
    waiting = _batch_footprint(problem, tabulated)
    if not problem.outputs_that_fit(shared, solving):
        raise problem.too_small(shared + solving)
    in_flight = max(1, min(outputs, problem.outputs_that_fit(shared, solving + waiting)))
    workers = min(problem.workers, in_flight)
    chunk = max(1, min(problem.backend.eigh_entries // problem.width**2, in_flight // workers))
    chunk = math.ceil(outputs / math.ceil(outputs / chunk))  # even chunks need little padding
    room = problem.outputs_that_fit(shared + workers * chunk * solving, waiting)
    chunks = max(workers, min(room, _BATCH) // chunk)
    return workers, chunk, chunk * min(chunks, math.ceil(outputs / chunk))


def _with_eigh(problem: Problem, batch: _Batch, chunks: list[np.ndarray], workers: int) -> list[np.ndarray]:
    # Compiled here, since each thread would otherwise compile it for itself.
    program = _solve_chunk.lower(batch, chunks[0], k=problem.k, backend=problem.backend).compile()
    found = in_threads(lambda chunk: jax.device_get(program(batch, chunk)), chunks, workers)
    return [np.concatenate(arrays) for arrays in zip(*found, strict=True)]


def _with_lapack(problem: Problem, batch: _Batch, chunks: list[np.ndarray], workers: int) -> list[np.ndarray]:
    program = _matrices.lower(batch, chunks[0]).compile()
    values, residuals = np.zeros((2, len(batch.out), problem.k), problem.dtype)
    vectors = np.zeros((len(batch.out), problem.k, problem.width), problem.dtype)
    probes, images = np.zeros((2, len(batch.out), problem.width), problem.dtype)

    def run(chunk: np.ndarray) -> None:
        matrices = np.asarray(program(batch, chunk))
        values[chunk], vectors[chunk] = lapack.leading_pairs(matrices, problem.k)
        for output, matrix in zip(chunk, matrices, strict=True):
            its_images = vectors[output] @ matrix
            residuals[output] = np.linalg.norm(its_images - values[output, :, None] * vectors[output], axis=1)
            top = np.abs(values[output]).argmax()
            probes[output] = vectors[output, top]
            images[output] = its_images[top]

    list(in_threads(run, chunks, workers))
    rounding = _rounding(batch.columns, batch.right, batch.out, probes, images)
    return [values, vectors, np.maximum(residuals, np.asarray(rounding))]


@jax.jit
def _matrices(batch: _Batch, chunk: Array) -> Array:
    if batch.tiles is None:
        return symmetric_matrices(batch.columns, batch.right, batch.out[chunk])
    return table.unpacked(batch.tiles[:, chunk], len(batch.columns))


@functools.partial(jax.jit, static_argnames=("k", "backend"))
def _solve_chunk(batch: _Batch, chunk: Array, *, k: int, backend: Backend) -> tuple[Array, Array, Array]:
    return _checked_pairs(_matrices(batch, chunk), batch.columns, batch.right, batch.out[chunk], k, backend)


def all_pairs(form: Interaction, backend: Backend) -> tuple[Array, Array, Array]:
    """The values, vectors and residuals of every output at once, for use inside a compiled program."""
    factors = (form.left.T, form.right, form.out)
    return _checked_pairs(symmetric_matrices(*factors), *factors, form.n_inputs, backend)


def _checked_pairs(
    matrices: Array, columns: Array, right: Array, out: Array, k: int, backend: Backend
) -> tuple[Array, Array, Array]:
    values, vectors = backend.eigh(matrices)
    order = jnp.argsort(-jnp.abs(values))[:, :k]
    values = jnp.take_along_axis(values, order, 1)
    vectors = jnp.take_along_axis(vectors.mT, order[..., None], 1)
    images = einsum("oki,oij->okj", vectors, matrices)
    residuals = jnp.linalg.norm(images - values[..., None] * vectors, axis=-1)
    return values, vectors, jnp.maximum(residuals, _rounding(columns, right, out, vectors[:, 0], images[:, 0]))


@jax.jit
def _rounding(columns: Array, right: Array, out: Array, probes: Array, images: Array) -> Array:
    """[outputs, 1]: the error of each built matrix, which turned its probe into its image.

    Residuals are blind to it. The same product through the factors rounds differently, so the gap measures it.
    """
    on_left = einsum("oi,ih->oh", probes, columns)
    on_right = einsum("oi,hi->oh", probes, right)
    factored = (einsum("oh,ih->oi", out * on_right, columns) + einsum("oh,hi->oi", out * on_left, right)) / 2
    return jnp.linalg.norm(factored - images, axis=-1, keepdims=True)
