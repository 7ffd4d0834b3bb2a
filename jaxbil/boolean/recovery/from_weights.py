"""Read a formula from the weights alone, as a DNF or as a CNF, and find the neurons behind each of its clauses."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxbil.boolean.formula import Formula, decided, from_signs, near_misses
from jaxbil.boolean.net import BooleanNet, Oracle
from jaxbil.boolean.recovery import FIRST_LOOK, MOST_FOUND
from jaxbil.boolean.recovery.clause_finding import (
    UNLIKELY,
    find_clauses,
    has_wide,
    stray_literals,
    vetoing_literals,
    with_wide_clauses,
)
from jaxbil.boolean.recovery.evidence import Evidence, ExpectedNet, against_the_others, clause_chances, explained_away

EVEN_DENSITY = 0.5

_SPARSE_DENSITIES = (0.25, 0.06)
_PROBED_DENSITIES = (0.25, 0.5, 0.75)
_CLEARLY_STRONGER = 1.3
_FIRM = 0.8  # the mean share of their height above the near misses that clauses keep against further literals

_SUPPORT_COLUMNS = ["clause", "logit", "near_miss_logit", "firing", "silenced", "share"]
_LISTED_SHARE = 0.8  # of all that neurons add to a clause
_MOST_ENUMERATED = 12  # free inputs. With more, as many rows are drawn at random


@dataclasses.dataclass(frozen=True)
class Reading:
    """The `clauses` as rows of signs. For a CNF, the `net` is negated and they are its DNF."""

    net: ExpectedNet
    kind: str
    clauses: np.ndarray
    density: float

    @property
    def formula(self) -> Formula:
        return from_signs(self.clauses, self.kind)

    @functools.cached_property
    def evidence(self) -> list[Evidence]:
        return against_the_others(self.net, self.clauses, self.density)

    @functools.cached_property
    def levels(self) -> np.ndarray:
        """[3, clauses]: the mean logit at each clause, at its best near miss, and in its worst case."""
        rows = [
            (*np.ravel(others.levels(clause[None])), others.worst_case(clause))
            for others, clause in zip(self.evidence, self.clauses, strict=True)
        ]
        return np.reshape(rows, (-1, 3)).T

    @functools.cached_property
    def probes(self) -> np.ndarray:
        """The chances of the inputs at each clause, at each near miss, and where no clause is decided."""
        nothing = np.zeros((1, self.net.n_inputs))
        no_clause = [explained_away(nothing, self.clauses, density) for density in _PROBED_DENSITIES]
        near = [
            others.chances(np.vstack([clause, near_misses(clause[None])[0]]))
            for others, clause in zip(self.evidence, self.clauses, strict=True)
        ]
        return np.vstack([*no_clause, *near])

    def contradictions(self, probes: np.ndarray) -> int:
        """At how many probes the net's mean logit has one sign, while the clauses are fairly sure of the other."""
        decided = 1 - np.prod(1 - clause_chances(probes, self.clauses), axis=1)
        return int(np.sum(np.where(self.net.logits(probes) > 0, decided < UNLIKELY, decided > 1 - UNLIKELY)))

    def is_firm(self) -> bool:
        """Whether every clause is true at its worst, and the net is false where none is decided."""
        if not len(self.clauses):
            return self.net.is_constant
        level, miss, worst = self.levels
        if self.contradictions(self.probes) or np.any(worst <= 0):
            return False
        return bool(np.sum(worst - miss) >= _FIRM * np.sum(level - miss))

    @functools.cached_property
    def unexplained(self) -> str:
        """What the weights show that the clauses do not account for, or an empty string."""
        return self.exception or ("" if self.is_firm() else "its weights bear out the formula only faintly")

    @functools.cached_property
    def exception(self) -> str:
        """Literals at which net and clauses disagree, in words, or an empty string."""
        for find, is_decided in ((stray_literals, True), (vetoing_literals, False)):
            if len(found := find(Evidence(self.net, self.clauses, self.density))):
                literals = from_signs([min(found, key=np.count_nonzero)])
                answer = "true" if is_decided == (self.kind == "dnf") else "false"
                return f"unlike the formula, its weights make it mostly {answer} at {literals}"
        return ""

    def widened(self) -> "Reading":
        return dataclasses.replace(self, clauses=with_wide_clauses(self.net, self.clauses, self.density))

    def strength(self) -> float:
        """It grows faster with the margins than with their number, so a few clear clauses beat many faint ones."""
        _, miss, worst = self.levels
        return float(np.sum(np.maximum(worst - miss, 0) ** 2) / np.sqrt(max(1, len(miss))))


