"""What is measured on the trained nets: the run's tables, and the few nets that the page inspects.

The tables are indexed by the net's place in the sweep.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.boolean import codes
from jaxbil.boolean.formula import Formula
from jaxbil.boolean.net import BooleanNet, Oracle
from jaxbil.boolean.recovery.recover import agreement, cascade, interaction_pairs, recover_formula
from jaxbil.boolean.study import task
from jaxbil.boolean.study.config import AXES, BooleanConfig
from jaxbil.boolean.study.problems import TEST_EXAMPLES, Problem, SampledData, unpacked
from jaxbil.boolean.study.topics import TOPICS
from jaxbil.errors import InputError
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.storage.store import Arrays
from jaxbil.study.runs import Runs
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Member
from jaxbil.tensor.bilinear_mlp import BilinearMLP

Row = dict[str, Any]

NOTHING_UNEXPLAINED = "nothing"  # an empty cell would read as a missing one
_MOST_INSPECTED = 6


@dataclasses.dataclass(frozen=True)
class InspectedNet:
    """A net that the page opens. `index` is its row in the run's table, which says what kind of net it is.

    Attributes:
        formulas: what each output was trained on.
        agreement: of the net with the formula recovered from it, by kind of input.
        support: the neurons behind each clause that was read from its weights.
        start: its weights before training. Only the first of the inspected nets can have them.
    """

    index: int
    weights: Arrays
    formulas: list[Formula]
    agreement: pd.DataFrame | None = None
    support: pd.DataFrame | None = None
    start: Arrays | None = None


@dataclasses.dataclass(frozen=True)
class BooleanRecord:
    """The results behind the page. Only this class knows the names under which analysis.npz holds them.

    `emergence` has the measures of the codes in the course of training.
    """

    inspected: list[InspectedNet]
    emergence: pd.DataFrame | None = None

    def by_stored_name(self) -> dict[str, Any]:
        """Arrays and tables, for `Findings.record`, which leaves out those that are None."""
        stored: dict[str, Any] = {"shown": np.array([net.index for net in self.inspected])}
        for net in self.inspected:
            stored |= _prefixed(f"net{net.index}/", net.weights)
            stored[f"formulas{net.index}"] = np.array([str(formula) for formula in net.formulas])
            stored[f"agreement{net.index}"] = net.agreement
            stored[f"support{net.index}"] = net.support
        stored |= _prefixed("start/", self.inspected[0].start or {})
        stored["emergence"] = self.emergence
        return stored

    @classmethod
    def of(cls, runs: Runs) -> Self:
        arrays = runs.analysis
        inspected = [
            InspectedNet(
                index=index,
                weights=_under(f"net{index}/", arrays),
                formulas=[Formula.parse(text) for text in arrays[f"formulas{index}"].tolist()],
                agreement=runs.tables.get(f"agreement{index}"),
                support=runs.tables.get(f"support{index}"),
            )
            for index in arrays["shown"].tolist()
        ]
        inspected[0] = dataclasses.replace(inspected[0], start=_under("start/", arrays) or None)
        return cls(inspected, runs.tables.get("emergence"))


def net_table(config: BooleanConfig, trained: Trained, data: SampledData, progress: bool) -> pd.DataFrame:
    """A row per net. That of a diverged net has only its settings."""
    indices = range(len(trained.members))
    if all(map(trained.diverged, indices)):
        raise InputError("Every net diverged. Lower learning_rate, and pass --overwrite.")
    with threadpool_limits(1, "blas"):
        rows = in_threads(lambda index: _net_row(config, trained, data, index), indices, cpu_cores())
        return pd.DataFrame(list(tqdm(rows, "Measuring", len(indices), unit="net", disable=not progress)))


def emergence_table(config: BooleanConfig, trained: Trained, data: SampledData) -> pd.DataFrame | None:
    """A row for each kept copy of each finished net with one ReLU layer, or None if there is no such copy."""
    if not config.track_emergence:
        return None
    courses = [
        _emergence_rows(config, trained, data, index)
        for index, member in enumerate(trained.members)
        if member["model"] == "relu" and not trained.diverged(index)
    ]
    return pd.concat(courses) if courses else None


def untrained_table(config: BooleanConfig, trained: Trained, data: SampledData) -> pd.DataFrame | None:
    """The control of the claims: for each net, the measures of one drawn as it was before training."""
    if config.formula is not None or not TOPICS[config.topic].checks:
        return None
    rows = []
    for index, member in enumerate(trained.members):
        shape = [member[key] for key in ("model", "inputs", "hidden", "outputs")]
        weights = task.initial_weights(config, jax.random.key(member["seed"]), *shape)
        rows.append(_member_row({**member, "embedding": "identity"}, weights, data, index, recover=False))
    return pd.DataFrame(rows)


def inspected_nets(trained: Trained, data: SampledData, table: pd.DataFrame) -> list[InspectedNet]:
    indices = _to_inspect(table)
    nets = []
    for index in indices:
        row = table.loc[index]
        weights = trained.weights(index)
        agreement_table = None
        if pd.notna(row.get("agreement")):
            agreement_table = agreement(BooleanNet(weights), row["recovered"], output=0)
        support = _support(BooleanNet(weights)) if pd.notna(row.get("exact_from_weights")) else None
        start = None
        if index == indices[0] and row["model"] == "relu":
            start = {name: copies[0] for name, copies in trained.kept(index).items()} or None
        nets.append(InspectedNet(index, weights, data.problems[index].formulas, agreement_table, support, start))
    return nets


def failures_first(nets: pd.DataFrame) -> pd.DataFrame:
    """A reader most wants to open the nets whose formula did not come back."""
    failures = nets.filter(["exact", "exact_from_weights"]).eq(False).sum(axis=1)
    return nets.loc[failures.sort_values(ascending=False, kind="stable").index]


def _to_inspect(table: pd.DataFrame) -> list[int]:
    """The first finished seed at a few points of the grid, evenly spaced, and other seeds as far as there is room."""
    finished = table[~table["diverged"]]
    points = finished.drop_duplicates(list(AXES)).index
    firsts = points[np.unique(np.linspace(0, len(points) - 1, _MOST_INSPECTED).round().astype(int))]
    return sorted([*firsts, *failures_first(finished.drop(firsts)).index][:_MOST_INSPECTED])


def measure(model: BooleanNet | BilinearMLP, problem: Problem, member: Member, recover: bool) -> Row:
    """One net's row. With several outputs, accuracy needs all of them right, and the rest is of the first."""
    formula = problem.formulas[0]
    x, y = problem.draw("test", TEST_EXAMPLES)
    row: Row = {"accuracy": (_answers(model, x) == y).all(1).mean(), "formula": str(formula)}
    if isinstance(model, BilinearMLP):
        return row | _scored(interaction_pairs(model.interaction()), formula)

    if recover:
        found = recover_formula(model, output=0, warn=False)
        row |= _scored(found, formula)
        row["agreement"] = found.agreement["agreement"].min()
        row["unexplained"] = found.unexplained or NOTHING_UNEXPLAINED
    if member["model"] == "deep":
        return row | _cascade_measures(model, problem, x) if problem.features else row

    net = Oracle(model, 0)
    if recover:
        for method in ("weights", "codes"):
            found = recover_formula(model, output=0, method=method, warn=False)
            row |= {f"{name}_from_{method}": value for name, value in _scored(found, formula).items()}
            row[f"unexplained_from_{method}"] = found.unexplained or NOTHING_UNEXPLAINED
    if member["family"] in ("pairs", "cnf_pairs"):
        row |= _pairing(net, formula)
    if member["family"] == "consecutive":
        row |= codes.decoder_statistics(net, x)
    if member["embedding"] != "identity":
        row["aligned_raw"] = codes.clause_codes(model.weights()["w1"], net.w2, formula).sum(1).mean()
    return row | _code_measures(net, formula)


