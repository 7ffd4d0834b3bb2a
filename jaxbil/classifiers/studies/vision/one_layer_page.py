"""What a page says about classifiers of one layer, wherever they were trained."""

import math

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import STROKES, leading
from jaxbil.classifiers.figures import images, regimes
from jaxbil.classifiers.studies.images_page import baseline, means_by
from jaxbil.classifiers.studies.vision.columns import LINEAR_ACCURACY
from jaxbil.classifiers.studies.vision.columns_page import linear_part_sections, table_opening, terms_section
from jaxbil.classifiers.studies.vision.one_layer import ClassifierRecord
from jaxbil.classifiers.studies.vision.page_parts import (
    accuracy_clause,
    band_caption,
    finished_models,
    trained_here,
    training_sections,
)
from jaxbil.report.page import Chooser, Element, Picture, Section, Table, Tiles, spread
from jaxbil.study.runs import Runs

_TOLERANCE = 0.01  # of accuracy, which truncation may cost
_SEED_COSINE = (
    "The cosine of two seeds' logits as functions, which is 1 if they are equal up to a factor. It is computed "
    "from the weights, for Gaussian inputs with the mean and covariance of the training data."
)


def opening(runs: Runs) -> list[str]:
    """About the regime at which the page's menus start. At least one model must have finished."""
    record = runs.record(ClassifierRecord)
    if record.interactions is None:
        return _image_opening(runs, record)
    return table_opening(runs, record.interactions)


def scores(rows: pd.DataFrame) -> dict[str, str]:
    """The cells of a summary's row."""
    return {
        "Accuracy, %": spread(100 * rows["accuracy"], 2),
        **({"Linear part, %": spread(100 * rows[LINEAR_ACCURACY], 2)} if LINEAR_ACCURACY in rows else {}),
        "Rank (embedding)": spread(rows["effective_rank_embed"], 1),
        "Rank (input)": spread(rows["effective_rank_input"], 1),
    }


def sections(runs: Runs, summary: pd.DataFrame) -> list[Section]:
    record = runs.record(ClassifierRecord)
    spectra = [_rank_section(runs, summary), *_spectrum_sections(runs)]
    training = training_sections(runs, record.over_training, _SEED_COSINE, "logits")
    if record.interactions is not None:
        return [terms_section(runs, record.interactions), *linear_part_sections(runs), *spectra, *training]
    return [_eigenvector_section(runs, record), *spectra, _prediction_section(runs, record), *training]


def _image_opening(runs: Runs, record: ClassifierRecord) -> list[str]:
    regime = runs.table.loc[record.pictured[-1], "regime"]
    models = finished_models(runs, regime)
    accuracy = f"{accuracy_clause(runs, models)}; {baseline(runs.results['data'])}."
    curve = record.truncation.input[models.index].mean(0)
    enough = 1 + int(np.argmax(curve >= curve[-1] - _TOLERANCE))
    if enough < len(curve):
        accuracy += (
            f" With only {enough} of each class's {len(curve)} eigenvectors, the accuracy is {curve[enough - 1]:.1%}."
        )

    eigenvectors = _strokes(runs, regime)
    ranks = means_by(runs.table, "regime")["effective_rank_input"].dropna()
    if len(ranks) > 1:
        eigenvectors += (
            f" The effective rank over the pixels runs from {ranks.min():.1f} in regime “{ranks.idxmin()}” to "
            f"{ranks.max():.1f} in “{ranks.idxmax()}”."
        )
    return [accuracy, eigenvectors.strip()] if eigenvectors else [accuracy]


def _strokes(runs: Runs, regime: str) -> str:
    """Nothing for a run that lacks the measure, or whose images are so small that the strokes span most of them."""
    chance = STROKES / math.prod(runs.results["data"]["image_shape"])
    if "stroke_share" not in runs.table or chance > 0.5:
        return ""
    models = finished_models(runs, regime)
    return (
        f"The {STROKES} patterns that best describe a class's test images can rebuild "
        f"{models['stroke_share'].mean():.0%} of its top positive eigenvector. Another class's patterns rebuild "
        f"{models['stroke_share_control'].mean():.0%} of it, and any {STROKES} rebuild {chance:.0%} of white noise."
    )


