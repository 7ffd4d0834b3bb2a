"""What a page says about classifiers of one layer, wherever they were trained."""

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import leading
from jaxbil.classifiers.figures import images, regimes
from jaxbil.classifiers.studies.images_page import baseline, means_by
from jaxbil.classifiers.studies.vision import strokes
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
from jaxbil.report.drawing import Figure, gallery, short_labels
from jaxbil.report.page import Chooser, Element, Picture, Section, Table, Tiles, spread
from jaxbil.study.runs import Runs
from jaxbil.tensor.spectrum import Spectrum

_TOLERANCE = 0.01  # of accuracy, which truncation may cost
_TILES = 6  # in a row
_SIDE_BY_SIDE = "all, side by side"
_LONGEST_REGIME = 40  # in a figure


def opening(runs: Runs) -> list[str]:
    """About the first regime of the page's menus. At least one model must have finished."""
    record = runs.record(ClassifierRecord)
    if record.interactions is None:
        return _image_opening(runs, record)
    return table_opening(runs, record.interactions, record.pictured)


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
    training = training_sections(runs, record.over_training, "logits")
    if record.interactions is not None:
        terms = terms_section(runs, record.interactions, record.pictured)
        return [terms, *linear_part_sections(runs), *spectra, *training]
    eigenvectors = [_eigenvector_section(runs, record), *strokes.sections(runs)]
    return [*eigenvectors, *spectra, _prediction_section(runs, record), *training]


def _image_opening(runs: Runs, record: ClassifierRecord) -> list[str]:
    regime = runs.table.loc[record.pictured[-1], "regime"]
    models = finished_models(runs, regime)
    accuracy = f"{accuracy_clause(runs, models)}; {baseline(runs.results['data'])}."
    count = np.isfinite(record.values.input[record.pictured[-1], 0]).sum()
    curve = record.truncation.input[models.index, :count].mean(0)
    enough = 1 + int(np.argmax(curve >= curve[-1] - _TOLERANCE))
    if enough < len(curve):
        accuracy += (
            f" With only {enough} of each class's {len(curve)} eigenvectors, the accuracy is {curve[enough - 1]:.1%}."
        )

    eigenvectors = strokes.finding(runs, regime)
    ranks = means_by(runs.table, "regime")["effective_rank_input"].dropna()
    if len(ranks) > 1:
        eigenvectors += (
            f" The effective rank over the pixels runs from {ranks.min():.1f} in regime “{ranks.idxmin()}” to "
            f"{ranks.max():.1f} in “{ranks.idxmax()}”."
        )
    return [accuracy, eigenvectors.strip()] if eigenvectors else [accuracy]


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


def top_eigenvectors(runs: Runs, record: ClassifierRecord) -> Figure:
    """Each class's top positive eigenvector, with a row for each regime."""
    data = runs.results["data"]
    rows, spectra = zip(*_in_table_order(record), strict=True)
    tops = [leading(spectrum, +1, 1)[1].reshape(-1, *data["image_shape"]) for spectrum in spectra]
    return gallery(tops, short_labels(runs.table["regime"][list(rows)], _LONGEST_REGIME), data["classes"])


def _in_table_order(record: ClassifierRecord) -> list[tuple[int, Spectrum]]:
    """Each pictured model's row and spectrum."""
    return sorted(zip(record.pictured.tolist(), record.pictured_spectra(), strict=True), key=lambda pair: pair[0])


def _eigenvector_section(runs: Runs, record: ClassifierRecord) -> Section:
    classes = runs.results["data"]["classes"]
    shape = runs.results["data"]["image_shape"]
    spectra = record.pictured_spectra()
    menu = _menu(runs, record)
    # For each option of the first menu, a panel for all classes and then one for each.
    views: list[list[list[Element]]] = []
    options = [row.regime for _, row in menu]
    for place, row in menu:
        figure = images.eigenvectors(spectra[place], image_shape=shape, classes=classes)
        caption = f"For {_name(row)}. Above each image is its eigenvalue."
        views.append([[Picture(f"eigenvectors_{place}_{row.regime}", figure, caption)]])
        for name, *both in zip(classes, *(_tiles(spectra[place], sign, shape) for sign in (+1, -1)), strict=True):
            titles = (f"{word} eigenvalues of class {name}, {_name(row)}" for word in ("Positive", "Negative"))
            views[-1].append(list(map(Tiles, titles, both)))
    if len(menu) > 1:
        views.insert(0, _side_by_side(runs, record))
        options.insert(0, _SIDE_BY_SIDE)
    panels: dict[tuple[int, ...], list[Element]] = {
        (option, output): parts for option, view in enumerate(views) for output, parts in enumerate(view)
    }
    about = (
        "In the input basis. An image that overlaps an eigenvector raises the class's logit if the eigenvalue "
        "is positive, and lowers it if negative. The overlap is squared, so swapping red and blue changes nothing."
    )
    return Section("Eigenvectors", about, [Chooser({"Regime": options, "Class": ["all", *classes]}, panels)])


def _side_by_side(runs: Runs, record: ClassifierRecord) -> list[list[Element]]:
    """A panel for all classes and then one for each, with a row for each regime."""
    data = runs.results["data"]
    caption = "Each class's top positive eigenvector, for the first seed of each regime. Choose a class to see more."
    by_class: list[list[Element]] = [[] for _ in data["classes"]]
    for index, spectrum in _in_table_order(record):
        ends = (_tiles(spectrum, sign, data["image_shape"], _TILES // 2) for sign in (+1, -1))
        for panel, name, positive, negative in zip(by_class, data["classes"], *ends, strict=True):
            title = f"Positive and negative eigenvalues of class {name}, {_name(runs.table.loc[index])}"
            panel.append(Tiles(title, positive + negative))
    return [[Picture("regimes", top_eigenvectors(runs, record), caption)], *by_class]


def _tiles(spectrum: Spectrum, sign: int, shape: list[int], count: int = _TILES) -> list[list[tuple[np.ndarray, str]]]:
    """For each class, its leading eigenvectors of that sign, with their eigenvalues."""
    return [
        [(vector.reshape(shape), f"{value:+.3g}") for value, vector in zip(*pairs, strict=True) if np.isfinite(value)]
        for pairs in zip(*leading(spectrum, sign, count), strict=True)
    ]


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
    # In some stored runs, each model explains a mistake of its own.
    is_shared = len(menu) > 1 and (predictions.index == predictions.index[0]).all()
    third = "the later one that most of these models get wrong" if is_shared else "the model's first mistake after them"
    about = (
        "A logit is exactly the sum of eigenvalue · (eigenvector · image)² over the class's eigenvectors, "
        "plus any bias and residual terms. "
        f"These are the largest terms for the first two test images, and for {third}."
    )
    return Section("Single predictions", about, [Chooser({"Regime": [row.regime for _, row in menu]}, panels)])


def _menu(runs: Runs, record: ClassifierRecord) -> list[tuple[int, pd.Series]]:
    """Each pictured model's place and row, from the one that leads. By default that is the fully regularised one."""
    return [(place, runs.table.loc[index]) for place, index in enumerate(record.pictured)][::-1]


def _name(row: pd.Series) -> str:
    return f"regime {row.regime}, seed {row.seed}" if "seed" in row else f"model {row.regime}"
