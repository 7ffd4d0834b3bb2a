"""The report section on which features of a table interact."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.drawing import Figure, heatmap, verbatim
from jaxbil.report.parts import Chooser, Part, Picture, Section, Table, number

_LISTED = 12
_DRAWN = 20
_PICTURED_CLASSES = 10


def feature_section(table: pd.DataFrame, data: Mapping[str, Any]) -> Section:
    """`table` has the terms of each regime and class, and `data` the run's facts about its data."""
    regimes = table["regime"].unique().tolist()[::-1]
    panels: dict[tuple[int, ...], list[Part]] = {}
    for option, regime in enumerate(regimes):
        for output, label in enumerate(data["classes"]):
            rows = table[(table["regime"] == regime) & (table["class"] == label)]
            panels[option, output] = [Table(_terms(rows.head(_LISTED)))]
            if output < _PICTURED_CLASSES:
                figure = _matrix(rows[rows["second"] != ""], data["features"], f"Class {label}, regime {regime}")
                panels[option, output].append(
                    Picture(f"interactions_{option}_{output}", figure, "Red raises the class.")
                )
    about = (
        "Each class's logit, less the mean logit, is exactly a constant plus terms in single features and in pairs. "
        "Features are standardised, so the coefficients compare. A product means that one feature's effect depends "
        "on the other. Features that are correlated in the data can stand in for one another. In particular, "
        "the features of one column's categories share that column's effect among them."
    )
    return Section("Which features interact", about, [Chooser({"Regime": regimes, "Class": data["classes"]}, panels)])


def _terms(rows: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Term": f"{row.first} \N{MULTIPLICATION SIGN} {row.second}" if row.second else row.first,
            "Kind": "linear" if not row.second else "square" if row.first == row.second else "interaction",
            "Coefficient": f"{row.value:+.3g}",
            "Deviation over seeds": number(row.deviation, ".2g"),
        }
        for row in rows.itertuples()
    )


def _matrix(rows: pd.DataFrame, features: list[str], title: str) -> Figure:
    leaders = set(pd.unique(rows[["first", "second"]].to_numpy().ravel())[:_DRAWN])
    names = [name for name in features if name in leaders] or features[:1]
    upper = (
        rows.pivot(index="first", columns="second", values="value")
        .reindex(index=names, columns=names)
        .fillna(0)
        .to_numpy()
    )
    figure = Figure(5.6, 4.6)
    short = [name[:24] for name in names]
    heatmap(figure.subplots(), upper + np.triu(upper, 1).T, verbatim(title), short, short)
    return figure
