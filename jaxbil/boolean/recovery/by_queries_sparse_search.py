"""Learn a DNF from a net that is right only on inputs with a few ones, as the paper's samplers leave it."""

import functools
import itertools
import math

import numpy as np

from jaxbil.boolean.formula import decided
from jaxbil.boolean.net_oracle import Oracle
from jaxbil.boolean.recovery.by_queries import LENIENT, WIDEST, acceptance
from jaxbil.boolean.samplers import with_ones

_MOST_SETS = 700_000
_MOST_TRIED = 2000
_PROBES = 64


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
            x = ones | (with_ones(rng, rng.integers(WIDEST, WIDEST + 3, _PROBES) - size, n) & (row == 0))
            if net(x).mean() > 0.9 and not decided(ones, signs).any():
                signs = np.vstack([signs, row], dtype=np.float32)
    return _without_accidents(net, rng, signs) if len(signs) else signs


def _without_accidents(net: Oracle, rng: np.random.Generator, signs: np.ndarray) -> np.ndarray:
    """Overlapping codes can add up to accept a set that is no clause: weakly, and not among more ones."""
    margins = net.logits(signs > 0)
    for index in np.flatnonzero(margins < 0.85 * np.median(margins))[::-1]:
        if acceptance(net, rng, signs[[index]], others := np.delete(signs, index, 0))[0] < LENIENT.held:
            signs = others
    return signs


@functools.lru_cache(maxsize=WIDEST)
def _sets(n: int, size: int) -> np.ndarray:
    sets = np.zeros((math.comb(n, size), n), bool)
    np.put_along_axis(sets, np.array(list(itertools.combinations(range(n), size))), True, 1)
    return sets
