"""The noise sweep's report."""

import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import leading
from jaxbil.classifiers.studies.images_page import ALL_DIVERGED, BAND, baseline, by_group, image_page, means_by
from jaxbil.classifiers.studies.vision.measure_classifier_record import ClassifierRecord
from jaxbil.report.drawing import Figure, curves, gallery, tidy
from jaxbil.report.page import Page, Picture, Section, Table
from jaxbil.study.runs import Runs

_MEASURES = {
    "accuracy": "Accuracy, %",
    "effective_rank_embed": "Rank (embedding)",
    "effective_rank_input": "Rank (input)",
}


def make_page(runs: Runs) -> Page:
    if runs.table["diverged"].all():
        return image_page(runs, "A noise sweep", [ALL_DIVERGED], [])
    record = runs.record(ClassifierRecord)
    data = runs.results["data"]
    figure = Figure(10, 3.2)
    for axes, (key, name) in zip(figure.subplots(1, 3), _MEASURES.items(), strict=True):
        curves(axes, runs.table.assign(accuracy=100 * runs.table["accuracy"]), "noise", key)
        tidy(axes, name, "Noise", "")
    tops = [leading(spectrum, +1, 1)[1].reshape(-1, *data["image_shape"]) for spectrum in record.shown_spectra()]
    sheet = gallery(tops, runs.table["regime"][record.shown], data["classes"])
    sections = [
        Section(
            "Eigenvectors",
            "A row for each level of noise, and a column for each class, as in the reproduction study's Figure 7.",
            [Picture("eigenvectors", sheet, "Each class's top positive eigenvector, in the input basis.")],
        ),
        Section(
            "Accuracy and rank",
            "Against the noise in training, as in the reproduction study's Figure 3. Test images are always clean.",
            [Table(summary(runs)), Picture("noise", figure, BAND)],
        ),
    ]
    return image_page(runs, "A noise sweep", _opening(runs), sections)


def summary(runs: Runs) -> pd.DataFrame:
    return by_group(runs.table, {"noise": "Noise"}, {**_MEASURES, "roughness": "Roughness"})


def _opening(runs: Runs) -> list[str]:
    means = means_by(runs.table, "noise").sort_index()
    least = means.iloc[0]
    most = means.iloc[-1]

    def at_both_ends(column: str, spec: str) -> str:
        first = f"{least[column]:{spec}} at noise {least.name:g}"
        return first if len(means) == 1 else f"{first} and {most[column]:{spec}} at noise {most.name:g}"

    return [
        f"The test accuracy is {at_both_ends('accuracy', '.1%')}; {baseline(runs.results['data'])}.",
        f"The roughness of the top eigenvectors, which is 1 for white noise and 0 for a flat image, is "
        f"{at_both_ends('roughness', '.2f')}. The effective rank over the pixels is "
        f"{at_both_ends('effective_rank_input', '.1f')}.",
    ]