def read_weights(model: BooleanNet, output: int | None) -> Reading:
    nets = {kind: ExpectedNet(Oracle(model, output, flipped=kind == "cnf")) for kind in ("dnf", "cnf")}

    def read(kind: str, density: float, most: int = FIRST_LOOK) -> Reading:
        return Reading(nets[kind], kind, find_clauses(nets[kind], density, most), density)

    even = [read(kind, EVEN_DENSITY) for kind in nets]
    best = _least_contradicted(even)
    if not (best.is_firm() or best.net.is_constant):
        rivals = [read(kind, density) for kind in nets for density in _uneven_densities(kind)]
        rival = max(rivals, key=Reading.strength)
        if rival.strength() > _CLEARLY_STRONGER * best.strength():
            best = rival
    if len(best.clauses) > FIRST_LOOK:
        best = read(best.kind, best.density, MOST_FOUND)
    if not best.unexplained:
        return best
    # A wide clause may be what made the right form, or the even density, look wrong.
    widened = [reading.widened() for reading in (best, *(other for other in even if other is not best))]
    if has_wide(widened[0].clauses) and not widened[0].exception:
        return widened[0]
    for reading in widened[1:]:
        if has_wide(reading.clauses) and not reading.exception and _least_contradicted([reading, best]) is reading:
            return reading
    return widened[0]


def clause_support(model: BooleanNet, formula: Formula, output: int | None, density: float | None) -> pd.DataFrame:
    """A row per clause. docs/boolean.md describes the columns. With no `density`, it takes the one that suits best."""
    is_cnf = formula.kind == "cnf"
    net = ExpectedNet(Oracle(model, output, flipped=is_cnf))
    signs = formula.signs(net.n_inputs)
    if density is None:
        densities = [EVEN_DENSITY, *_uneven_densities(formula.kind)]
        density = max(densities, key=lambda density: _borne_out(Reading(net, formula.kind, signs, density)))
    oracle = Oracle(model, output)
    closest = np.fmin if is_cnf else np.fmax
    rows = []
    for literals, clause, others in zip(formula.clauses, signs, against_the_others(net, signs, density), strict=True):
        if not literals:  # the formula is a constant
            continue
        misses = [_mean_logit(oracle, miss, others.known) for miss in near_misses(clause[None])[0]]
        added = _contributions(others, clause)
        neurons = _leading(added)
        rows.append(
            {
                "clause": str(Formula([literals], formula.kind)),
                "logit": _mean_logit(oracle, clause, signs[:0]),
                "near_miss_logit": closest.reduce(misses),
                "firing": [neuron for neuron in neurons if net.w2[neuron] > 0],
                "silenced": [neuron for neuron in neurons if net.w2[neuron] < 0],
                "share": added[neurons].sum() / added[added > 0].sum() if neurons else 0.0,
            }
        )
    return pd.DataFrame(rows, columns=_SUPPORT_COLUMNS)


def _uneven_densities(kind: str) -> list[float]:
    """A net that was trained on few ones shows its DNF only among such inputs. For a CNF it is few zeros."""
    return [density if kind == "dnf" else 1 - density for density in _SPARSE_DENSITIES]


def _least_contradicted(readings: Sequence[Reading]) -> Reading:
    """A reading in the wrong form can agree with itself, but not with the clauses of the right one."""
    probes = np.vstack([reading.probes for reading in readings])
    return min(readings, key=lambda reading: (reading.contradictions(probes), np.count_nonzero(reading.clauses)))


def _mean_logit(net: Oracle, fixed: np.ndarray, avoided: np.ndarray) -> float:
    """Over the inputs that hold the `fixed` literals and decide none of the `avoided` clauses. NaN if none is seen."""
    free = np.flatnonzero(fixed == 0)
    if len(free) <= _MOST_ENUMERATED:
        values = np.arange(2 ** len(free))[:, None] >> np.arange(len(free)) & 1
    else:
        values = np.random.default_rng(0).integers(0, 2, (2**_MOST_ENUMERATED, len(free)), bool)
    x = np.tile(fixed > 0, (len(values), 1))
    x[:, free] = values
    x = x[~decided(x, avoided).any(1)]
    return float(net.logits(x).mean(dtype=np.float64)) if len(x) else np.nan


def _borne_out(reading: Reading) -> int:
    """How many clauses are true on average, with near misses that are false."""
    level, miss, _ = reading.levels
    return int(np.sum((level > 0) & (miss < 0)))


def _contributions(others: Evidence, clause: np.ndarray) -> np.ndarray:
    """What each neuron adds to the mean logit at the clause, beyond the mean of its near misses."""
    at_clause = others.net.hidden(others.chances(clause[None]))[0]
    at_misses = others.net.hidden(others.chances(near_misses(clause[None])[0])).mean(0)
    return others.net.w2 * (at_clause - at_misses)


def _leading(contributions: np.ndarray) -> list[int]:
    """The fewest neurons that give most of the positive contributions, the largest first."""
    order = np.argsort(-contributions, kind="stable")
    gains = np.maximum(contributions[order], 0)
    before = np.cumsum(gains) - gains
    return order[before < _LISTED_SHARE * gains.sum()].tolist()
