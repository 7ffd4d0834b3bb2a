"""What a net's weights say for a clause, from its mean output over random inputs, which has a closed form.

The inputs are independent, and a row of `chances` gives each one's chance of being 1. Each neuron's sum over them
is taken as Gaussian, and the mean of a ReLU of a Gaussian has a formula. So no inputs are drawn and run.
"""

import dataclasses

import numpy as np
from scipy.special import expit, logit, ndtr

from jaxbil.boolean.formula import near_misses
from jaxbil.boolean.net import Oracle
from jaxbil.boolean.recovery import WIDEST

_AVOIDANCE = 20  # nats for deciding a known clause, which leaves each about 1% likely
_STEPS = 14
_DAMPING = 0.3
_SUREST_LOG_ODDS = 8
_TINY = 1e-12
_LEAST_SPREAD = 1e-100

_FURTHER_LITERALS = 2
_STEEPEST = 8  # variables tried for those, beside the variables of the other clauses
# A net with few neurons leaves some clauses below zero. One of full width still counts if it stands out:
_SHORTFALL = 1 / 2  # it is at most this share as far below zero as its best near miss,
_KEPT = 1 / 3  # and keeps this share of its height above that miss against further literals.


class ExpectedNet:
    """The output of a `flipped` net is negated, so that a CNF is read as the DNF of where the net is false.

    Attributes:
        is_constant: whether the neurons' ranges prove that the answer never changes.
    """

    def __init__(self, net: Oracle) -> None:
        net.require_shallow()
        self.w1 = net.w1.astype(np.float64)
        self.b1 = net.b1.astype(np.float64)
        w2 = net.w2.astype(np.float64)
        most_active = np.maximum(self.b1 + np.maximum(self.w1, 0).sum(1), 0)
        least_active = np.maximum(self.b1 + np.minimum(self.w1, 0).sum(1), 0)
        extremes = w2 * np.stack([least_active, most_active])
        lowest = net.b2 + extremes.min(0).sum()
        highest = net.b2 + extremes.max(0).sum()
        self.is_constant = bool(lowest > 0 or highest <= 0)
        shift = 0 if self.is_constant else _clearance(lowest, highest, _least_step(self.w1, w2, most_active))
        sign = -1 if net.flipped else 1
        self.w2 = sign * w2
        self.b2 = sign * (float(net.b2) + shift)
        self.n_inputs = net.n_inputs
        self._squares = self.w1**2

    def hidden(self, chances: np.ndarray) -> np.ndarray:
        """[rows, neurons]: each neuron's mean activation."""
        z, spread = self._standardised(chances)
        return spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))

    def logits(self, chances: np.ndarray) -> np.ndarray:
        return self.hidden(chances) @ self.w2 + self.b2

    def slopes(self, chances: np.ndarray) -> np.ndarray:
        """[rows, inputs]: about how much higher the mean logit is with an input at 1 than at 0."""
        z, _ = self._standardised(chances)
        return (ndtr(z) * self.w2) @ self.w1

    def _standardised(self, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each neuron's mean sum in standard deviations, and that deviation."""
        spread = np.sqrt((chances * (1 - chances)) @ self._squares.T) + _LEAST_SPREAD
        return (chances @ self.w1.T + self.b1) / spread, spread


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Mean logits over inputs of this `density` that decide none of the `known` clauses.

    A clause is true, and stays so whatever other literals are set, while its near misses are false. So its *margin*
    is how far its mean logit, with the most harmful further literals set, stands above that of its best near miss.
    """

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

    def margin(self, clause: np.ndarray) -> float:
        """Zero if it is no clause of the net."""
        level, miss = self.levels(clause[None])
        return float(self._margins(clause[None], level, miss, np.array([self.worst_case(clause)]))[0])

    def estimated_margins(self, clauses: np.ndarray) -> np.ndarray:
        """A quick and generous estimate of many margins, for which the slopes choose the further literals."""
        level, miss = self.levels(clauses)
        worst = level.copy()
        rows = np.flatnonzero(self._margins(clauses, level, miss, level))
        fixed = clauses[rows]
        chances = self.chances(fixed)
        for _ in range(_FURTHER_LITERALS):
            slopes = self.net.slopes(chances)
            harm = np.where(fixed == 0, slopes * (chances - (slopes < 0)), -np.inf)
            is_chosen = (harm.argmax(1)[:, None] == np.arange(harm.shape[1])) & (fixed == 0)
            fixed = fixed - np.sign(slopes) * is_chosen
            chances = self.chances(fixed)
            worst[rows] = np.minimum(worst[rows], self.net.logits(chances))
        return self._margins(clauses, level, miss, worst)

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

    def _margins(self, clauses: np.ndarray, level: np.ndarray, miss: np.ndarray, worst: np.ndarray) -> np.ndarray:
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


def with_literals(fixed: np.ndarray, background: np.ndarray | float) -> np.ndarray:
    """The chances of the `background`, but certain for the literals in each row of `fixed`."""
    return np.where(fixed == 0, background, fixed > 0)


def clause_chances(chances: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """[rows, clauses]: how likely each clause is to be decided."""
    chances = chances.clip(_TINY, 1 - _TINY)
    return np.exp(np.log(chances) @ (signs > 0).T + np.log1p(-chances) @ (signs < 0).T)


def explained_away(fixed: np.ndarray, known: np.ndarray, density: float) -> np.ndarray:
    """Chances that keep the literals in `fixed`, and stay near `density` elsewhere, but rarely decide a `known` clause.

    They are the mean-field approximation of inputs that pay a penalty for each known clause that they decide.
    """
    all_chances = with_literals(fixed, density)
    used = known.any(0)
    fixed = fixed[:, used]
    known = known[:, used]
    chances = all_chances[:, used]
    log_odds = np.full(chances.shape, logit(density))
    for _ in range(_STEPS if len(known) else 0):
        decided = clause_chances(chances, known)
        chances = chances.clip(_TINY, 1 - _TINY)
        slopes = decided @ (known > 0) / chances - decided @ (known < 0) / (1 - chances)
        target = np.clip(logit(density) - _AVOIDANCE * slopes, -_SUREST_LOG_ODDS, _SUREST_LOG_ODDS)
        log_odds += _DAMPING * (target - log_odds)
        chances = with_literals(fixed, expit(log_odds))
    all_chances[:, used] = chances
    return all_chances


def _least_step(w1: np.ndarray, w2: np.ndarray, most_active: np.ndarray) -> float:
    """About the least by which one neuron that comes on moves the logit."""
    steps = np.abs(w2) * np.minimum(np.where(w1 == 0, np.inf, np.abs(w1)).min(1), most_active)
    return float(steps[steps > 0].min(initial=np.inf))


def _clearance(lowest: float, highest: float, step: float) -> float:
    """A shift of the logits that puts zero half a step inside their range.

    A hand-built net such as `relu(a + b - 1)` says false with a logit of exactly zero. Any chance of true then lifts
    its mean above zero. The range of a trained net is far too wide for this to shift it.
    """
    gap = min(step, highest - lowest) / 2
    return min(0, -gap - lowest) + max(0, gap - highest)
