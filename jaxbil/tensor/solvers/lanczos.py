"""Block Lanczos with full reorthogonalisation, for many outputs at once and with no matrix built.

All outputs share `left` and `right`, so one step for a tile of outputs is two large matmuls. A chunk of
outputs starts together, and each step runs on tiles of those that have not yet converged. A whole chunk is one
compiled loop. On a GPU the host reads the condition of every branch, and of every loop whose length depends on the
data, and the device waits meanwhile. That is three times a step, once more for each of its tiles, and twice for each
call of `eigh`.

The block holds k vectors: a Krylov space shows a repeated eigenvalue only as often as its
block is wide.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbil.runtime.backends import Backend
from jaxbil.runtime.resources import in_threads
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.solvers import ritz
from jaxbil.tensor.solvers.blocks import combine, orthonormal, over_tiles, overlaps, without
from jaxbil.tensor.solvers.problem import Part, Problem, Solved, padded

TILES_PER_CHUNK = 6
_CHECKS = 4  # an output's checks, padding included, cost about this many at the size that a flat spectrum needs
_CHECKS_PER_TILE = 4  # on an accelerator, `eigh` takes a tile in so many calls, so that few outputs need little padding
_SLAB_UNITS = 512  # on the host: as few as full matmul speed allows, so that products stay in cache


class _Shared(NamedTuple):
    """A slab is some hidden units' `left` rows over their `right` rows.

    `random` has the start block, and a spare block for each step.
    """

    slabs: list[Array]
    transposed: list[Array]
    random: Array


class _Krylov(NamedTuple):
    """`basis` is [steps + 1, outputs, block, width], and zero where an output has not yet got to."""

    basis: Array
    projection: ritz.Projection


def cost(problem: Problem) -> float:
    """In floating-point operations at matmul speed, for a flat spectrum; infinite if it cannot run."""
    steps = _flat_steps(problem)
    if steps > _most_steps(problem) or not problem.outputs_that_fit(*_footprint(problem)):
        return math.inf
    size = round(problem.k * steps)
    # With few outputs, reading the weights takes longer than multiplying by them.
    columns = max(problem.outputs * problem.k, problem.backend.matmul_columns // 8)
    products = columns * steps * 8 * problem.hidden * problem.width
    each = 40 * size**2 * problem.width + _CHECKS * problem.backend.eigh_cost(size)
    return problem.backend.lanczos_compile_cost + products + problem.outputs * each


def applies(problem: Problem) -> bool:
    """Whether the width leaves room for a Krylov space at all."""
    return _most_steps(problem) >= 2


def solve(problem: Problem, part: Part) -> Iterator[Solved]:
    workers, tile, size = _sizes(problem)
    shared = _shared(problem)
    goal = ritz.Goal(math.log(problem.tolerance), math.log(problem.risk))
    # Compiled here, since each thread would otherwise compile it for itself.
    shape = jax.ShapeDtypeStruct((size, problem.hidden), problem.dtype)
    program = _solve_chunk.lower(shared, shape, size, goal, tile=tile, backend=problem.backend).compile()

    def run(chunk: np.ndarray) -> Solved:
        found = program(shared, part.out[padded(chunk, size)[0]], len(chunk), goal)
        values, vectors, residuals, _ = (array[: len(chunk)] for array in jax.device_get(found))
        return Solved(chunk, values, vectors, residuals)

    chunks = np.split(np.arange(len(part.out)), range(size, len(part.out), size))
    yield from in_threads(run, chunks, workers)


def _sizes(problem: Problem) -> tuple[int, int, int]:
    """How many threads run, and the outputs in a tile and in a chunk. All parts of a problem get the same."""
    room = problem.outputs_that_fit(*_footprint(problem))
    if not room:
        raise problem.too_small(sum(_footprint(problem)))
    in_flight = min(room, problem.outputs)
    # Small tiles let finished outputs drop out sooner, but they would leave most of an accelerator idle.
    largest = (in_flight if problem.backend.is_host else room) // 4
    tile = max(1, min(problem.backend.matmul_columns // problem.k, largest, in_flight))
    workers = max(1, min(problem.workers, in_flight // tile // 2))
    return workers, tile, min(tile * max(2, TILES_PER_CHUNK // workers), math.ceil(in_flight / workers))


def _flat_steps(problem: Problem) -> float:
    """Steps that a flat spectrum needs. The gaps at its edge shrink as width ** (-2/3)."""
    digits = math.log(math.sqrt(problem.width) / min(problem.tolerance, problem.risk))
    return 0.3 * digits * problem.width ** (1 / 3) * (2 / problem.k) ** 0.2


def _most_steps(problem: Problem) -> int:
    return min(math.ceil(1.7 * _flat_steps(problem)), problem.width // problem.k - 1)


def _footprint(problem: Problem) -> tuple[int, int]:
    """Numbers held by all outputs together, and by each."""
    block = problem.k
    steps = _most_steps(problem)
    vectors = (steps + 4) * block * problem.width + (1 + 2 * block) * problem.hidden
    if not problem.backend.is_host:  # a tile, which is at most a quarter of those that fit, may copy its bases twice
        vectors += (steps + 1) * block * problem.width // 2
    projected = 4 * steps * block**2 + (steps * block) ** 2
    return 4 * problem.hidden * problem.width + (steps + 1) * block * problem.width, vectors + projected


def _shared(problem: Problem) -> _Shared:
    slab_count = min(8, math.ceil(problem.hidden / _SLAB_UNITS)) if problem.backend.is_host else 1
    sides = zip(*(np.array_split(side, slab_count) for side in problem.sides), strict=True)
    slabs = [np.concatenate(pair) for pair in sides]
    # The same start for every output, so that a result does not depend on the output's neighbours.
    random = np.random.default_rng(0x1A2C205).standard_normal((_most_steps(problem) + 1, problem.k, problem.width))
    random[0] = np.linalg.qr(random[0].T)[0].T
    random /= np.linalg.norm(random, axis=-1, keepdims=True)
    return _Shared(*jax.device_put((slabs, [slab.T.copy() for slab in slabs], random.astype(problem.dtype))))


@functools.partial(jax.jit, static_argnames=("tile", "backend"))
def _solve_chunk(
    shared: _Shared, out: Array, count: Array, goal: ritz.Goal, *, tile: int, backend: Backend
) -> tuple[Array, Array, Array, Array]:
    """The values, vectors and residuals of the first `count` outputs, and the steps that each took."""
    most_steps = len(shared.random) - 1
    block, width = shared.random.shape[1:]
    wanted = jnp.arange(len(out)) < count
    no_blocks = jnp.zeros((len(out), most_steps, block, block), out.dtype)
    basis = jnp.zeros((most_steps + 1, len(out), block, width), out.dtype).at[0].set(shared.random[0])
    krylov = _Krylov(basis, ritz.Projection(no_blocks, no_blocks))

    def unfinished(state: tuple[Array, _Krylov, ritz.Progress]) -> Array:
        step, _, progress = state
        return (step < most_steps) & ~progress.settled.all()

    def advance(state: tuple[Array, _Krylov, ritz.Progress]) -> tuple[Array, _Krylov, ritz.Progress]:
        step, krylov, progress = state
        krylov = over_tiles(~progress.settled, tile, functools.partial(_step, shared, out, step, backend), krylov)

        def check(slots: Array, progress: ritz.Progress) -> ritz.Progress:
            before, projection = jax.tree.map(lambda array: array[slots], (progress, krylov.projection))
            after = ritz.checked(before, projection, step + 1, goal, width, backend)
            return jax.tree.map(lambda array, new: array.at[slots].set(new), progress, after)

        due = ~progress.settled & (progress.next_check <= step + 1)
        at_once = 1 if backend.is_host else math.ceil(tile / _CHECKS_PER_TILE)  # LAPACK takes matrices in turn
        return step + 1, krylov, over_tiles(due, at_once, check, progress)

    progress = ritz.at_start(krylov.projection, goal, wanted)
    _, krylov, progress = lax.while_loop(unfinished, advance, (jnp.asarray(0), krylov, progress))

    def finish(slots: Array, pairs: tuple[Array, ...]) -> tuple[Array, ...]:
        found = _ritz_pairs(shared, out, krylov.basis, progress, backend, slots)
        return tuple(array.at[slots].set(new) for array, new in zip(pairs, found, strict=True))

    no_values = jnp.zeros((len(out), block), out.dtype)
    no_pairs: tuple[Array, ...] = (no_values, jnp.zeros_like(basis[0]), no_values)
    values, vectors, residuals = over_tiles(wanted, tile, finish, no_pairs)
    return values, vectors, jnp.where(progress.settled[:, None], residuals, jnp.inf), progress.steps_taken


def _apply(shared: _Shared, out: Array, vectors: Array) -> Array:
    """Each output's matrix times its vectors, [tile, count, width]."""
    tile, count, width = vectors.shape
    rows = vectors.reshape(-1, width)
    images = jnp.zeros_like(rows)
    start = 0
    for slab, transposed in zip(shared.slabs, shared.transposed, strict=True):
        units = len(slab) // 2
        hidden = einsum("ci,ih->ch", rows, transposed).reshape(tile, count, 2, units)
        crossed = hidden[:, :, ::-1] * out[:, None, None, start : start + units]
        images += einsum("ch,hi->ci", crossed.reshape(len(rows), -1), slab)
        start += units
    return images.reshape(vectors.shape) / 2


