"""The noise sweep's report."""

import pandas as pd

from jaxbil.analysis.classifier_record import ClassifierRecord
from jaxbil.analysis.eigenimages import leading
from jaxbil.drawing import Figure, curves, gallery, tidy
from jaxbil.experiments.images.page import BAND, by_group, image_page
from jaxbil.report.parts import Page, Picture, Section, Table
from jaxbil.runs import Runs

_MEASURES = {
    "accuracy": "Accuracy, %",
    "effective_rank_embed": "Rank (embedding)",
    "effective_rank_input": "Rank (input)",
}


def make_page(runs: Runs) -> Page:
    if runs.table["diverged"].all():
        return image_page(runs, "A noise sweep", [])
    record = runs.record(ClassifierRecord)
    data = runs.results["data"]
    figure = Figure(10, 3.2)
    for axes, (key, name) in zip(figure.subplots(1, 3), _MEASURES.items(), strict=True):
        curves(axes, runs.table.assign(accuracy=100 * runs.table["accuracy"]), "noise", key)
        tidy(axes, name, "Noise", "")
    tops = [leading(spectrum, +1, 1)[1].reshape(-1, *data["image_shape"]) for spectrum in record.shown_spectra()]
    sheet = gallery(tops, runs.table["regime"][record.shown], data["classes"])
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
