"""The report section that opens single nets: their weights, codes, traces and recovered formulas."""

import textwrap

import numpy as np
import pandas as pd

from jaxbil import plots
from jaxbil.analysis.boolean.codes import clause_codes, column_correlations
from jaxbil.analysis.boolean.consecutive import decode
from jaxbil.analysis.boolean.oracle import Oracle, execution_trace
from jaxbil.data.samplers import sample
from jaxbil.drawing import Figure, heatmap
from jaxbil.experiments.boolean.problems import AXES
from jaxbil.experiments.boolean.task import build
from jaxbil.logic.formula import Formula, decided
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.models.boolean_net import BooleanNet
from jaxbil.report.parts import Chooser, Part, Picture, Section, Table, Text
from jaxbil.runs import Runs

_LISTED_CLAUSES = 16
_SORTED = "Columns are sorted by clause, and rows by output weight: positive witnesses on top. Red is positive."


def net_section(runs: Runs) -> Section:
    table, shown = runs.table, runs.analysis["shown"]
    keys = [*(key for key in AXES if table[key].nunique() > 1), "seed"]
    names = [", ".join(f"{key} {table[key][index]}" for key in keys) for index in shown]
    about = (
        "A clause's code is the positive witnesses whose weights have the signs of its literals. In a CNF it is the "
        "negative witnesses that match the negated clause."
    )
    return Section(
        "Inside the nets",
        about,
        [Chooser({"Net": names}, {(place,): _parts(runs, index) for place, index in enumerate(shown)})],
    )


def _stored(runs: Runs, prefix: str) -> BooleanNet | BilinearMLP:
    return build({key.removeprefix(prefix): array for key, array in runs.analysis.items() if key.startswith(prefix)})


def _parts(runs: Runs, index: int) -> list[Part]:
    model, row = _stored(runs, f"net{index}/"), runs.table.loc[index]
    formulas = [Formula.parse(text) for text in runs.analysis[f"formulas{index}"].tolist()]
    texts = {
        "Formula": row.formula,
        "Recovered": row.get("recovered"),
        "From the codes alone": row.get("recovered_from_codes"),
    }
    parts: list[Part] = [
        Text(f"{label}: {textwrap.shorten(text, 600)}") for label, text in texts.items() if isinstance(text, str)
    ]
    if f"agreement{index}" in runs.tables:
        agreement = runs.tables[f"agreement{index}"]
        columns = ["Inputs", "Net and recovered formula agree", "The ones in an input where they differ"]
        parts.append(
            Table(agreement.assign(agreement=agreement["agreement"].map("{:.1%}".format)).set_axis(columns, axis=1))
        )
    if isinstance(model, BilinearMLP):
        return [
            *parts,
            _matrices(
                f"interactions_{index}",
                {"Interaction matrix": model.interaction().matrices()[0]},
                "Each pair shows as two red cells.",
            ),
        ]
    weights = model.weights()
    if "w_middle" in weights:
        return [
            *parts,
            _matrices(
                f"layers_{index}",
                {"First layer": model.disentangled(), "Second layer": weights["w_middle"]},
                "As trained.",
            ),
        ]
    if "start/w1" in runs.analysis and index == runs.analysis["shown"][0]:
        start = BooleanNet(_stored(runs, "start/").weights())
        parts.append(Picture("start", plots.clause_weights(start, formulas[0], output=0), "Before training."))
    for output, formula in enumerate(formulas):
        parts.append(
            Picture(
                f"weights_{index}_{output}",
                plots.clause_weights(model, formula, output=output),
                f"Output {output}. {_SORTED}",
            )
        )
    if "embedding" in weights:
        raw = {"Embedding C0": weights["embedding"], "W1, as trained": weights["w1"], "W1 C0": model.disentangled()}
        parts.append(_matrices(f"embedding_{index}", raw, "Unsorted."))
    net = Oracle(model, 0)
    if row.family == "consecutive":
        matrices = {"Correlation of the columns": column_correlations(net.w1)}
        return [
            *parts,
            _matrices(f"columns_{index}", matrices, "The paper's Figure 26."),
            Table(_decoded(net, formulas[0])),
        ]
    return [*parts, Table(_codes(net, formulas[0])), _traces(model, formulas[0], net.n_inputs, index)]


def _matrices(name: str, matrices: dict, caption: str) -> Picture:
    figure = Figure(1.4 + 3.2 * len(matrices), 3.6)
    for axes, (title, matrix) in zip(
        figure.subplots(1, len(matrices), squeeze=False)[0], matrices.items(), strict=True
    ):
        heatmap(axes, np.asarray(matrix), title)
    return Picture(name, figure, caption)


def _codes(net: Oracle, formula: Formula) -> pd.DataFrame:
    listed = zip(formula.clauses[:_LISTED_CLAUSES], clause_codes(net.w1, net.w2, formula), strict=False)
    return pd.DataFrame(
        {
            "Clause": str(Formula([clause], formula.kind)),
            "Neurons of its code": " ".join(map(str, np.flatnonzero(code))) or "none",
        }
        for clause, code in listed
    )


def _traces(model: BooleanNet, formula: Formula, n_inputs: int, index: int) -> Picture:
    signs = formula.signs(n_inputs)[0]
    hit, miss = signs > 0, (signs > 0) ^ (np.arange(n_inputs) == np.flatnonzero(signs)[np.argmin(signs[signs != 0])])
    figure = Figure(10, 4.2)
    for axes, x in zip(figure.subplots(1, 2), (hit, miss), strict=True):
        trace = execution_trace(model, x, 0).sort_values("w2", ascending=False)
        ones = " ".join(f"x{variable}" for variable in np.flatnonzero(x)[:8]) or "none"
        heatmap(
            axes,
            trace.to_numpy(),
            f"Ones: {ones}. Logit {trace['contribution'].sum():+.1f}",
            trace.index if len(trace) <= 32 else (),
            trace.columns,
        )
    return Picture(
        f"traces_{index}",
        figure,
        "Execution traces, a neuron a row: the first clause decided, and missed by one literal.",
    )


def _decoded(net: Oracle, formula: Formula) -> pd.DataFrame:
    """The paper's Table 3."""
    x = sample(formula, 12, n_inputs=net.n_inputs, sampler="consecutive")[0]
    columns = {"Runs start at": decided(x, formula.signs()), "The codes say": decode(net, x)}
    return pd.DataFrame(
        {name: [" ".join(map(str, np.flatnonzero(row))) or "none" for row in rows] for name, rows in columns.items()}
    )
