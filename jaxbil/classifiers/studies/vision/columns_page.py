"""What the page on classifiers of one layer says about a table: which columns interact, and the linear part alone."""

import numpy as np
import pandas as pd
from matplotlib.patches import Patch

from jaxbil.classifiers.studies.images_page import baseline, by_group
from jaxbil.classifiers.studies.vision.columns import LINEAR_ACCURACY, TERMS
from jaxbil.classifiers.studies.vision.page_parts import accuracy_clause, finished_models
from jaxbil.report.drawing import MISSING, Figure, heatmap, short_labels, shortened, verbatim
from jaxbil.report.page import Chooser, Element, Picture, Section, Table, number
from jaxbil.study.runs import Runs

_LISTED = 12
_DRAWN = 20
_PICTURED_CLASSES = 10
_LABEL_WIDTH = 28
_OF_REGRESSION = {"In a linear model": "linear_model", "Per unit": "per_unit"}


def table_opening(runs: Runs, terms: pd.DataFrame, pictured: np.ndarray) -> list[str]:
    regime = runs.table.loc[pictured[-1], "regime"]
    models = finished_models(runs, regime)
    accuracy = accuracy_clause(runs, models)
    guessing = baseline(runs.results["data"])
    if LINEAR_ACCURACY in models:
        scores = f"{accuracy}. The linear part alone gets {models[LINEAR_ACCURACY].mean():.1%}, and {guessing}."
    else:
        scores = (
            f"{accuracy}; {guessing}. This run has not measured the linear part alone. To add that, delete "
            "results.json and repeat the training command, which reuses the trained weights."
        )
    return [scores, largest_terms(terms[terms["regime"] == regime], by_class=True)]


def terms_section(runs: Runs, terms: pd.DataFrame, pictured: np.ndarray) -> Section:
    """`terms` are those of each `pictured` model's regime and each output, the largest first."""
    data = runs.results["data"]
    by_class = len(data["classes"]) > 1
    regimes = runs.table.loc[pictured[::-1], "regime"].tolist()
    panels: dict[tuple[int, ...], list[Element]] = {}
    for option, regime in enumerate(regimes):
        for output, label in enumerate(data["classes"]):
            rows = terms[(terms["regime"] == regime) & (terms["class"] == label)]
            panel = panels[(option, output) if by_class else (option,)] = [Table(_listed(rows.head(_LISTED)))]
            matrix = _product_matrix(rows, data["features"])
            if output < _PICTURED_CLASSES and not matrix.empty:
                title = f"{'Class ' * by_class}{shortened(label, 20)}\nRegime {shortened(regime, 40)}"
                caption = _caption(matrix, len(rows), "class" if by_class else "prediction")
                panel.append(Picture(f"interactions_{option}_{output}", _product_figure(matrix, title), caption))
    whole = "Each class's logit, less the mean logit," if by_class else "The prediction"
    about = (
        f"{whole} is exactly a constant plus terms in single columns and in products "
        "of two. Columns are standardised, so the coefficients compare. An interaction means that one column's effect "
        "depends on the other. Columns that are correlated in the data can stand in for one another. All seeds learn "
        "from the same rows, so their deviation is no standard error: a small term may be the noise of those rows."
    )
    if not by_class:
        about += (
            f" Coefficients are in the units of “{data['classes'][0]}”. “Per unit” is for the columns in their own "
            "units, each measured from its mean. The linear model has no products."
        )
    if any("=" in name for name in data["features"]):
        differences = "Their differences" if by_class else "The differences of their values per unit"
        about += f" A column of categories appears once for each, as column=category. {differences} are its effect."
    menus = {"Regime": regimes, **({"Class": data["classes"]} if by_class else {})}
    return Section("Which columns interact", about, [Chooser(menus, panels)])


