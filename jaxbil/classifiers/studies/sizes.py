"""The size sweep's report."""

import pandas as pd

from jaxbil.classifiers.studies.images_page import (
    BAND,
    baseline,
    by_group,
    chance_cosine,
    image_page,
    mean_with_interval,
    means_by,
)
from jaxbil.classifiers.studies.sizes_measure import SizeRecord
from jaxbil.classifiers.studies.vision.measure import ACCURACY_WHEN_TRUNCATED, KEPT
from jaxbil.report.drawing import Figure, colour, curves, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table, number
from jaxbil.study.runs import Runs


def make_page(runs: Runs) -> Page:
    record = runs.record(SizeRecord)
    figure = Figure(10, 3.8)
    alike, truncated = figure.subplots(1, 2)
    for index, (_, rows) in enumerate(record.similarity.groupby("width")):
        mean_with_interval(alike, rows.groupby("rank")["cosine"], colour(index))
    alike.set_xticks([1, 5, 10, 15, 20])
    tidy(alike, "Across seeds", "Eigenvector, by descending |eigenvalue|", "|cos| of the pixel pictures")
    errors = record.truncation.eval("error = 100 * (1 - accuracy)")
    curves(truncated, errors, "k", "error", "width", marker=None)
    truncated.set_yscale("symlog", linthresh=1)
    ticks = [1, 2, 5, 10, 20, 50]
    truncated.set_yticks(ticks, map(str, ticks))
    tidy(truncated, "Truncation", "Eigenvectors kept per class", "Test error, %")
    legend(truncated, "Width")
    caption = (
        f"Left: means over classes and pairs of seeds, with 90% t intervals; it needs two seeds. Right: {BAND.lower()}"
    )
    about = (
        "The reproduction study's Figure 2. Eigenvectors are of the embedding basis, and compared after mapping them "
        "back to pixels."
    )
    section = Section(
        "Agreement and truncation by width", about, [Picture("sizes", figure, caption), Table(summary(runs))]
    )
    return image_page(runs, "A size sweep", _opening(runs, record), [section])


def summary(runs: Runs) -> pd.DataFrame:
    measures = {
        "accuracy": "Accuracy, %",
        ACCURACY_WHEN_TRUNCATED: f"With {KEPT} eigenvectors, %",
        "effective_rank_embed": "Rank (embedding)",
    }
    table = by_group(runs.table, {"width": "Width"}, measures)
    first = _first_cosines(runs.record(SizeRecord))
    return table.assign(**{"|cos| of the first": table["Width"].map(first).map(number)})


def _first_cosines(record: SizeRecord) -> pd.Series:
    """By width, how alike two seeds' first eigenvectors are. A width with one finished seed has no entry."""
    return record.similarity.query("rank == 1").groupby("width")["cosine"].mean()


def _opening(runs: Runs, record: SizeRecord) -> list[str]:
    data = runs.results["data"]
    means = means_by(runs.table, "width").sort_index()
    widest = means.iloc[-1]
    narrowest = f" At width {means.index[0]} it is {means['accuracy'].iloc[0]:.1%}." if len(means) > 1 else ""
    sentences = [
        f"At width {widest.name}, the test accuracy is {widest['accuracy']:.1%}, and "
        f"{widest[ACCURACY_WHEN_TRUNCATED]:.1%} with at most {KEPT} eigenvectors a class; {baseline(data)}.{narrowest}"
    ]
    cosines = _first_cosines(record)
    if len(cosines):
        ends = cosines.iloc[sorted({0, len(cosines) - 1})]
        agreement = " and ".join(f"{cosine:.2f} at width {width:.0f}" for width, cosine in ends.items())
        sentences.append(
            f"The first eigenvectors of two seeds have a |cos| of {agreement}; "
            f"random pictures have about {chance_cosine(data):.2f}."
        )
    return sentences
