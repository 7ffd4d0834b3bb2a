"""What is measured on one trained net."""

import math
from typing import Any

import numpy as np

from jaxbil.boolean import codes
from jaxbil.boolean.codes_consecutive import decoder_statistics
from jaxbil.boolean.formula import Formula
from jaxbil.boolean.net import BooleanNet
from jaxbil.boolean.net_oracle import Oracle
from jaxbil.boolean.recovery.recover import interaction_pairs, recover_formula
from jaxbil.boolean.recovery.recover_cascade import cascade
from jaxbil.boolean.study.problems import TEST_EXAMPLES, Problem
from jaxbil.sweep.task import Member
from jaxbil.tensor.bilinear_mlp import BilinearMLP

Row = dict[str, Any]

NOTHING_UNEXPLAINED = "nothing"  # an empty cell would read as a missing one


def answers(model: BooleanNet | BilinearMLP, x: np.ndarray) -> np.ndarray:
    """[rows, outputs]."""
    if isinstance(model, BilinearMLP):
        return np.asarray(model(x)) > 0
    outputs = len(model.weights()["w2"])
    return np.column_stack([Oracle(model, output)(x) for output in range(outputs)])


def measure(model: BooleanNet | BilinearMLP, problem: Problem, member: Member, recover: bool) -> Row:
    """With several outputs, accuracy needs all of them right, and the rest is of the first."""
    formula = problem.formulas[0]
    x, y = problem.draw("test", TEST_EXAMPLES)
    row: Row = {"accuracy": (answers(model, x) == y).all(1).mean(), "formula": str(formula)}
    if isinstance(model, BilinearMLP):
        return row | _scored(interaction_pairs(model.interaction()), formula)

    if recover:
        found = recover_formula(model, output=0, warn=False)
        row |= _scored(found, formula)
        row["agreement"] = found.agreement["agreement"].min()
        row["unexplained"] = found.unexplained or NOTHING_UNEXPLAINED
    if member["model"] == "deep":
        return row | _cascade(model, problem, x) if problem.features else row

    net = Oracle(model, 0)
    if recover:
        for method in ("weights", "codes"):
            found = recover_formula(model, output=0, method=method, warn=False)
            row |= {f"{name}_from_{method}": value for name, value in _scored(found, formula).items()}
            row[f"unexplained_from_{method}"] = found.unexplained or NOTHING_UNEXPLAINED
    if member["family"] in ("pairs", "cnf_pairs"):
        row |= _pairing(net, formula)
    if member["family"] == "consecutive":
        row |= decoder_statistics(net, x)
    if member["embedding"] != "identity":
        row["aligned_raw"] = codes.clause_codes(model.weights()["w1"], net.w2, formula).sum(1).mean()
    return row | code_measures(net, formula)


def code_measures(net: Oracle, formula: Formula) -> Row:
    row: Row = codes.code_statistics(codes.clause_codes(net.w1, net.w2, formula))
    row |= codes.sign_statistics(net.w1, net.b1, net.w2, formula)
    widths = set(map(len, formula.clauses))
    if len(widths) == 1:
        hidden, inputs = net.w1.shape
        row["packing_bound"] = codes.packing_bound(hidden, inputs, len(formula.clauses), widths.pop())
        for side in ("positive", "negative"):
            for pattern, count in codes.sign_patterns(net.w1, net.w2, formula, side).items():
                row[f"{side}_{pattern.replace(' ', '_')}"] = count
    return row


def _scored(found: Formula, truth: Formula) -> Row:
    """`clauses_found` is the share of the true clauses that are among those found."""
    exact = found == truth
    share = np.mean([found.kind == truth.kind and clause in found.clauses for clause in truth.clauses])
    row = {"recovered": str(Formula(found.clauses, found.kind)), "exact": exact}
    return row | {"clauses_found": 1.0 if exact else share}


def _pairing(net: Oracle, formula: Formula) -> Row:
    """Whether the column most like each variable's is that of the other variable in its clause."""
    partners = codes.correlated_pairs(net.w1)
    correct = []
    for (first, _), (second, _) in formula.clauses:
        correct += [partners[first] == second, partners[second] == first]
    return {"paired": np.mean(correct), "all_paired": all(correct)}


def _cascade(model: BooleanNet, problem: Problem, x: np.ndarray) -> Row:
    found = cascade(model)
    groups = [_variables(feature) for feature in found.features]
    pairs = sum(len(group) == 2 for group in groups)
    feature_values = np.column_stack([feature(x) for feature in found.features])
    return {
        "features_found": np.mean([feature in found.features for feature in problem.features]),
        "variables_grouped": np.mean([_variables(feature) in groups for feature in problem.features]),
        # As many pairs, drawn at random and always given the right signs.
        "features_by_chance": pairs / math.comb(problem.n_inputs, 2),
        "cascade_accuracy": np.mean(found.formula(feature_values) == problem.formulas[0](x)),
    }


def _variables(feature: Formula) -> list[int]:
    return [variable for variable, _ in feature.clauses[0]]
