"""Block Lanczos with full reorthogonalisation, for many outputs at once and with no matrix built.

All outputs share `left` and `right`, so one step for a tile of outputs is two large matmuls. A chunk of
outputs starts together, and each step runs on tiles of those that have not yet converged.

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

from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.solvers.problem import Problem, Solved, padded
from jaxbil.tensor.solvers.ritz import RitzMonitor

_TILES_PER_CHUNK = 6
_FEW = 3  # up to this many vectors, sums spelt out beat a batch of tiny matmuls
_COMPILE_COST = 3e11


class _Shared(NamedTuple):
    """A slab is some hidden units' `left` rows over their `right` rows.

    `random` has the start block, and a spare block for each step.
    """

    slabs: list[Array]
    transposed: list[Array]
    random: Array


def cost(problem: Problem, outputs: int) -> float:
    """In floating-point operations at matmul speed, for a flat spectrum; infinite if it cannot run."""
    block, steps = problem.k, _flat_steps(problem)
    if steps > _most_steps(problem) or not problem.outputs_that_fit(*_footprint(problem)):
        return math.inf
    size = block * steps
    # With few outputs, reading the weights takes longer than multiplying by them.
    products = max(outputs * block, 32) * steps * 8 * problem.hidden * problem.width
    return _COMPILE_COST + products + outputs * (40 * size**2 * problem.width + 30 * size**3 + 2e4 * size**2)


def applies(problem: Problem) -> bool:
    """Whether the width leaves room for a Krylov space at all."""
    return _most_steps(problem) >= 2


def solve(problem: Problem, outputs: np.ndarray) -> Iterator[Solved]:
    block, steps = problem.k, _most_steps(problem)
    room = problem.outputs_that_fit(*_footprint(problem))
    if not room:
        raise problem.too_small(sum(_footprint(problem)))
    # On a CPU, tiles and slabs are as small as full matmul speed allows, so that products stay in cache.
    columns, slab_count = (
        (256, min(8, math.ceil(problem.hidden / 512))) if jax.default_backend() == "cpu" else (2048, 1)
    )
    tile = max(1, min(columns // block, math.ceil(len(outputs) / 4), room // 4))
    size = min(tile * _TILES_PER_CHUNK, room, len(outputs))

    sides = zip(*(np.array_split(side, slab_count) for side in problem.factors[:2]), strict=True)
    slabs = [np.concatenate(pair, dtype=problem.dtype) for pair in sides]
    # The same start for every output, so that a result does not depend on the output's neighbours.
    random = np.random.default_rng(0x1A2C205).standard_normal((steps + 1, block, problem.width))
    random[0] = np.linalg.qr(random[0].T)[0].T
    random /= np.linalg.norm(random, axis=-1, keepdims=True)
    shared = _Shared(*jax.device_put((slabs, [slab.T.copy() for slab in slabs], random.astype(problem.dtype))))
    basis = jnp.broadcast_to(shared.random[0], (steps + 1, size, block, problem.width))

    for start in range(0, len(outputs), size):
        chunk = outputs[start : start + size]
        out = jnp.asarray(problem.factors.out[padded(chunk, size)[0]])
        monitor = RitzMonitor(problem, len(chunk), steps, block)
        for step in range(steps):
            tiles, blocks = padded(monitor.active(), tile), []
            for slots in tiles:
                basis, *projections = _step(shared, out, basis, slots, step)
                blocks.append(projections)
            monitor.record(np.concatenate(tiles), *map(np.concatenate, zip(*jax.device_get(blocks), strict=True)))
            if not monitor.active().size:
                break
        for slots in padded(np.argsort(monitor.steps_taken), tile):
            weights = monitor.weights[slots].astype(problem.dtype)
            pairs = _ritz_pairs(shared, out, basis, slots, weights, monitor.steps_taken[slots].max())
            values, vectors, residuals = jax.device_get(pairs)
            yield Solved(chunk[slots], values, vectors, np.where(monitor.settled[slots, None], residuals, np.inf))


def _flat_steps(problem: Problem) -> float:
    """Steps that a flat spectrum needs. The gaps at its edge shrink as width ** (-2/3)."""
    digits = math.log(math.sqrt(problem.width) / min(problem.tolerance, problem.risk))
    return 0.3 * digits * problem.width ** (1 / 3) * (2 / problem.k) ** 0.2


def _most_steps(problem: Problem) -> int:
    return min(math.ceil(1.7 * _flat_steps(problem)), problem.width // problem.k - 1)


def _footprint(problem: Problem) -> tuple[int, int]:
    """Numbers held by all outputs together, and by each."""
    block, steps = problem.k, _most_steps(problem)
    each = (steps + 4) * block * problem.width + (1 + 2 * block) * problem.hidden + 4 * steps * block**2
    return 4 * problem.hidden * problem.width + (steps + 1) * block * problem.width, each


def _apply(shared: _Shared, out: Array, vectors: Array) -> Array:
    """Each output's matrix times its vectors, [tile, count, width]."""
    tile, count, width = vectors.shape
    rows, start = vectors.reshape(-1, width), 0
    images = jnp.zeros_like(rows)
    for slab, transposed in zip(shared.slabs, shared.transposed, strict=True):
        units = len(slab) // 2
        hidden = einsum("ci,ih->ch", rows, transposed).reshape(tile, count, 2, units)
        crossed = hidden[:, :, ::-1] * out[:, None, None, start : start + units]
        images += einsum("ch,hi->ci", crossed.reshape(len(rows), -1), slab)
        start += units
    return images.reshape(vectors.shape) / 2


