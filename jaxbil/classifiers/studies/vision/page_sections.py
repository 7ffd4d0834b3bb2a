"""The report sections that show what classifiers compute, wherever they were trained."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import leading
from jaxbil.classifiers.figures import images, regimes
from jaxbil.classifiers.studies.images_page import BAND
from jaxbil.classifiers.studies.vision.columns_column_sections import linear_part_sections, terms_section
from jaxbil.classifiers.studies.vision.measure_classifier_record import ClassifierRecord, Predictions
from jaxbil.report.page import Chooser, Element, Picture, Section, Tiles
from jaxbil.study.runs import Runs


def leading_sections(runs: Runs) -> list[Section]:
    """What the models compute: the eigenvectors of images, or the terms of a table's columns."""
    record = runs.record(ClassifierRecord)
    if record.interactions is not None:
        return [terms_section(runs, record.interactions), *linear_part_sections(runs)]
    about = (
        "In the input basis. An image that overlaps an eigenvector raises the class's logit if the eigenvalue "
        "is positive, and lowers it if negative. The overlap is squared, so swapping red and blue changes nothing."
    )
    return [Section("Eigenvectors", about, [_gallery(runs, record, _shown(runs, record))])]


def detail_sections(runs: Runs) -> list[Section]:
    record = runs.record(ClassifierRecord)
    band = BAND if "seed" in runs.table else ""
    curves = [
        Section(
            "Spectra",
            "How fast the eigenvalues fall off.",
            [Picture("spectra", regimes.spectra(runs), f"Averaged over classes. {band}")],
        ),
        Section(
            "Truncation",
            "The classifier when each class keeps only its eigenvectors of largest |eigenvalue|.",
            [Picture("truncation", regimes.truncation(runs), band)],
        ),
    ]
    if record.interactions is not None:
        return curves
    assert record.explained is not None
    about = (
        "A logit is exactly the sum of eigenvalue · (eigenvector · image)² over the class's eigenvectors, "
        "plus any bias and residual terms. "
        "These are the largest terms for the first two test images, and for the model's first mistake after them."
    )
    return [*curves, Section("Single predictions", about, [_predictions(runs, record.explained, _shown(runs, record))])]


def rank_text(data: Mapping[str, Any]) -> str:
    inputs = "columns" if "features" in data else "pixels"
    return (
        "Each class's logit is a quadratic form, and its effective rank counts the eigenvalues that matter. "
        "The rank depends on the basis: the embedding basis is the model's own coordinates, "
        f"and the input basis is the {inputs}, where the rank belongs to the function alone."
    )


def _shown(runs: Runs, record: ClassifierRecord) -> list[tuple[int, pd.Series]]:
    """The last regime comes first in the menus: in the reproduction study's grid it is the fully regularised one."""
    return [(place, runs.table.loc[index]) for place, index in enumerate(record.shown)][::-1]


def _which(row: pd.Series) -> str:
    return f"regime {row.regime}, seed {row.seed}" if "seed" in row else f"model {row.regime}"


def _gallery(runs: Runs, record: ClassifierRecord, shown: list[tuple[int, pd.Series]]) -> Chooser:
    classes = runs.results["data"]["classes"]
    shape = runs.results["data"]["image_shape"]
    spectra = record.shown_spectra()
    panels: dict[tuple[int, ...], list[Element]] = {}
    for option, (place, row) in enumerate(shown):
        spectrum = spectra[place]
        figure = images.eigenvectors(spectrum, image_shape=shape, classes=classes)
        caption = f"For {_which(row)}. Above each image is its eigenvalue."
        panels[option, 0] = [Picture(f"eigenvectors_{place}_{row.regime}", figure, caption)]
        for sign, word in ((+1, "Positive"), (-1, "Negative")):
            for output, (values, vectors) in enumerate(zip(*leading(spectrum, sign, 6), strict=True)):
                pairs = zip(values, vectors, strict=True)
                tiles = [(vector.reshape(shape), f"{value:+.3g}") for value, vector in pairs if np.isfinite(value)]
                title = f"{word} eigenvalues of class {classes[output]}, {_which(row)}"
                panels.setdefault((option, output + 1), []).append(Tiles(title, tiles))
    return Chooser({"Regime": [row.regime for _, row in shown], "Class": ["all", *classes]}, panels)


def _predictions(runs: Runs, predictions: Predictions, shown: list[tuple[int, pd.Series]]) -> Chooser:
    data = runs.results["data"]
    panels: dict[tuple[int, ...], list[Element]] = {}
    for option, (place, row) in enumerate(shown):
        for example, index in enumerate(predictions.index[place]):
            explained = predictions.explanation(place, example)
            label = predictions.label[place, example]
            figure = images.explanation(
                explained, image_shape=data["image_shape"], classes=data["classes"], label=label
            )
            caption = f"Test image {index}; {_which(row)}."
            name = f"prediction_{place}_{row.regime}_{example}"
            panels.setdefault((option,), []).append(Picture(name, figure, caption))
    return Chooser({"Regime": [row.regime for _, row in shown]}, panels)
