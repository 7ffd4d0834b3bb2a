"""When Lanczos may stop, judged on the device from each output's small projected matrix.

Small residuals show that the pairs found are eigenpairs, not that they are the largest: an eigenvector
that the random start nearly misses surfaces late. So an output also runs until that has become unlikely.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbil.runtime.backends import Backend
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.solvers.blocks import log_volume

_FIRST_CHECK = 2
_SMALLEST_CORNER = 32
_CORNER_GROWTH = 1.4
_SCHEDULE_GROWTH = _CORNER_GROWTH**0.5  # so that every second check nearly fills its corner
_SMALLEST_BOUND = 1e-15
_PLACES_AT_ONCE = 4


class Goal(NamedTuple):
    """The logs of the tolerance and the risk, which float32 could not always hold themselves."""

    log_tolerance: Array | float
    log_risk: Array | float


class Projection(NamedTuple):
    """The matrices in their Krylov bases, which are block tridiagonal. Both are [outputs, steps, block, block]."""

    diagonal: Array
    below: Array


class Progress(NamedTuple):
    """Where each output stood at its last check.

    Attributes:
        weights: the leading Ritz vectors in terms of the basis, [outputs, steps, block, k].
        steps_taken: how many blocks of its basis those use.
        excess: the log of the factor by which it missed the goal. An output has settled once that is not positive.
    """

    weights: Array
    steps_taken: Array
    excess: Array
    next_check: Array

    @property
    def settled(self) -> Array:
        return self.excess <= 0


def at_start(projection: Projection, goal: Goal, wanted: Array) -> Progress:
    """Outputs that are not `wanted` only fill the chunk, and count as settled."""
    excess = jnp.where(wanted, -jnp.minimum(*goal), 0).astype(projection.diagonal.dtype)
    no_steps = jnp.zeros(len(wanted), int)
    return Progress(jnp.zeros_like(projection.diagonal), no_steps, excess, no_steps + _FIRST_CHECK)


def checked(
    before: Progress, projection: Projection, step: Array, goal: Goal, width: int, backend: Backend
) -> Progress:
    """The progress of outputs whose bases have `step` blocks."""
    outputs, most_steps, block, _ = projection.diagonal.shape
    values, vectors = _eigenpairs(projection, step, backend)
    is_real = jnp.arange(most_steps * block) < step * block
    leaders = lax.top_k(jnp.where(is_real, jnp.abs(values), -1), block)[1]
    leading = jnp.take_along_axis(values, leaders, 1)
    top = jnp.maximum(jnp.abs(leading[:, :1]), jnp.finfo(values.dtype).tiny)

    below = projection.below / top[..., None, None]
    last_rows = lax.dynamic_slice_in_dim(vectors, (step - 1) * block, block, axis=1)
    residuals = einsum("oab,obn->oan", below[:, step - 1], last_rows) * is_real
    worst = jnp.take_along_axis(jnp.linalg.norm(residuals, axis=1), leaders, 1).max(1)
    places = _hiding_places(leading / top, jnp.exp(goal.log_tolerance))
    risk = log_risk(places, values / top, residuals, below, step, width)
    excess = jnp.maximum(jnp.log(worst) - goal.log_tolerance, risk - goal.log_risk)

    # A check costs about as much as a step, so skip most of the steps that the recent rate says remain.
    rate = jnp.maximum((before.excess - excess) / (step - before.steps_taken), 0.5)
    wait = jnp.clip(jnp.round(0.9 * excess / rate), 1, step).astype(int)
    next_check = jnp.clip(step + wait, step + 1, most_steps)
    if not backend.is_host:
        # `eigh` takes a batch there, so outputs must fall due together. The schedule is fixed, so that a result still
        # does not depend on the output's neighbours.
        schedule = jnp.array(_sizes_up_to(most_steps, _FIRST_CHECK, _SCHEDULE_GROWTH))
        next_check = schedule[jnp.sum(schedule < next_check[:, None], axis=1)]
    weights = jnp.take_along_axis(vectors, leaders[:, None], 2).reshape(before.weights.shape)
    return Progress(weights, jnp.full(outputs, step), excess, next_check)


def _sizes_up_to(largest: int, small_enough: int, growth: float) -> list[int]:
    sizes = [largest]
    while sizes[0] > small_enough:
        sizes.insert(0, math.floor(sizes[0] / growth))
    return sizes


def _eigenpairs(projection: Projection, step: Array, backend: Backend) -> tuple[Array, Array]:
    """Those of the first `step` blocks, followed by padding."""
    outputs, most_steps, block, _ = projection.diagonal.shape
    size = most_steps * block
    row = jnp.arange(most_steps)[:, None, None, None]
    column = jnp.arange(most_steps)[:, None]
    diagonal, below = (blocks[:, None].swapaxes(2, 3) for blocks in projection)
    lower = jnp.where(row == column, diagonal, 0) + jnp.where(row == column + 1, below, 0)
    # A NaN must not reach `eigh`. The measured residual exposes whatever comes of it.
    lower = jnp.where((row < step) & jnp.isfinite(lower), lower, 0).reshape(outputs, size, size)

    # No eigenvalue reaches this bound, so the unused rows, which get it, sort behind all real ones.
    bound = 4 * block * jnp.abs(jnp.stack(projection)).max((0, 2, 3, 4), initial=_SMALLEST_BOUND)
    is_unused = jnp.diag(jnp.arange(size) >= step * block)
    lower = jnp.where(is_unused, bound[:, None, None], lower)

    def solve_corner(corner: int, lower: Array) -> tuple[Array, Array]:
        values, vectors = backend.eigh(lower[:, :corner, :corner])
        missing = (0, size - corner)
        return jnp.pad(values, ((0, 0), missing)), jnp.pad(vectors, ((0, 0), missing, missing))

    # A compiled size is fixed, so the smallest of a few that holds those blocks runs.
    corners = _sizes_up_to(size, _SMALLEST_CORNER, _CORNER_GROWTH)
    branches = [functools.partial(solve_corner, corner) for corner in corners]
    return lax.switch(jnp.sum(jnp.array(corners) < step * block), branches, lower)


def _hiding_places(leading: Array, tolerance: Array) -> Array:
    """[places, outputs]: just past the last leader, at either end of the spectrum, and right on another leader."""
    edge = jnp.abs(leading[:, -1:]) + tolerance
    on_leaders = jnp.copysign(jnp.maximum(jnp.abs(leading[:, :-1]), edge), leading[:, :-1])
    return jnp.hstack([edge, -edge, on_leaders]).T


def log_risk(places: Array, values: Array, residuals: Array, below: Array, step: Array, width: int) -> Array:
    """Log of the chance that an eigenvalue at the worst of those `places` would still be unseen.

    The Lanczos recurrence confines the overlap of its eigenvector with the start block to an ellipsoid.
    That overlap is normal with variance 1 / width, so the chance is at most the ellipsoid's volume times
    the normal's peak. All arguments are relative to the top |eigenvalue|.
    """
    outputs, most_steps, block, _ = below.shape
    is_real = jnp.arange(most_steps * block) < step * block
    by_step = log_volume(below.reshape(-1, block, block)).reshape(outputs, most_steps)
    log_couplings = jnp.sum(by_step, axis=1, where=jnp.arange(most_steps) < step)
    identity = jnp.broadcast_to(jnp.eye(block, dtype=values.dtype), (outputs, block, block))

    def log_axes(place: Array) -> Array:
        # A narrower gap is only rounding.
        gaps = jnp.maximum(jnp.abs(place[:, None] - values), 4 * jnp.finfo(values.dtype).eps)
        stretched = jnp.concatenate([residuals / gaps[:, None], identity], axis=-1)
        return log_couplings - jnp.sum(jnp.log(gaps), axis=1, where=is_real) - log_volume(stretched)

    worst = lax.map(log_axes, places, batch_size=min(_PLACES_AT_ONCE, len(places))).max(0)
    return worst + block / 2 * math.log(width / 2) - math.lgamma(block / 2 + 1)
