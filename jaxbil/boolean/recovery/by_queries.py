"""Learn a DNF from a net's answers.

`cover` and `refine` ask about inputs of every density. `minimal_sets` is for a net that is right only on inputs with a
few ones, as the paper's samplers leave it.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxbil.boolean.formula import decided, near_misses
from jaxbil.boolean.net import Oracle
from jaxbil.boolean.recovery import WIDEST
from jaxbil.boolean.samplers import any_density, avoiding, with_ones

_POOL = 8192
_BEAM = 48
_LEAST_GAIN = 4
_PROBES = 128
# A literal is needed if the net refuses this share of the inputs without it, and those are nearly all its refusals.
_NEEDED = 0.4
_NEARLY_ALL = 0.9
_LEAST_REFUSALS = 16
_ROUNDS = 4
_WALKS = 16

# For `minimal_sets`:
_MOST_SETS = 700_000
_MOST_TRIED = 2000
_SPARSE_PROBES = 64


class Tolerance(NamedTuple):
    """How far the net may depart from its formula."""

    mistake: int  # how many newly covered inputs one wrongly covered input cancels
    held: float  # the share of a clause's inputs that the net must accept
    needless: float  # the share of accepted near misses at which a literal is dropped


_LENIENT = Tolerance(4, 0.55, 0.75)
# Where many clauses overlap, a false one can be true on nine inputs in ten. Only an accurate net can show that.
STRICT = Tolerance(100, 0.95, 0.98)


def cover(
    net: Oracle, rng: np.random.Generator, most: int, tolerance: Tolerance = _LENIENT
) -> tuple[np.ndarray, float]:
    """One greedy pass, and the share of the pool that it gets wrong."""
    x = _balanced(net, rng)
    y = net(x)
    signs = _greedy(x, y, np.zeros((0, net.n_inputs), np.float32), most, tolerance)
    return signs, float(np.mean(decided(x, signs).any(1) != y))


def refine(
    net: Oracle, rng: np.random.Generator, signs: np.ndarray, most: int, tolerance: Tolerance = _LENIENT
) -> np.ndarray:
    """Check each clause where it alone decides, then look for more where none does."""
    signs = _checked(net, rng, signs, tolerance)
    for _ in range(_ROUNDS):
        x = avoiding(rng, signs, np.zeros((_POOL, net.n_inputs), np.float32))
        grown = _checked(net, rng, _greedy(x, net(x), signs, most, tolerance), tolerance)
        if {row.tobytes() for row in grown} == {row.tobytes() for row in signs}:
            break
        signs = grown
    return signs


def minimal_sets(net: Oracle, rng: np.random.Generator, most: int) -> np.ndarray | None:
    """The smallest sets of ones that the net accepts, also among a few more ones. None if there are too many."""
    n = net.n_inputs
    if n < 8 or math.comb(n, WIDEST) > _MOST_SETS:
        return None
    signs, tried = np.zeros((0, n), np.float32), 0
    for size in range(1, WIDEST + 1):
        sets = _sets(n, size)
        for ones in sets[net(sets) & ~decided(sets, signs).any(1)]:
            if (tried := tried + 1) > _MOST_TRIED or len(signs) > most:
                return None
            # A variable that switches the net off by itself is a negated literal.
            blockers = ~net(ones | np.eye(n, dtype=bool))
            row = ones.astype(np.float32) - (blockers if blockers.sum() <= WIDEST - size else 0)
            x = ones | (with_ones(rng, rng.integers(WIDEST, WIDEST + 3, _SPARSE_PROBES) - size, n) & (row == 0))
            if net(x).mean() > 0.9 and not decided(ones, signs).any():
                signs = np.vstack([signs, row], dtype=np.float32)
    return _without_accidents(net, rng, signs) if len(signs) else signs


def _balanced(net: Oracle, rng: np.random.Generator) -> np.ndarray:
    """Inputs of every density, with more of a rare answer found among the neighbours of those that have it."""
    x = any_density(rng, 4 * _POOL, net.n_inputs)
    y = net(x)
    rare = y.mean() < 0.5
    scarce, common = x[y == rare][: _POOL // 2], x[y != rare][: _POOL // 2]
    for _ in range(_WALKS if 0 < len(scarce) < _POOL // 2 else 0):
        start = scarce[np.arange(_POOL // 2) % len(scarce)]
        moved = start ^ (rng.random(start.shape, np.float32) < 0.1)
        stays = net(moved) == rare
        scarce = np.where(stays[:, None], moved, start)
        common = np.vstack([moved[~stays][: _POOL // 4 // _WALKS], common])[: _POOL // 2]
    return np.vstack([scarce, common])


def _acceptance(net: Oracle, rng: np.random.Generator, fixed: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row of `fixed`, the share of its inputs that the net accepts where none of `others` decides.

    NaN if one of them always does.
    """
    x = avoiding(rng, others, fixed.repeat(_PROBES, 0))
    alone = ~decided(x, others).any(1).reshape(-1, _PROBES)
    return (net(x).reshape(-1, _PROBES) & alone).sum(1) / np.where(alone.any(1), alone.sum(1), np.nan)


