"""Figures stay legible with users' long names, and explain their colours."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, random_form
from matplotlib.colors import to_hex
from matplotlib.text import Text

import jaxbil
from jaxbil import plots
from jaxbil.classifiers.studies import cp_page
from jaxbil.classifiers.studies.vision.columns_page import terms_section
from jaxbil.report.drawing import MISSING, gallery

NAMES = [f"Specimen number {number} of the northern collection" for number in range(12)]


@pytest.fixture
def legible_texts(monkeypatch):
    """The texts of a figure, none of which may overprint another or leave the figure."""
    boxes = {}
    draw = Text.draw

    def recording(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            boxes[text] = text.get_window_extent(renderer).padded(-1)

    def legible_texts(figure):
        boxes.clear()
        figure.draw_without_rendering()
        assert [(a, b) for a, b in itertools.combinations(boxes, 2) if boxes[a].overlaps(boxes[b])] == []
        assert [text for text, box in boxes.items() if figure.bbox.count_contains(box.corners()) < 4] == []
        return [text.get_text() for text in boxes]

    monkeypatch.setattr(Text, "draw", recording)
    return legible_texts


def test_eigenvectors_of_many_classes_with_long_names(legible_texts):
    spectrum = jaxbil.decompose(random_form(inputs=9, outputs=len(NAMES)))
    figure = plots.eigenvectors(spectrum, classes=NAMES, count=1)
    texts = legible_texts(figure)
    assert len({text for text in texts if text.startswith("Specimen")}) == len(NAMES)
    assert {"negative", "zero", "positive"} <= set(texts)
    assert figure.get_figwidth() < 11


@pytest.mark.parametrize(("columns", "shape"), [(12, (4, 4)), (1, (4, 4, 3))])
def test_a_gallery_has_its_labels_and_a_key(columns, shape, legible_texts):
    texts = legible_texts(gallery(np.ones((2, columns, *shape)), ["a", "b"], NAMES[:columns]))
    assert len({text for text in texts if text.startswith("Specimen")}) == columns
    assert {"a", "b", "negative", "zero", "positive"} <= set(texts)


def test_cp_models_that_score_alike_are_named_apart(legible_texts):
    runs = jaxbil.load_runs(FIXTURES / "format-1" / "runs" / "cp")
    runs.table[["accuracy", "effective_rank_input"]] = [0.9, 2.0]
    picture = cp_page.make_page(runs).sections[0].parts[0]
    assert {"dense", "gated", "R = 2"} <= set(legible_texts(picture.figure))


def test_an_omitted_term_is_not_drawn_as_zero(legible_texts):
    runs = jaxbil.load_runs(FIXTURES / "format-1" / "runs" / "table")
    a, b, c = runs.results["data"]["features"] = NAMES[:3]
    terms = pd.DataFrame({"first": [a, b, a], "second": [b, c, ""], "value": [2.0, 0.0, 1.0], "deviation": 0.1})
    terms = terms.assign(regime=runs.table["regime"][0], **{"class": "False"})
    (chooser,) = terms_section(runs, terms, np.array([0])).parts
    figure = chooser.panels[0, 0][1].figure
    image = figure.axes[0].images[0]
    shades = np.apply_along_axis(to_hex, -1, image.to_rgba(image.get_array()))
    assert (shades == MISSING).tolist() == [[True, False, True], [False, True, False], [True, False, True]]
    assert "omitted" in legible_texts(figure)
    assert len({label.get_text() for label in figure.axes[0].get_yticklabels()}) == 3