def _overlaps(a: Array, b: Array) -> Array:
    if max(a.shape[1], b.shape[1]) > _FEW:
        return einsum("tai,tbi->tab", a, b)
    return jnp.stack([jnp.stack([jnp.sum(x * y, -1) for y in b.swapaxes(0, 1)], 1) for x in a.swapaxes(0, 1)], 1)


def _combine(weights: Array, vectors: Array) -> Array:
    """[tile, a, b] weights of [tile, a, width] vectors give [tile, b, width]."""
    if vectors.shape[1] > _FEW:
        return einsum("tab,tai->tbi", weights, vectors)
    return functools.reduce(jnp.add, [weights[:, a, :, None] * vectors[:, a, None] for a in range(vectors.shape[1])])


def _without(known: Array, vectors: Array) -> Array:
    return vectors - _combine(_overlaps(known, vectors), known)


def _orthonormal(vectors: Array) -> Array:
    """Gram-Schmidt within each block."""

    def add(index: Array, done: Array) -> Array:
        vector = _without(done, lax.dynamic_slice_in_dim(vectors, index, 1, axis=1))
        unit = vector / jnp.linalg.norm(vector, axis=-1, keepdims=True)
        return lax.dynamic_update_slice_in_dim(done, unit, index, axis=1)

    return lax.fori_loop(0, vectors.shape[1], add, jnp.zeros_like(vectors))


@functools.partial(jax.jit, donate_argnames="basis")
def _step(shared: _Shared, out: Array, basis: Array, slots: Array, step: Array) -> tuple[Array, Array, Array]:
    """Add a block to each slot's basis. Also returns the projected matrix's diagonal block and the one below."""
    current = basis[step, slots]
    images = _apply(shared, out[slots], current)
    diagonal = _overlaps(current, images)
    rest = _without(basis[jnp.maximum(step - 1, 0), slots], images - _combine(diagonal, current))
    # Where the Krylov space is exhausted, noise at rounding level becomes a fresh direction.
    size = jnp.sqrt(jnp.sum(images**2, axis=(1, 2), keepdims=True))
    fresh = _orthonormal(rest + (4 * jnp.finfo(size.dtype).eps * size + 1e-15) * shared.random[step + 1])
    fresh = _orthonormal(lax.fori_loop(0, step + 1, lambda i, block: _without(basis[i, slots], block), fresh))
    return basis.at[step + 1, slots].set(fresh), diagonal, _overlaps(fresh, rest)


@jax.jit
def _ritz_pairs(
    shared: _Shared, out: Array, basis: Array, slots: Array, weights: Array, steps: Array
) -> tuple[Array, Array, Array]:
    """The vectors that `weights` pick from the basis, with values and residuals measured by one more product."""
    start = jnp.zeros((len(slots), weights.shape[-1], basis.shape[-1]), basis.dtype)
    vectors = lax.fori_loop(0, steps, lambda i, total: total + _combine(weights[:, i], basis[i, slots]), start)
    vectors = _orthonormal(vectors)
    images = _apply(shared, out[slots], vectors)
    values = jnp.sum(vectors * images, axis=-1)
    return values, vectors, jnp.linalg.norm(images - values[..., None] * vectors, axis=-1)