def _greedy(x: np.ndarray, y: np.ndarray, signs: np.ndarray, most: int, tolerance: Tolerance) -> np.ndarray:
    literals = np.hstack([x, ~x])
    refused = _bits(literals[~y])
    while len(signs) < most:
        uncovered = literals[y & ~decided(x, signs).any(1)]
        if len(uncovered) < _LEAST_GAIN:
            break
        best = _best_clause(_bits(uncovered), len(uncovered), refused, np.sum(~y), tolerance.mistake)
        if best is None:
            break
        row = np.zeros(literals.shape[1], np.float32)
        row[best] = 1
        signs = np.vstack([signs, np.subtract(*np.split(row, 2))])
    return signs


def _best_clause(
    accepted: np.ndarray, n_accepted: int, refused: np.ndarray, n_refused: int, mistake: int
) -> list[int] | None:
    """Beam search for the literals of most gain. Sets of inputs are bit masks, so a count is a popcount."""
    if not n_refused:
        return []
    best, most_gain = None, _LEAST_GAIN - 1
    beam, rate = np.zeros((1, 0), int), n_accepted / (n_accepted + n_refused)
    for _ in range(WIDEST):
        good, bad = (
            np.bitwise_count(np.bitwise_and.reduce(bits[beam], axis=1)[:, None] & bits).sum(-1, dtype=np.int32)
            for bits in (accepted, refused)
        )
        np.put_along_axis(good, beam, 0, 1)
        gain = good - mistake * bad
        parent, literal = np.unravel_index(gain.argmax(), gain.shape)
        if gain[parent, literal] > most_gain:
            best, most_gain = [*beam[parent], literal], gain[parent, literal]
        surprise = (good - rate * (good + bad)) / np.sqrt(good + bad + 1)
        parents, added = np.unravel_index(np.argsort(-surprise, axis=None)[: WIDEST * _BEAM], gain.shape)
        grown = np.sort(np.column_stack([beam[parents], added]))
        beam = grown[np.sort(np.unique(grown, axis=0, return_index=True)[1])[:_BEAM]]
    return best


def _bits(rows: np.ndarray) -> np.ndarray:
    """[literals, words]: for each literal, the rows in which it holds."""
    return np.ascontiguousarray(np.packbits(np.pad(rows, ((0, -len(rows) % 64), (0, 0))), axis=0).T).view(np.uint64)


def _checked(net: Oracle, rng: np.random.Generator, signs: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Give each clause the literals that the net needs and no others, and drop those that it does not hold to."""
    for index in reversed(range(len(signs))):  # the last found are the least sure
        others = np.delete(signs, index, 0)
        clause, accepted = _shortened(net, rng, _completed(net, rng, signs[index], others), others, tolerance)
        signs = np.insert(others, index, clause, 0) if accepted > tolerance.held else others
    return signs


def _completed(net: Oracle, rng: np.random.Generator, clause: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The clause with the literals that it lacks.

    Three literals of a clause are accepted half of the time, and more often while a clause that overlaps them is
    still unknown. That can pass for a whole clause, but the refusals then all have one literal in common.
    """
    clause = clause.copy()
    for _ in range(WIDEST - np.count_nonzero(clause)):
        x = avoiding(rng, others, np.tile(clause, (4 * _PROBES, 1)))
        x = x[~decided(x, others).any(1)]
        refused = ~net(x)
        literals = np.hstack([x, ~x])
        failing = (~literals).sum(0)
        refused_where_failing = (~literals[refused]).sum(0)
        is_needed = (refused_where_failing > _NEEDED * failing) & (refused_where_failing >= _LEAST_REFUSALS)
        is_needed &= refused_where_failing > _NEARLY_ALL * refused.sum()
        is_needed &= failing < len(x)  # not the opposite of one that it has
        if not is_needed.any():
            break
        is_negated, variable = divmod(np.argmin(np.where(is_needed, failing, len(x) + 1)), net.n_inputs)
        clause[variable] = -1 if is_negated else 1
    return clause


def _shortened(
    net: Oracle, rng: np.random.Generator, clause: np.ndarray, others: np.ndarray, tolerance: Tolerance
) -> tuple[np.ndarray, float]:
    """The clause without its needless literals, and the share of its inputs that the net accepts."""
    clause = clause.copy()
    while True:
        variables = np.flatnonzero(clause)
        turned, _ = near_misses(clause[None])
        accepted, *misses = _acceptance(net, rng, np.vstack([clause, turned]), others)
        # A near miss that other clauses always cover shows the literal to be needless too.
        needless = np.nan_to_num(misses, nan=1)
        if not accepted > tolerance.held or needless.max(initial=0) <= tolerance.needless:
            return clause, accepted
        clause[variables[needless.argmax()]] = 0


def _without_accidents(net: Oracle, rng: np.random.Generator, signs: np.ndarray) -> np.ndarray:
    """Overlapping codes can add up to accept a set that is no clause: weakly, and not among more ones."""
    margins = net.logits(signs > 0)
    for index in np.flatnonzero(margins < 0.85 * np.median(margins))[::-1]:
        if _acceptance(net, rng, signs[[index]], others := np.delete(signs, index, 0))[0] < _LENIENT.held:
            signs = others
    return signs


@functools.lru_cache(maxsize=WIDEST)
def _sets(n: int, size: int) -> np.ndarray:
    sets = np.zeros((math.comb(n, size), n), bool)
    np.put_along_axis(sets, np.array(list(itertools.combinations(range(n), size))), True, 1)
    return sets
