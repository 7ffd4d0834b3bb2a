"""The neurons behind each clause of a formula, from the weights alone, and the net's measured logits there."""

import numpy as np
import pandas as pd

from jaxbil.boolean.formula import Formula, decided, near_misses
from jaxbil.boolean.net import BooleanNet
from jaxbil.boolean.net_oracle import Oracle
from jaxbil.boolean.recovery.evidence import ExpectedNet
from jaxbil.boolean.recovery.evidence_evidence import Evidence, against_the_others
from jaxbil.boolean.recovery.from_weights import EVEN_DENSITY, Reading, uneven_densities

_COLUMNS = ["clause", "logit", "near_miss_logit", "firing", "silenced", "share"]
_LISTED_SHARE = 0.8  # of all that neurons add to a clause
_MOST_ENUMERATED = 12  # free inputs. With more, as many rows are drawn at random


def clause_support(model: BooleanNet, formula: Formula, output: int | None, density: float | None) -> pd.DataFrame:
    """A row per clause. docs/boolean.md describes the columns. With no `density`, it takes the one that suits best."""
    is_cnf = formula.kind == "cnf"
    net = ExpectedNet(Oracle(model, output, flipped=is_cnf))
    signs = formula.signs(net.n_inputs)
    if density is None:
        densities = [EVEN_DENSITY, *uneven_densities(formula.kind)]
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
    return pd.DataFrame(rows, columns=_COLUMNS)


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
