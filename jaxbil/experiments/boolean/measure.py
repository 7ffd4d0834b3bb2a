"""What is measured on one trained net."""

import math
from typing import Any

import numpy as np

from jaxbil.analysis.boolean import codes
from jaxbil.analysis.boolean.cascade import cascade
from jaxbil.analysis.boolean.consecutive import decoder_statistics
from jaxbil.analysis.boolean.oracle import Oracle
from jaxbil.analysis.boolean.recovery import interaction_pairs, recover_formula
from jaxbil.experiments.boolean.problems import Problem
from jaxbil.logic.formula import Formula
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.models.boolean_net import BooleanNet

TEST_EXAMPLES = 2000
Row = dict[str, Any]


def answers(model: BooleanNet | BilinearMLP, x: np.ndarray) -> np.ndarray:
    if isinstance(model, BilinearMLP):
        return np.asarray(model(x)) > 0
    return np.column_stack([Oracle(model, output)(x) for output in range(len(model.weights()["w2"]))])


def measure(model: BooleanNet | BilinearMLP, problem: Problem, family: str, recover: bool) -> Row:
    """With several outputs, accuracy needs all of them right, and the rest is of the first."""
    formula, (x, y) = problem.formulas[0], problem.draw("test", TEST_EXAMPLES)
    row: Row = {"accuracy": (answers(model, x) == y).all(1).mean(), "formula": str(formula)}
    if isinstance(model, BilinearMLP):
        pairs = interaction_pairs(model.interaction())
        return {**row, **_scored(pairs, formula)}
    net = Oracle(model, 0)
    if recover:
        found = recover_formula(model, output=0, warn=False)
        row.update(_scored(found, formula), agreement=found.agreement["agreement"].min())
    if net.middle is not None:
        return {**row, **(_cascade(model, problem, x) if problem.features else {})}
    if recover:
        row.update(
            {
                f"{key}_from_codes": v
                for key, v in _scored(recover_formula(model, output=0, method="codes", warn=False), formula).items()
            }
        )
    if family in ("pairs", "cnf_pairs"):
        partners = codes.correlated_pairs(net.w1)
        right = [
            partners[a] == b
            for (first, _), (second, _) in formula.clauses
            for a, b in ((first, second), (second, first))
        ]
        row.update(paired=np.mean(right), all_paired=all(right))
    if family == "consecutive":
        row.update(decoder_statistics(net, x))
    if "embedding" in model.weights():
        row["aligned_raw"] = codes.clause_codes(model.weights()["w1"], net.w2, formula).sum(1).mean()
    return {**row, **code_measures(net.w1, net.b1, net.w2, formula)}


def code_measures(w1: np.ndarray, b1: np.ndarray, w2: np.ndarray, formula: Formula) -> Row:
    row: Row = {
        **codes.code_statistics(codes.clause_codes(w1, w2, formula)),
        **codes.sign_statistics(w1, b1, w2, formula),
    }
    if len(widths := set(map(len, formula.clauses))) == 1:
        row["packing_bound"] = codes.packing_bound(len(w1), w1.shape[1], len(formula.clauses), widths.pop())
        for side in ("positive", "negative"):
            patterns = codes.sign_patterns(w1, w2, formula, side)
            row.update({f"{side}_{name.replace(' ', '_')}": count for name, count in patterns.items()})
    return row


def _scored(found: Formula, truth: Formula) -> Row:
    """`clauses_found` is the share of the true clauses that are among those found."""
    exact = found == truth
    share = np.mean([found.kind == truth.kind and clause in found.clauses for clause in truth.clauses])
    return {"recovered": str(found), "exact": exact, "clauses_found": 1.0 if exact else share}


def _cascade(model: BooleanNet, problem: Problem, x: np.ndarray) -> Row:
    found = cascade(model)
    pairs = sum(len(feature.clauses[0]) == 2 for feature in found.features)
    variables = [[v for v, _ in feature.clauses[0]] for feature in found.features]
    return {
        "features_found": np.mean([feature in found.features for feature in problem.features]),
        "variables_grouped": np.mean([[v for v, _ in feature.clauses[0]] in variables for feature in problem.features]),
        # As many pairs, drawn at random and always given the right signs.
        "features_by_chance": pairs / math.comb(problem.n_inputs, 2),
        "cascade_accuracy": np.mean(
            found.formula(np.column_stack([f(x) for f in found.features])) == problem.formulas[0](x)
        ),
    }
