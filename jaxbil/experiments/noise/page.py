"""The noise sweep's report."""

import pandas as pd

from jaxbil.analysis.eigenimages import leading
from jaxbil.drawing import Figure, curves, gallery, tidy
from jaxbil.experiments.images.page import BAND, by_group, image_page
from jaxbil.report.parts import Page, Picture, Section, Table
from jaxbil.runs import Runs
from jaxbil.tensor.spectrum import Spectrum

_MEASURES = {
    "accuracy": "Accuracy, %",
    "effective_rank_embed": "Rank (embedding)",
    "effective_rank_input": "Rank (input)",
}


def make_page(runs: Runs) -> Page:
    if runs.table["diverged"].all():
        return image_page(runs, "A noise sweep", [])
    saved, data, figure = runs.analysis, runs.results["data"], Figure(10, 3.2)
    for axes, (key, name) in zip(figure.subplots(1, 3), _MEASURES.items(), strict=True):
        curves(axes, runs.table.assign(accuracy=100 * runs.table["accuracy"]), "noise", key)
        tidy(axes, name, "Noise", "")
    tops = [
        leading(Spectrum(*pair), +1, 1)[1] for pair in zip(saved["shown_values"], saved["shown_vectors"], strict=True)
    ]
    sheet = gallery(
        [top.reshape(-1, *data["image_shape"]) for top in tops], runs.table["regime"][saved["shown"]], data["classes"]
    )
    return image_page(
        runs,
        "A noise sweep",
        [
            Section(
                "Accuracy and rank", "The study's Figure 3.", [Table(summary(runs)), Picture("noise", figure, BAND)]
            ),
            Section(
                "Eigenvectors",
                "The study's Figure 7, for every class.",
                [Picture("eigenvectors", sheet, "Each class's top positive eigenvector, in the input basis.")],
            ),
        ],
    )


def summary(runs: Runs) -> pd.DataFrame:
    return by_group(runs.table, {"noise": "Noise"}, {**_MEASURES, "roughness": "Roughness"})
