"""Read a formula from the codes alone, without running the net on any input."""

import numpy as np
from scipy import stats

from jaxbil.boolean.formula import Formula, from_signs
from jaxbil.boolean.net import Oracle
from jaxbil.boolean.recovery import WIDEST

_DENSITY = 0.4
_WEAKEST, _NOISE = 0.12, 0.05  # a tie counts above these shares of the strongest, and of the largest of either sign
_SINGLE = 0.25
_MOST = 20_000


def read_codes(net: Oracle) -> Formula:
    """Clauses as cliques of literals that the rows tie together.

    Two literals of a clause have like signs in its positive witnesses and unlike signs in the negative ones, so
    both add to `w1.T @ diag(w2) @ w1`. A row counts as far as it is near its ReLU's kink.
    """
    net.require_shallow()
    w1 = net.w1.astype(np.float64)
    spread = np.maximum(np.linalg.norm(w1, axis=1) * (_DENSITY * (1 - _DENSITY)) ** 0.5, 1e-300)
    level = (_DENSITY * w1.sum(1) + net.b1) / spread
    ties = (w1.T * (net.w2 * stats.norm.pdf(level) / spread)) @ w1
    slopes = (net.w2 * stats.norm.cdf(level)) @ w1
    # Each variable stands for the literal that raises the output, so one of both signs is read with one only.
    signs, sizes = np.sign(slopes), np.abs(slopes)
    ties *= np.outer(signs, signs) * (1 - np.eye(len(ties)))
    readings = []
    for kind, polarity in (("dnf", 1), ("cnf", -1)):
        clauses = _cliques(polarity * ties)
        tied = np.any(clauses, axis=0) if clauses else np.zeros(len(ties), bool)
        singles = np.eye(len(ties))[~tied & (sizes > _SINGLE * sizes.max())]
        readings.append(from_signs((polarity * signs * members for members in (*clauses, *singles)), kind))
    # Read in the wrong form, every pair of literals from different clauses looks tied, or else none does.
    return min(readings, key=lambda f: (all(len(clause) == 1 for clause in f.clauses), sum(map(len, f.clauses))))


def _cliques(ties: np.ndarray) -> list[np.ndarray]:
    """Masks of up to four variables, all tied to each other, that between them explain the ties."""
    edges = ties > max(_WEAKEST * ties.max(), _NOISE * np.abs(ties).max())
    level: list[tuple] = [(variable,) for variable in range(len(ties))]
    candidates = []
    for _ in range(WIDEST - 1):
        level = [(*old, new) for old in level for new in np.flatnonzero(edges[list(old)].all(0)) if new > old[-1]][
            :_MOST
        ]
        candidates += level
    masks = np.zeros((len(candidates), len(ties)))
    for mask, clique in zip(masks, candidates, strict=True):
        mask[list(clique)] = 1
    masks = masks[::-1]  # the widest first, to win a draw
    unexplained, chosen = ties * edges, []
    while len(masks) and (gains := np.sum(masks @ unexplained * masks, 1)).max() > 0:
        chosen.append(masks[gains.argmax()])
        unexplained[np.outer(chosen[-1], chosen[-1]) > 0] = 0
    # A clique made only of other clauses' ties is an accident.
    for index in range(len(chosen)):
        others = sum(np.outer(mask, mask) for place, mask in enumerate(chosen) if place != index)
        chosen[index] = chosen[index] * np.any(np.triu(np.outer(chosen[index], chosen[index]), 1) > others)
    return [mask for mask in chosen if mask.any()]