def linear_part_sections(runs: Runs) -> list[Section]:
    """There is none for a stored run that lacks the measure."""
    if LINEAR_ACCURACY not in runs.table:
        return []
    table = runs.table.assign(gain=100 * (runs.table["accuracy"] - runs.table[LINEAR_ACCURACY]))
    measures = {"accuracy": "Whole model, %", LINEAR_ACCURACY: "Linear part alone, %", "gain": "Difference, points"}
    about = (
        "The linear part is the same model with only its constants and its terms in single columns. The difference in "
        "test accuracy shows how far this model relies on its products. The linear part is not trained again, so a "
        f"linear model of its own may do better. For comparison, {baseline(runs.results['data'])}."
    )
    return [
        Section("The model against its linear part", about, [Table(by_group(table, {"regime": "Regime"}, measures))])
    ]


def _term_name(first: str, second: str) -> str:
    return f"{first} \N{MULTIPLICATION SIGN} {second}" if second else first


def largest_terms(terms: pd.DataFrame, by_class: bool) -> str:
    """The largest term of each kind. Two classes have opposite terms, so the sizes are rounded to let the first win."""
    sizes = terms["value"].abs()
    sizes = (sizes / sizes.max()).round(4).fillna(0)
    kinds = {
        "interaction": (terms["second"] != "") & (terms["second"] != terms["first"]),
        "square": terms["second"] == terms["first"],
        "linear term": terms["second"] == "",
    }
    largest = {kind: sizes[rows].idxmax() for kind, rows in kinds.items() if rows.any()}
    sentences = []
    for kind in sorted(largest, key=lambda kind: -sizes[largest[kind]]):
        term = terms.loc[largest[kind]]
        name = _term_name(term["first"], term["second"])
        whose = f" for class “{term['class']}”" * by_class
        sentences.append(f"The largest {kind} is {name}, at {term['value']:+.3g}{whose}.")
    return " ".join(sentences)


def _listed(rows: pd.DataFrame) -> pd.DataFrame:
    of_regression = {name: key for name, key in _OF_REGRESSION.items() if key in rows}
    return pd.DataFrame(
        {
            "Term": _term_name(row.first, row.second),
            "Kind": "linear" if not row.second else "square" if row.first == row.second else "interaction",
            "Coefficient": f"{row.value:+.3g}",
            "Deviation over seeds": number(row.deviation, ".2g"),
            **{name: number(getattr(row, key), "+.3g") for name, key in of_regression.items()},
        }
        for row in rows.itertuples()
    )


def _product_matrix(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """The symmetric coefficients among the columns of the largest products. A term that `rows` omit is NaN."""
    products = rows[rows["second"] != ""]
    leaders = set(pd.unique(products[["first", "second"]].to_numpy().ravel())[:_DRAWN])
    names = [name for name in columns if name in leaders]
    upper = products.pivot(index="first", columns="second", values="value").reindex(index=names, columns=names)
    return upper.fillna(upper.T)


def _product_figure(matrix: pd.DataFrame, title: str) -> Figure:
    names = short_labels(matrix.index, _LABEL_WIDTH)
    side = 2.6 + 0.1 * len(names) + 0.06 * max(map(len, names))  # the grid and its labels
    figure = Figure(side + 1.2, side + 0.4)
    axes = figure.subplots()
    heatmap(axes, matrix.to_numpy(), verbatim(title), names, names)
    axes.tick_params(labelsize=8)
    figure.axes[-1].set_ylabel("Coefficient of the product", fontsize=8)
    if np.isnan(matrix.to_numpy()).any():
        figure.legend([Patch(color=MISSING)], ["omitted"], loc="outside lower right", frameon=False, fontsize=8)
    return figure


def _caption(matrix: pd.DataFrame, kept: int, output: str) -> str:
    caption = f"The products among up to {_DRAWN} columns. Red raises the {output}, and blue lowers it."
    if not np.isnan(matrix.to_numpy()).any():
        return caption
    too_small = f"is not among the {TERMS} largest terms, or it " if kept == TERMS else ""
    return (
        f"{caption} Grey is not zero, but omitted: that product {too_small}counts as linear, as do the square of a "
        "column of 0 and 1 and the product of two categories of one column."
    )
