"""What a net's weights say for a clause, once other clauses are explained away. Clauses are rows of signs.

A clause is true, and stays so whatever other literals are set, while its near misses are false. So its *lead* is
how far its mean logit, with the most harmful further literals set, stands above that of its best near miss.
"""

import dataclasses

import numpy as np

from jaxbil.boolean.formula import near_misses
from jaxbil.boolean.recovery.by_queries import WIDEST
from jaxbil.boolean.recovery.evidence import ExpectedNet, explained_away

_FURTHER_LITERALS = 2
_STEEPEST = 8  # variables tried for those, beside the variables of the other clauses
# A net with little room leaves some clauses below zero. One of full width still counts if it stands out:
_SHORTFALL = 1 / 2  # it is at most this share as far below zero as its best near miss,
_KEPT = 1 / 3  # and keeps this share of its height above that miss against further literals.


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Mean logits over inputs of this `density` that decide none of the `known` clauses."""

    net: ExpectedNet
    known: np.ndarray
    density: float

    def chances(self, fixed: np.ndarray) -> np.ndarray:
        return explained_away(fixed, self.known, self.density)

    def logits(self, fixed: np.ndarray) -> np.ndarray:
        return self.net.logits(self.chances(fixed))

    def levels(self, clauses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean logit at each clause, and at the best of its near misses."""
        misses, owners = near_misses(clauses)
        best_miss = np.full(len(clauses), -np.inf)
        np.maximum.at(best_miss, owners, self.logits(misses))
        return self.logits(clauses), best_miss

    def lead(self, clause: np.ndarray) -> float:
        """Zero if it is no clause of the net."""
        level, miss = self.levels(clause[None])
        return float(self._leads(clause[None], level, miss, np.array([self.worst_case(clause)]))[0])

    def hoped_leads(self, clauses: np.ndarray) -> np.ndarray:
        """A quick and generous estimate of many leads, for which the slopes choose the further literals."""
        level, miss = self.levels(clauses)
        worst = level.copy()
        rows = np.flatnonzero(self._leads(clauses, level, miss, level))
        fixed = clauses[rows]
        chances = self.chances(fixed)
        for _ in range(_FURTHER_LITERALS):
            slopes = self.net.slopes(chances)
            harm = np.where(fixed == 0, slopes * (chances - (slopes < 0)), -np.inf)
            is_chosen = (harm.argmax(1)[:, None] == np.arange(harm.shape[1])) & (fixed == 0)
            fixed = fixed - np.sign(slopes) * is_chosen
            chances = self.chances(fixed)
            worst[rows] = np.minimum(worst[rows], self.net.logits(chances))
        return self._leads(clauses, level, miss, worst)

    def worst_case(self, clause: np.ndarray) -> float:
        """The lowest mean logit with further literals set, one after another."""
        worst = self.logits(clause[None])[0]
        fixed = clause
        for _ in range(min(_FURTHER_LITERALS, np.sum(clause == 0))):
            extended = self._extended(fixed)
            logits = self.logits(extended)
            fixed = extended[logits.argmin()]
            worst = min(worst, logits.min())
        return float(worst)

    def _leads(self, clauses: np.ndarray, level: np.ndarray, miss: np.ndarray, worst: np.ndarray) -> np.ndarray:
        # Among sparse inputs, overlapping codes add up to sets that are nearly true and yet no clauses.
        shortfall = _SHORTFALL * 4 * self.density * (1 - self.density)
        is_full = np.count_nonzero(clauses, axis=1) == WIDEST
        stands_out = (miss < 0) & (level > shortfall * miss) & (worst - miss > _KEPT * (level - miss))
        return np.where((worst > 0) | (is_full & stands_out), np.maximum(worst - miss, 0), 0)

    def _extended(self, fixed: np.ndarray) -> np.ndarray:
        """`fixed` with each literal added that could matter."""
        slopes = np.abs(self.net.slopes(self.chances(fixed[None]))[0])
        steepest = np.argsort(np.where(fixed == 0, -slopes, np.inf))[:_STEEPEST]
        variables = np.union1d(steepest, np.flatnonzero(self.known.any(0)))
        variables = variables[fixed[variables] == 0]
        literals = variables[:, None] == np.arange(len(fixed))
        return np.vstack([fixed + literals, fixed - literals])


def against_the_others(net: ExpectedNet, clauses: np.ndarray, density: float) -> list[Evidence]:
    """For each clause, the evidence with all the others explained away."""
    return [Evidence(net, np.delete(clauses, index, 0), density) for index in range(len(clauses))]
