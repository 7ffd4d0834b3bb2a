"""The report section that opens single nets: their weights, codes, traces and recovered formulas."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.boolean import figures
from jaxbil.boolean.codes import clause_codes, column_correlations, decode, execution_trace
from jaxbil.boolean.formula import Formula, decided
from jaxbil.boolean.net import BooleanNet, Oracle
from jaxbil.boolean.samplers import sample
from jaxbil.boolean.study.config import AXES
from jaxbil.boolean.study.headings import setting, varied_axes
from jaxbil.boolean.study.measure import NOTHING_UNEXPLAINED, InspectedNet, failures_first
from jaxbil.boolean.study.task import build
from jaxbil.report.drawing import Figure, heatmap
from jaxbil.report.page import Chooser, Element, Picture, Section, Table, Text, number
from jaxbil.tensor.bilinear_mlp import BilinearMLP

_MOST_LISTED = 400  # nets without figures, at up to 4 kB each
_LISTED_CLAUSES = 16
_FORMULA_LABELS = {
    "formula": "Trained on",
    "recovered": "Recovered by search",
    "recovered_from_weights": "From the weights alone",
    "recovered_from_codes": "From similar columns",
}
_SUPPORT_HEADINGS = {
    "clause": "Clause from the weights",
    "mean_logit": "Mean logit there",
    "mean_near_miss_logit": "At its best near miss",
    "firing": "Neurons that fire for it",
    "silenced": "Neurons that it silences",
}
_STEPS = {
    "dot": "Weighted input",
    "bias": "Bias",
    "before_relu": "Their sum",
    "after_relu": "After the ReLU",
    "w2": "Output weight",
    "contribution": "Adds to the logit",
}
_AGREEMENT = (
    "Training fixes a net only on inputs like its examples, so net and formula are compared on several kinds of random "
    "input. The density of an input is its share of ones. Inputs near the clauses match one or nearly do."
)
_SUPPORT = (
    "These clauses were read from the weights. A near miss is a clause with one literal turned round. Going from its "
    "near misses to a clause, some neurons fire more and others fall silent. Those listed, the largest first, do 80% "
    "of the pushing towards the clause's answer."
)
_LOGITS = (
    " The logits are the net's own, averaged over all inputs that match, or over 4,096 random ones if there are more. "
    "At a near miss, only inputs that decide no other clause count."
)
_CODES = "A code goes by the weights' signs alone, so it may include neurons whose weights are tiny or that never fire."
_DECODED = "For some inputs, the variables at which four ones in a row start, and where the codes alone place them."
_SORTED = (
    "Rows are sorted by output weight, with the positive witnesses on top. Red is a positive weight, so a neuron that "
    "detects a negated literal is blue in its column."
)


class _Matrix(NamedTuple):
    """`rows` and `columns` label its axes."""

    title: str
    values: Any
    rows: str
    columns: str


def net_section(table: pd.DataFrame, inspected: Sequence[InspectedNet]) -> Section:
    """The inspected nets come first in its menu. Of the others, the page has only what the run's table says."""
    keys = [*varied_axes(table), "seed"]
    names = []
    panels: list[list[Element]] = []
    drawn = {net.index: net for net in inspected}
    others = table[~table["diverged"]].drop(list(drawn))
    # Figures are most of the time that a page takes, so one seed of a setting stands for the rest in its traces.
    traced = table.loc[list(drawn)].drop_duplicates(list(AXES)).index
    for index in [*drawn, *sorted(failures_first(others).index[:_MOST_LISTED])]:
        row = table.loc[index]
        parts = [Text(accuracy_sentence(table.loc[[index]])), *_formula_parts(row)]
        if net := drawn.get(index):
            parts += [*_evidence_parts(net), *_weight_parts(net, row, is_traced=index in traced)]
        else:
            parts.append(Text(_how_to_draw(row, keys)))
        names.append(_name(row, keys) + " (no figures)" * (index not in drawn))
        panels.append(parts)
    about = (
        "A positive witness is a neuron whose output weight is positive. A clause's code is the positive witnesses "
        "whose weights have the signs of its literals. In a CNF, an AND of ORs, it is the negative witnesses that "
        "match the negated clause."
    )
    if len(others) > _MOST_LISTED:
        about += f" The menu has {len(names)} of the {len(table):,} nets, and runs.csv has all."
    return Section("Inside the nets", about, [Chooser({"Net": names}, {(i,): each for i, each in enumerate(panels)})])


