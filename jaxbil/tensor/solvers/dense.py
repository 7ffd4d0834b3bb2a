"""Build each matrix and call `eigh`, a chunk at a time, keeping only the k leading pairs."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.resources import cpu_cores, in_threads
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.interaction import symmetric_matrices
from jaxbil.tensor.solvers.problem import Problem, Solved, padded

_CPU_CHUNK = 2**20  # matrix entries in a chunk: larger ones only fall out of cache
_TABLE = 2**26  # the most numbers in a shared table


def cost(problem: Problem, outputs: int) -> float:
    """In floating-point operations at matmul speed. The `eigh` terms are fitted to LAPACK's times."""
    width = problem.width
    return outputs * (2 * problem.hidden * width**2 + 8 * width**3 + 5000 * width**2)


def fits(problem: Problem) -> bool:
    return problem.outputs_that_fit(*_footprint(problem)) > 0


def solve(problem: Problem, outputs: np.ndarray) -> Iterator[Solved]:
    shared, each = _footprint(problem)
    if not fits(problem):
        raise problem.too_small(shared + each)
    left, right = (jnp.asarray(side, problem.dtype) for side in problem.factors[:2])
    columns = left.T  # once, not in every chunk
    on_cpu = jax.default_backend() == "cpu"
    # LAPACK gains little from threads, so each core takes whole matrices.
    workers = min(
        max(1, cpu_cores() // jax.local_device_count()) if on_cpu else 1,
        len(outputs),
        problem.outputs_that_fit(shared, each),
    )

    table, table_size = None, problem.hidden * math.comb(problem.width + 1, 2)
    if len(outputs) >= 2 * problem.width and table_size <= _TABLE:
        with_table = shared + 3 * table_size
        if problem.outputs_that_fit(with_table, each) >= workers:
            table, shared = _unit_triangles(left, right), with_table
    size = min(problem.outputs_that_fit(shared, each) // workers, math.ceil(len(outputs) / workers))
    size = min(size, max(1, _CPU_CHUNK // problem.width**2)) if on_cpu else size
    chunks = padded(outputs, size)
    program = _solve_chunk.lower(columns, right, table, problem.factors.out[chunks[0]], k=problem.k).compile()

    def run(chunk: np.ndarray) -> Solved:
        return Solved(chunk, *jax.device_get(program(columns, right, table, problem.factors.out[chunk])))

    yield from in_threads(run, chunks, workers)


def solve_in_float64(problem: Problem, outputs: np.ndarray) -> Iterator[Solved]:
    """The last resort, on the host: for outputs that are small differences of large terms."""
    for output in outputs:
        matrix = problem.factors.matrix(output)
        values, vectors = np.linalg.eigh(matrix)
        order = np.argsort(-np.abs(values))[: problem.k]
        values, vectors = values[order].astype(problem.dtype), vectors.T[order].astype(problem.dtype)
        residuals = np.linalg.norm(vectors @ matrix - values[:, None].astype(np.float64) * vectors, axis=1)
        yield Solved(np.array([output]), values[None], vectors[None], residuals[None])


def _footprint(problem: Problem) -> tuple[int, int]:
    """Numbers held by all outputs together, and by each. An output's share includes LAPACK's workspace."""
    factor = problem.hidden * problem.width
    return 3 * factor, factor + 6 * problem.width**2


@jax.jit
def _unit_triangles(left: Array, right: Array) -> Array:
    """Each hidden unit's matrix as a packed triangle: then a chunk is one matmul of half the work."""
    rows, columns = np.triu_indices(left.shape[1])
    return (left[:, rows] * right[:, columns] + left[:, columns] * right[:, rows]) / 2


@functools.partial(jax.jit, static_argnames="k")
def _solve_chunk(columns: Array, right: Array, table: Array | None, out: Array, k: int) -> tuple[Array, Array, Array]:
    if table is None:
        matrices = symmetric_matrices(columns, right, out)
    else:
        place = np.zeros((len(columns),) * 2, np.int32)
        place[np.triu_indices(len(place))] = np.arange(table.shape[1])
        matrices = einsum("oh,ht->ot", out, table)[:, np.maximum(place, place.T)]
    # On a CPU, a batched `eigh` waits for XLA's thread pool from inside it, so several at once can deadlock.
    eigh = functools.partial(jnp.linalg.eigh, symmetrize_input=False)
    values, vectors = jax.lax.map(eigh, matrices) if jax.default_backend() == "cpu" else eigh(matrices)
    order = jnp.argsort(-jnp.abs(values))[:, :k]
    values, vectors = (
        jnp.take_along_axis(values, order, 1),
        jnp.take_along_axis(vectors.mT, order[..., None], 1),
    )
    images = einsum("oki,oij->okj", vectors, matrices)
    residuals = jnp.linalg.norm(images - values[..., None] * vectors, axis=-1)

    # Those residuals are blind to the rounding in the matrix itself. The same product through the factors
    # rounds differently, so the gap between the two measures it.
    on_left, on_right = einsum("oi,ih->oh", vectors[:, 0], columns), einsum("oi,hi->oh", vectors[:, 0], right)
    factored = (einsum("oh,ih->oi", out * on_right, columns) + einsum("oh,hi->oi", out * on_left, right)) / 2
    rounding = jnp.linalg.norm(factored - images[:, 0], axis=-1, keepdims=True)
    return values, vectors, jnp.maximum(residuals, rounding)
