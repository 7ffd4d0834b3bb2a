"""The formula back from a trained net, be it shallow, deep or bilinear, and how far the two agree."""

import contextlib
import functools
import itertools
import logging
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from jaxbil.boolean.codes import column_correlations, correlated_pairs
from jaxbil.boolean.formula import Formula, as_formula, from_signs
from jaxbil.boolean.net import BooleanNet, Oracle
from jaxbil.boolean.recovery import FIRST_LOOK, MOST_FOUND, WIDEST, by_queries
from jaxbil.boolean.recovery.clause_finding import has_wide, with_wide_clauses
from jaxbil.boolean.recovery.evidence import ExpectedNet
from jaxbil.boolean.recovery.from_codes import read_codes
from jaxbil.boolean.recovery.from_weights import EVEN_DENSITY, Reading, clause_support, read_weights
from jaxbil.boolean.samplers import any_density, sample, with_ones
from jaxbil.errors import InputError, suggest
from jaxbil.tensor.interaction import Interaction

_log = logging.getLogger(__name__)

_METHODS = ("search", "weights", "codes")
_CHECKED = 2000
_GOOD, _SETTLED = 0.97, 0.99
# Between these agreements a strict search is tried too. It also fits the net's own mistakes, so it must do far better.
_CLOSE = 0.9
_EXACT = 0.998
_FEWER_ERRORS = 5
_NEAR, _NEAR_SPARSE = "near the clauses, any density", "near the clauses, few ones"

_SAME_COLUMN = 0.99  # a correlation
_UNUSED_COLUMN = 0.05  # of the longest


class Recovered(Formula):
    """A formula that was read from a net. Its two tables are computed when they are first asked for.

    If part of the net is `unexplained`, its text ends in a comment that says so, which `Formula.parse` skips.
    """

    def __init__(self, formula: Formula, model: BooleanNet, output: int | None, reading: Reading | None = None) -> None:
        super().__init__(sorted(formula.clauses), formula.kind)
        self._model = BooleanNet({name: np.array(weight) for name, weight in model.weights().items()})
        self._output = output
        self._reading = reading

    @property
    def formula(self) -> Formula:
        """The same clauses, as a plain `Formula`."""
        return Formula(self.clauses, self.kind)

    @functools.cached_property
    def unexplained(self) -> str:
        """Where net and formula were seen to part, or an empty string. The method "weights" runs no input for it."""
        if self._reading is not None:
            return self._reading.unexplained
        worst = self.agreement.loc[self.agreement["agreement"].idxmin()]
        if worst["agreement"] == 1:
            return ""
        return f"it differs from the formula on {100 - 100 * worst['agreement']:.3g}% of inputs ({worst['inputs']})"

    @functools.cached_property
    def agreement(self) -> pd.DataFrame:
        """How often formula and net agree, by kind of input. This runs the net."""
        return agreement(self._model, self.formula, output=self._output)

    @functools.cached_property
    def support(self) -> pd.DataFrame:
        """For each clause, the net's mean logit there and the neurons that produce it. The logits run the net."""
        density = None if self._reading is None else self._reading.density
        return clause_support(self._model, self, self._output, density)

    def __str__(self) -> str:
        return f"{self.formula}{self._comment()}"

    def __repr__(self) -> str:
        return f"{self.formula!r}{self._comment()}"

    def _comment(self) -> str:
        return self.unexplained and f"  # Part of the net is unexplained: {self.unexplained}."


def recover_formula(
    model: BooleanNet, *, output: int | None = None, method: str = "search", warn: bool = True
) -> Recovered:
    """The DNF or CNF that a net computes, from the net alone.

    "search" asks the net about inputs of its own choosing, and "weights" runs it on none. "codes" reads only the
    ties between columns, and fails far more often. A clause of over four literals is found only where the
    weights show it. The result says what it leaves `unexplained`, and with `warn` a doubtful one is also logged.

    >>> net = BooleanNet.from_weights([[1, -1, 0], [0, 0, 1]], [0, 0], [[2, 2]], b2=[-1])
    >>> recover_formula(net)
    Formula.parse('(x0 & ~x1) | x2')
    >>> recover_formula(net, method="weights").support[["clause", "firing"]].to_numpy().tolist()
    [['x0 & ~x1', [0]], ['x2', [1]]]
    """
    if method not in _METHODS:
        raise InputError(f"Unknown method {method!r}. {suggest(method, _METHODS)}")
    if method == "weights":
        reading = read_weights(model, output)
        found = Recovered(reading.formula, model, output, reading)
        if warn and found.unexplained:
            _log.warning("Part of the net is unexplained: %s. The result's `agreement` checks it.", found.unexplained)
        return found

    if method == "search":
        found = _widened(Recovered(_search(model, output), model, output), model, output)
    else:
        found = Recovered(read_codes(Oracle(model, output)), model, output)
    if warn and (poor := found.agreement[found.agreement["agreement"] < _GOOD]).size:
        places = "; ".join(f"{row.agreement:.0%} {row.inputs}" for row in poor.itertuples())
        _log.warning("The recovered formula agrees with the net on only these shares of inputs: %s.", places)
    return found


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


class Cascade(NamedTuple):
    """`features` are ANDs of the inputs. In `formula`, and for `upper`, variable i is `features[i]`.

    `formula.unexplained` concerns the whole net, while the formula's two tables concern `upper`.
    """

    features: list[Formula]
    formula: Recovered
    upper: BooleanNet