def accuracy_sentence(nets: pd.DataFrame) -> str:
    """With several outputs, every combination of their values is as likely, and all must be right."""
    commoner = np.maximum(nets["positives"], 1 - nets["positives"])
    constant = np.where(nets["outputs"] > 1, 0.5 ** nets["outputs"], commoner).mean()
    return f"The test accuracy is {nets['accuracy'].mean():.1%}; the best constant answer gets {constant:.1%}."


def _name(row: pd.Series, keys: Sequence[str]) -> str:
    return setting(row, keys) + ": not recovered" * (row.get("exact") in (False,))


def _how_to_draw(row: pd.Series, keys: Sequence[str]) -> str:
    values = row[keys].astype(object).to_dict()
    model = f"jaxbil.load_runs(folder).model({', '.join(f'{key}={value!r}' for key, value in values.items())})"
    draw = ", and jaxbil.plots.clause_weights(net, formula) draws it" * (row["model"] == "relu")
    return f"The page draws only a few nets. In Python, {model} gives this one{draw}."


def _formula_parts(row: pd.Series) -> list[Element]:
    parts: list[Element] = []
    for column, label in _FORMULA_LABELS.items():
        if isinstance(text := row.get(column), str):
            if (row["model"], column) == ("bilinear", "recovered"):
                label = "From the interaction matrix"
            parts.append(Text(f"{label}: {textwrap.shorten(text, 600)}{_unexplained(row, column)}"))
    return parts


def _evidence_parts(net: InspectedNet) -> list[Element]:
    parts: list[Element] = []
    if net.agreement is not None:
        in_percent = net.agreement.assign(agreement=net.agreement["agreement"].map("{:.1%}".format))
        in_percent["example"] = in_percent["example"].replace("", "they never differ")
        headings = ["Inputs", "The net and the formula from the search agree", "Variables that are 1 where they differ"]
        parts += [Text(_AGREEMENT), Table(in_percent.set_axis(headings, axis=1))]
    if net.support is not None:
        support = net.support.filter(list(_SUPPORT_HEADINGS))  # a stored run may lack the measured logits
        support = support.assign(**support.filter(like="logit").map(number, spec=".1f"))
        about = _SUPPORT + _LOGITS * ("mean_logit" in support)
        parts += [Text(about), Table(support.rename(columns=_SUPPORT_HEADINGS))]
    return parts


def _unexplained(row: pd.Series, column: str) -> str:
    """What follows a recovered formula. A stored run may know only whether it is the one that was trained on."""
    if column == "formula":
        return ""
    text = row.get(column.replace("recovered", "unexplained"))
    remarks = "" if row[column.replace("recovered", "exact")] else " That is not the formula that it was trained on."
    if isinstance(text, str) and text != NOTHING_UNEXPLAINED:
        remarks += f" Part of the net is unexplained: {textwrap.shorten(text, 300)}."
    return remarks and f".{remarks}"


def _weight_parts(net: InspectedNet, row: pd.Series, is_traced: bool) -> list[Element]:
    model = build(row["model"], net.weights)
    if isinstance(model, BilinearMLP):
        matrices = [_Matrix("Interaction matrix", model.interaction().matrices()[0], "Variable", "Variable")]
        return [_matrices(f"interactions_{net.index}", matrices, "Each pair shows as two red cells.")]
    if row["model"] == "deep":
        matrices = [
            _Matrix("First layer", model.disentangled(), "Neuron", "Variable"),
            _Matrix("Second layer", net.weights["w_middle"], "Neuron", "Neuron of the first layer"),
        ]
        return [_matrices(f"layers_{net.index}", matrices, "As trained.")]
    return [*_first_layer_parts(model, net, row), *_code_parts(model, net, row, is_traced)]