def _step(shared: _Shared, out: Array, step: Array, backend: Backend, slots: Array, krylov: _Krylov) -> _Krylov:
    """Add a block to each slot's basis, and two to its projected matrix."""
    basis, projection = krylov
    current = basis[step, slots]
    images = _apply(shared, out[slots], current)
    diagonal = overlaps(current, images)
    rest = without(basis[jnp.maximum(step - 1, 0), slots], images - combine(diagonal, current))
    # Where the Krylov space is exhausted, noise at rounding level becomes a fresh direction.
    size = jnp.sqrt(jnp.sum(images**2, axis=(1, 2), keepdims=True))
    fresh = orthonormal(rest + (4 * jnp.finfo(size.dtype).eps * size + 1e-15) * shared.random[step + 1])
    if backend.is_host:  # a block at a time stays in cache, and the unused ones cost nothing
        fresh = lax.fori_loop(0, step + 1, lambda i, block: without(basis[i, slots], block), fresh)
    else:  # such a loop would wait for the host at each block
        fresh = without(_whole(basis, slots), fresh)
    fresh = orthonormal(fresh)
    projection = ritz.Projection(
        projection.diagonal.at[slots, step].set(diagonal), projection.below.at[slots, step].set(overlaps(fresh, rest))
    )
    return _Krylov(basis.at[step + 1, slots].set(fresh), projection)


def _whole(basis: Array, slots: Array) -> Array:
    """Each slot's basis as one block."""
    return basis[:, slots].swapaxes(0, 1).reshape(len(slots), -1, basis.shape[-1])


def _ritz_pairs(
    shared: _Shared, out: Array, basis: Array, progress: ritz.Progress, backend: Backend, slots: Array
) -> tuple[Array, Array, Array]:
    """The leading Ritz vectors, with values and residuals measured by one more product."""
    weights = progress.weights[slots]

    def add_block(step: Array, total: Array) -> Array:
        return total + combine(weights[:, step], basis[step, slots])

    if backend.is_host:
        vectors = lax.fori_loop(0, progress.steps_taken[slots].max(), add_block, jnp.zeros_like(basis[0, slots]))
    else:
        vectors = combine(lax.collapse(weights, 1, 3), _whole(basis[:-1], slots))
    vectors = orthonormal(vectors)
    images = _apply(shared, out[slots], vectors)
    values = jnp.sum(vectors * images, axis=-1)
    return values, vectors, jnp.linalg.norm(images - values[..., None] * vectors, axis=-1)