def cascade(model: BooleanNet, *, output: int | None = None) -> Cascade:
    """Cascading disentanglement: the first layer's features, the second layer rewritten over them, and its formula.

    Variables whose columns look alike make a feature, so features must not share variables. A feature's code is
    the step in the first layer's activations when it turns on; the codes are the paper's D*, and `w @ D*` its C.
    """
    net = Oracle(model, output)
    if net.middle is None:
        raise InputError("cascade reads a net with two hidden layers. For one, call recover_formula.")
    weight, bias = net.middle
    base = net.hidden(np.zeros(net.n_inputs))
    features, codes, rest = [], [], base
    for variables in _groups(net.w1 * np.linalg.norm(weight * net.w2[:, None], axis=0)[:, None]):
        patterns = np.array(list(itertools.product((True, False), repeat=len(variables))))
        x = np.zeros((len(patterns), net.n_inputs))
        x[:, variables] = patterns
        h = net.hidden(x)
        # An AND has one pattern that the next layer sees as unlike all the others.
        on = np.linalg.norm((h - h.mean(0)) @ weight.T, axis=1).round(6).argmax()
        off = np.delete(h, on, 0).mean(0)
        features.append(Formula([zip(variables, patterns[on], strict=True)]))
        codes.append(h[on] - off)
        rest = rest + off - base
    if not features:
        raise InputError("The first layer ignores its inputs, so it has no features.")
    upper = BooleanNet.from_weights(weight @ np.transpose(codes), bias + weight @ rest, net.w2, net.b2)
    formula = recover_formula(upper, warn=False)
    # `upper` only approximates the second layer, so a formula that suits it may still not suit the net.
    x = any_density(np.random.default_rng(0), _CHECKED, net.n_inputs)
    if errors := np.mean(formula(np.column_stack([feature(x) for feature in features])) != net(x)):
        formula.unexplained = f"it differs from the formula of these features on {100 * errors:.3g}% of inputs"
    return Cascade(features, formula, upper)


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
    looks = {kind: by_queries.cover(net, rng, FIRST_LOOK) for kind, net in nets.items()}

    def score(formula: Formula, *kinds: str) -> float:
        scores = agreement(model, formula, output=output).set_index("inputs")["agreement"]
        # A constant has no clauses to be near, and is right only if the net is never seen to differ.
        return min(scores.get(kind, float(scores.min() == 1)) for kind in kinds)

    found = []
    for kind in sorted(looks, key=lambda kind: looks[kind][1] + 1e-4 * np.abs(looks[kind][0]).sum()):
        formula = from_signs(by_queries.refine(nets[kind], rng, looks[kind][0], MOST_FOUND), kind)
        agreed = score(formula, "of any density", _NEAR)
        if _CLOSE < agreed < _EXACT:
            strict = _strict_formula(nets[kind], rng, kind)
            if (strictly_agreed := score(strict, "of any density", _NEAR)) >= 1 - (1 - agreed) / _FEWER_ERRORS:
                formula = strict
                agreed = strictly_agreed
        if agreed >= _SETTLED:
            return formula
        found.append((agreed, formula))
    if (signs := by_queries.minimal_sets(nets["dnf"], rng, MOST_FOUND)) is not None:
        found.append((score(from_signs(signs), _NEAR_SPARSE), from_signs(signs)))
    return max(found, key=lambda entry: entry[0])[1]


def _widened(found: Recovered, model: BooleanNet, output: int | None) -> Recovered:
    """With the wide clauses that the weights show, if the net's answers then bear the formula out far better."""
    for start in (found, Formula([], "dnf"), Formula([], "cnf")):  # parts of a wide clause can hide it
        net = Oracle(model, output, flipped=start.kind == "cnf")
        if not found.unexplained or net.middle is not None:
            break
        clauses = with_wide_clauses(ExpectedNet(net), start.signs(net.n_inputs).astype(np.float64), EVEN_DENSITY)
        if has_wide(clauses):
            wider = Recovered(from_signs(clauses, start.kind), model, output)
            errors, its_errors = (1 - each.agreement["agreement"].min() for each in (found, wider))
            found = wider if its_errors <= errors / _FEWER_ERRORS else found
    return found


def _strict_formula(net: Oracle, rng: np.random.Generator, kind: str) -> Formula:
    signs, _ = by_queries.cover(net, rng, FIRST_LOOK, by_queries.STRICT)
    return from_signs(by_queries.refine(net, rng, signs, FIRST_LOOK, by_queries.STRICT), kind)


def _groups(w1: np.ndarray) -> list[np.ndarray]:
    """Variables that are each other's best partners, or have all but the same column."""
    sizes = np.linalg.norm(w1, axis=0)
    used = np.flatnonzero(sizes > _UNUSED_COLUMN * sizes.max())
    correlations, partners = column_correlations(np.abs(w1[:, used])), np.eye(len(used), dtype=bool)
    if len(used):
        partners = partners[correlated_pairs(w1[:, used])]
    count, labels = connected_components(
        (correlations > _SAME_COLUMN) | (partners & partners.T & (correlations > 0)), directed=False
    )
    return [used[labels == label][:WIDEST] for label in range(count)]
