"""A Boolean net's weights, sorted so that its codes show."""

import numpy as np

from jaxbil.boolean.formula import Formula, as_formula
from jaxbil.boolean.net import BooleanNet, Oracle
from jaxbil.report.drawing import Figure, heatmap

_MOST_COLUMNS = 64


def clause_weights(model: BooleanNet, formula: Formula | str, *, output: int | None = None) -> Figure:
    """The first layer with its columns by clause and its rows by output weight, beside the biases and those weights.

    Past 64 literals the columns stay in their own order.
    """
    net, formula = Oracle(model, output), as_formula(formula)
    net.require_shallow()
    formula.signs(net.n_inputs)  # refuses a formula of other variables
    literals = [literal for clause in formula.clauses for literal in clause]
    by_clause = 0 < len(literals) <= _MOST_COLUMNS
    columns = [variable for variable, _ in literals] if by_clause else list(range(net.n_inputs))
    rows = np.argsort(-net.w2, kind="stable")
    figure = Figure(min(10.5, 4.5 + 0.17 * len(columns)), min(6.2, 2.1 + 0.11 * len(rows)))
    weights, biases, outputs = figure.subplots(1, 3, width_ratios=[max(6, min(len(columns), 30)), 1.2, 1.2])
    names = [f"{'' if value else '~'}x{variable}" for variable, value in literals] if by_clause else []
    heatmap(weights, net.w1[rows][:, columns], "First layer", rows.tolist() if len(rows) <= 32 else (), names)
    weights.set(
        xlabel="Literal, by clause" if by_clause else "Variable",
        ylabel="Neuron",
        **({} if len(rows) <= 32 else {"yticks": []}),
    )
    for edge in np.cumsum([len(clause) for clause in formula.clauses])[:-1] if by_clause else ():
        weights.axvline(edge - 0.5, color="black", linewidth=0.8)
    for axes, values, title in ((biases, net.b1, "Bias"), (outputs, net.w2, "Output")):
        heatmap(axes, values[rows, None], title)
        axes.set(xticks=[], yticks=[])
    for axes in (weights, biases, outputs):
        axes.axhline(np.sum(net.w2 > 0) - 0.5, color="black", linewidth=1.6)
    return figure