def _rank_section(runs: Runs, summary: pd.DataFrame) -> Section:
    inputs = "columns" if "features" in runs.results["data"] else "pixels"
    about = (
        "Each class's logit is a quadratic form, and its effective rank counts the eigenvalues that matter. "
        "The rank depends on the basis: the embedding basis is the model's own coordinates, "
        f"and the input basis is the {inputs}, where the rank belongs to the function alone."
    )
    if not trained_here(runs):
        return Section("Accuracy and effective rank", about, [Table(summary)])
    picture = Picture("accuracy_vs_rank", regimes.accuracy_vs_rank(runs), "A point per model.")
    return Section("Accuracy against effective rank", about, [Table(summary), picture])


def _spectrum_sections(runs: Runs) -> list[Section]:
    return [
        Section(
            "Spectra",
            "How fast the eigenvalues fall off.",
            [Picture("spectra", regimes.spectra(runs), f"Averaged over classes. {band_caption(runs)}")],
        ),
        Section(
            "Truncation",
            "The classifier when each class keeps only its eigenvectors of largest |eigenvalue|.",
            [Picture("truncation", regimes.truncation(runs), band_caption(runs))],
        ),
    ]


def _eigenvector_section(runs: Runs, record: ClassifierRecord) -> Section:
    classes = runs.results["data"]["classes"]
    shape = runs.results["data"]["image_shape"]
    spectra = record.pictured_spectra()
    menu = _menu(runs, record)
    panels: dict[tuple[int, ...], list[Element]] = {}
    for option, (place, row) in enumerate(menu):
        spectrum = spectra[place]
        figure = images.eigenvectors(spectrum, image_shape=shape, classes=classes)
        caption = f"For {_name(row)}. Above each image is its eigenvalue."
        panels[option, 0] = [Picture(f"eigenvectors_{place}_{row.regime}", figure, caption)]
        for sign, word in ((+1, "Positive"), (-1, "Negative")):
            for output, (values, vectors) in enumerate(zip(*leading(spectrum, sign, 6), strict=True)):
                pairs = zip(values, vectors, strict=True)
                tiles = [(vector.reshape(shape), f"{value:+.3g}") for value, vector in pairs if np.isfinite(value)]
                title = f"{word} eigenvalues of class {classes[output]}, {_name(row)}"
                panels.setdefault((option, output + 1), []).append(Tiles(title, tiles))
    about = (
        "In the input basis. An image that overlaps an eigenvector raises the class's logit if the eigenvalue "
        "is positive, and lowers it if negative. The overlap is squared, so swapping red and blue changes nothing."
    )
    chooser = Chooser({"Regime": [row.regime for _, row in menu], "Class": ["all", *classes]}, panels)
    return Section("Eigenvectors", about, [chooser])


def _prediction_section(runs: Runs, record: ClassifierRecord) -> Section:
    data = runs.results["data"]
    predictions = record.explained
    assert predictions is not None
    menu = _menu(runs, record)
    panels: dict[tuple[int, ...], list[Element]] = {}
    for option, (place, row) in enumerate(menu):
        for example, index in enumerate(predictions.index[place]):
            explained = predictions.explanation(place, example)
            label = predictions.label[place, example]
            figure = images.explanation(
                explained, image_shape=data["image_shape"], classes=data["classes"], label=label
            )
            caption = f"Test image {index}; {_name(row)}."
            name = f"prediction_{place}_{row.regime}_{example}"
            panels.setdefault((option,), []).append(Picture(name, figure, caption))
    about = (
        "A logit is exactly the sum of eigenvalue · (eigenvector · image)² over the class's eigenvectors, "
        "plus any bias and residual terms. "
        "These are the largest terms for the first two test images, and for the model's first mistake after them."
    )
    return Section("Single predictions", about, [Chooser({"Regime": [row.regime for _, row in menu]}, panels)])


def _menu(runs: Runs, record: ClassifierRecord) -> list[tuple[int, pd.Series]]:
    """Each pictured model's place and row, from the last regime, which is by default the fully regularised one."""
    return [(place, runs.table.loc[index]) for place, index in enumerate(record.pictured)][::-1]


def _name(row: pd.Series) -> str:
    return f"regime {row.regime}, seed {row.seed}" if "seed" in row else f"model {row.regime}"