def _first_layer_parts(model: BooleanNet, net: InspectedNet, row: pd.Series) -> list[Element]:
    parts: list[Element] = []
    if net.start is not None:
        figure = figures.clause_weights(BooleanNet(net.start), net.formulas[0], output=0)
        parts.append(Picture("start", figure, "Before training."))
    for output, formula in enumerate(net.formulas):
        figure = figures.clause_weights(model, formula, output=output)
        parts.append(Picture(f"weights_{net.index}_{output}", figure, f"Output {output}. {_SORTED}"))
    if row["embedding"] != "identity":
        matrices = [
            _Matrix("Embedding", net.weights["embedding"], "Coordinate", "Variable"),
            _Matrix("First layer, as trained", net.weights["w1"], "Neuron", "Coordinate"),
            _Matrix("Their product", model.disentangled(), "Neuron", "Variable"),
        ]
        parts.append(_matrices(f"embedding_{net.index}", matrices, "Unsorted. The paper calls these C0, W1 and W1 C0."))
    return parts


def _code_parts(model: BooleanNet, net: InspectedNet, row: pd.Series, is_traced: bool) -> list[Element]:
    oracle = Oracle(model, 0)
    formula = net.formulas[0]
    if row["family"] == "consecutive":
        matrices = [_Matrix("Correlation of the columns", column_correlations(oracle.w1), "Variable", "Variable")]
        picture = _matrices(f"columns_{net.index}", matrices, "The paper's Figure 26.")
        return [picture, Text(_DECODED), Table(_decoded(oracle, formula))]
    traces = [_traces(model, formula, oracle.n_inputs, net.index)] if is_traced else []
    return [Text(_CODES), Table(_codes(oracle, formula)), *traces]


def _matrices(name: str, matrices: Sequence[_Matrix], caption: str) -> Picture:
    figure = Figure(1.4 + 3.2 * len(matrices), 3.6)
    panels = figure.subplots(1, len(matrices), squeeze=False)[0]
    for axes, matrix in zip(panels, matrices, strict=True):
        heatmap(axes, np.asarray(matrix.values), matrix.title)
        axes.set(xlabel=matrix.columns, ylabel=matrix.rows)
        axes.locator_params(integer=True)
    return Picture(name, figure, caption)


def _codes(net: Oracle, formula: Formula) -> pd.DataFrame:
    clauses = formula.clauses[:_LISTED_CLAUSES]
    codes = clause_codes(net.w1, net.w2, formula)[:_LISTED_CLAUSES]
    return pd.DataFrame(
        {
            "Clause": [str(Formula([clause], formula.kind)) for clause in clauses],
            "Neurons of its code": [_positions(code) for code in codes],
        }
    )


def _traces(model: BooleanNet, formula: Formula, n_inputs: int, index: int) -> Picture:
    signs = formula.signs(n_inputs)[0]
    hit = signs > 0
    variables = np.flatnonzero(signs)
    miss = hit.copy()
    miss[variables[signs[variables].argmin()]] ^= True  # a negated literal, if there is one

    figure = Figure(10, 5)
    for axes, x in zip(figure.subplots(1, 2), (hit, miss), strict=True):
        trace = execution_trace(model, x, 0).sort_values("w2", ascending=False)
        ones = " ".join(f"x{variable}" for variable in np.flatnonzero(x)[:8]) or "none"
        title = f"Ones: {ones}. Logit {Oracle(model, 0).logits(x):+z.1f}"
        neuron_labels = trace.index if len(trace) <= 32 else ()
        heatmap(axes, trace.to_numpy(), title, neuron_labels, trace.columns.map(_STEPS))
        axes.set_ylabel("Neuron, by output weight")
        if not len(neuron_labels):
            axes.set_yticks([])  # they would count places, not neurons
    caption = (
        "How the net computes two inputs, with a row for each neuron. On the left the input matches the first clause, "
        "and on the right it misses it by one literal. Each panel has its own colour scale."
    )
    return Picture(f"traces_{index}", figure, caption)


def _decoded(net: Oracle, formula: Formula) -> pd.DataFrame:
    """The paper's Table 3."""
    x, _ = sample(formula, 12, n_inputs=net.n_inputs, sampler="consecutive")
    return pd.DataFrame(
        {
            "Runs start at": [_positions(starts) for starts in decided(x, formula.signs())],
            "The codes say": [_positions(starts) for starts in decode(net, x)],
        }
    )


def _positions(mask: np.ndarray) -> str:
    return " ".join(map(str, np.flatnonzero(mask))) or "none"