def _net_row(config: BooleanConfig, trained: Trained, data: SampledData, index: int) -> Row:
    member = trained.members[index]
    if trained.diverged(index):
        return {**member, "diverged": True}
    recover = TOPICS[config.topic].recovers or config.formula is not None
    row = _member_row(member, trained.weights(index), data, index, recover)
    return {**member, "diverged": False, **row, "epochs": trained.epochs(index) / task.parts_per_epoch(config)}


def _member_row(member: Member, weights: Mapping[str, Any], data: SampledData, index: int, recover: bool) -> Row:
    model = task.build(member["model"], weights)
    row = measure(model, data.problems[index], member, recover)
    x, y = unpacked(data.splits[index]["train"], member["inputs"], member["outputs"])
    row["train_error"] = (_answers(model, x) != y).any(1).mean()
    return {key: value.item() if isinstance(value, np.ndarray | np.generic) else value for key, value in row.items()}


def _emergence_rows(config: BooleanConfig, trained: Trained, data: SampledData, index: int) -> pd.DataFrame:
    problem = data.problems[index]
    x, y = problem.draw("test", TEST_EXAMPLES)
    kept = trained.kept(index)
    rows = []
    for place, part in enumerate(task.kept_parts(config)):
        weights = {name: copies[place] for name, copies in kept.items()}
        net = Oracle(BooleanNet(weights), 0)
        row = {
            "seed": trained.members[index]["seed"],
            "epoch": part / task.parts_per_epoch(config),
            "error": np.mean(net(x) != y[:, 0]),
        }
        row |= {name: float(value) for name, value in _code_measures(net, problem.formulas[0]).items()}
        rows.append(row)
    return pd.DataFrame(rows, index=[index] * len(rows))


def _answers(model: BooleanNet | BilinearMLP, x: np.ndarray) -> np.ndarray:
    """[rows, outputs]."""
    if isinstance(model, BilinearMLP):
        return np.asarray(model(x)) > 0
    outputs = len(model.weights()["w2"])
    return np.column_stack([Oracle(model, output)(x) for output in range(outputs)])


def _code_measures(net: Oracle, formula: Formula) -> Row:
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


def _cascade_measures(model: BooleanNet, problem: Problem, x: np.ndarray) -> Row:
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


def _support(model: BooleanNet) -> pd.DataFrame | None:
    """With the lists of neurons as text, which can be stored. A constant has no clauses."""
    support = recover_formula(model, output=0, method="weights", warn=False).support
    for column in ("firing", "silenced"):
        support[column] = [" ".join(map(str, neurons)) or "none" for neurons in support[column]]
    # Stored tables with the column `logit` hold estimates, which the page must not take for these.
    support = support.rename(columns={"logit": "mean_logit", "near_miss_logit": "mean_near_miss_logit"})
    return support if len(support) else None


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
