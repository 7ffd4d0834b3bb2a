"""The formula back from a trained net, and how far the two agree."""

import contextlib
import logging

import numpy as np
import pandas as pd

from jaxbil.analysis.boolean import covering
from jaxbil.analysis.boolean.code_reading import read_codes
from jaxbil.analysis.boolean.oracle import Oracle
from jaxbil.analysis.boolean.sparse_search import minimal_sets
from jaxbil.data.samplers import any_density, sample, with_ones
from jaxbil.errors import InputError, suggest
from jaxbil.logic.formula import Formula, as_formula, from_signs
from jaxbil.models.boolean_net import BooleanNet
from jaxbil.tensor.interaction import Interaction

_log = logging.getLogger(__name__)

_METHODS = ("search", "codes")
_FIRST_LOOK, _MOST_CLAUSES = 20, 128
_CHECKED = 2000
_GOOD, _SETTLED = 0.97, 0.99
_NEAR, _NEAR_SPARSE = "near the clauses, any density", "near the clauses, few ones"


class Recovered(Formula):
    """A formula with its `agreement` table."""

    def __init__(self, formula: Formula, agreement: pd.DataFrame) -> None:
        super().__init__(sorted(formula.clauses), formula.kind)
        self.agreement = agreement


def recover_formula(
    model: BooleanNet, *, output: int | None = None, method: str = "search", warn: bool = True
) -> Recovered:
    """The DNF or CNF that a net computes, with clauses of up to four literals, from the net alone.

    "search" asks the net about inputs of its own choosing; "codes" only reads the weights, and fails far more often.
    The result's `agreement` says on which inputs it matches the net, and with `warn` a poor match is logged.

    >>> recover_formula(BooleanNet.from_weights([[1, -1, 0], [0, 0, 1]], [0, 0], [[2, 2]], b2=[-1]))
    Formula.parse('(x0 & ~x1) | x2')
    """
    if method not in _METHODS:
        raise InputError(f"Unknown method {method!r}. {suggest(method, _METHODS)}")
    formula = _search(model, output) if method == "search" else read_codes(Oracle(model, output))
    table = agreement(model, formula, output=output)
    if warn and (poor := table[table["agreement"] < _GOOD]).size:
        places = "; ".join(f"{row.agreement:.0%} {row.inputs}" for row in poor.itertuples())
        _log.warning("The recovered formula agrees with the net on only these shares of inputs: %s.", places)
    return Recovered(formula, table)


def agreement(model: BooleanNet, formula: Formula | str, *, output: int | None = None) -> pd.DataFrame:
    """For several kinds of `inputs`: the `agreement` of net and formula, and the ones in an `example` against it."""
    net, formula, rng = Oracle(model, output), as_formula(formula), np.random.default_rng(1)
    few = with_ones(rng, rng.integers(0, 7, _CHECKED), net.n_inputs)
    kinds = {
        "uniform": rng.random(few.shape) < 0.5,
        "of any density": any_density(rng, *few.shape),
        "with up to six ones": few,
        "with up to six zeros": ~few,
    }
    # A wide clause is too rare for the kinds above, but shows in the inputs that its neurons like best.
    liked = net.w1[rng.integers(len(net.w1), size=_CHECKED)]
    strong = np.abs(liked) > rng.random((_CHECKED, 1)) * np.abs(liked).max(1, keepdims=True)
    kinds["that excite single neurons"] = np.where(strong, liked > 0, any_density(rng, *few.shape))
    formula.signs(net.n_inputs)  # refuses a formula of other variables, which the next lines would pass over
    for name, sampler in ((_NEAR, "general"), (_NEAR_SPARSE, "paper")):
        with contextlib.suppress(InputError):  # a constant formula has no clauses to be near
            kinds[name] = sample(formula, _CHECKED, n_inputs=net.n_inputs, sampler=sampler, seed=rng)[0]
    rows = []
    for name, x in kinds.items():
        wrong = x[net(x) != formula(x)]
        ones = np.flatnonzero(wrong[wrong.sum(1).argmin()]) if len(wrong) else None
        example = "" if ones is None else " ".join(f"x{variable}" for variable in ones) or "all zero"
        rows.append({"inputs": name, "agreement": 1 - len(wrong) / len(x), "example": example})
    return pd.DataFrame(rows)


def interaction_pairs(form: Interaction, output: int = 0) -> Formula:
    """The pairwise ANDs that a bilinear net computes: its off-diagonal entries above a quarter of the largest.

    >>> interaction_pairs(Interaction([[1, 0, 0]], [[0, 0.1, 1]], [[1]]))
    Formula.parse('x0 & x2')
    """
    if not isinstance(form, Interaction):
        raise InputError(f"Expected an Interaction; got {type(form).__name__}. Pass model.interaction().")
    upper = np.triu(form.select(output).matrices()[0], 1)
    return Formula([(first, True), (second, True)] for first, second in np.argwhere(upper > upper.max() / 4))


def _search(model: BooleanNet, output: int | None) -> Formula:
    rng = np.random.default_rng(0)
    # A CNF is a DNF of where the net is false.
    nets = {"dnf": Oracle(model, output), "cnf": Oracle(model, output, flipped=True)}
    looks = {kind: covering.cover(net, rng, _FIRST_LOOK) for kind, net in nets.items()}

    def score(formula: Formula, *kinds: str) -> float:
        scores = agreement(model, formula, output=output).set_index("inputs")["agreement"]
        # A constant has no clauses to be near, and is right only if the net is never seen to differ.
        return min(scores.get(kind, float(scores.min() == 1)) for kind in kinds)

    found = []
    for kind in sorted(looks, key=lambda kind: looks[kind][1] + 1e-4 * np.abs(looks[kind][0]).sum()):
        formula = from_signs(covering.refine(nets[kind], rng, looks[kind][0], _MOST_CLAUSES), kind)
        found.append((score(formula, "of any density", _NEAR), formula))
        if found[-1][0] >= _SETTLED:
            return formula
    if (signs := minimal_sets(nets["dnf"], rng, _MOST_CLAUSES)) is not None:
        found.append((score(from_signs(signs), _NEAR_SPARSE), from_signs(signs)))
    return max(found, key=lambda entry: entry[0])[1]
