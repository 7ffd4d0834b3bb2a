"""What a page on classifiers says first. It is about the regime at which the page's menus start."""

import math

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import STROKES
from jaxbil.classifiers.studies.images_page import baseline, example_noun, means_by
from jaxbil.classifiers.studies.vision.columns import LINEAR_ACCURACY
from jaxbil.classifiers.studies.vision.columns_column_sections import by_accuracy, term_name
from jaxbil.classifiers.studies.vision.measure_classifier_record import ClassifierRecord
from jaxbil.study.runs import Runs

_TOLERANCE = 0.01  # of accuracy, which truncation may cost


def opening(runs: Runs) -> list[str]:
    """At least one model must have finished."""
    record = runs.record(ClassifierRecord)
    if record.interactions is None:
        return _image_opening(runs, record)
    return _table_opening(runs, record.interactions)


def _image_opening(runs: Runs, record: ClassifierRecord) -> list[str]:
    regime = runs.table.loc[record.shown[-1], "regime"]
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


def _table_opening(runs: Runs, terms: pd.DataFrame) -> list[str]:
    accuracies = by_accuracy(runs)["accuracy"]
    regime = accuracies.index[0]
    models = finished_models(runs, regime)
    accuracy = accuracy_clause(runs, models, _standing(accuracies))
    guessing = baseline(runs.results["data"])
    if LINEAR_ACCURACY in models:
        scores = f"{accuracy}. The linear part alone gets {models[LINEAR_ACCURACY].mean():.1%}, and {guessing}."
    else:
        scores = (
            f"{accuracy}; {guessing}. This run has not measured the linear part alone. To add that, delete "
            "results.json and repeat the training command, which reuses the trained weights."
        )
    if len(accuracies) > 1:
        scores += f" Picking the regime by this score flatters it: the regimes' mean is {accuracies.mean():.1%}."
    return [scores, _largest_terms(terms[terms["regime"] == regime])]


def _standing(accuracies: pd.Series) -> str:
    """How the first regime, which none beats, compares with the others."""
    if len(accuracies) == 1:
        return ""
    is_tied = np.isclose(accuracies.iloc[0], accuracies.iloc[1])
    return f", {'tied for ' if is_tied else ''}the most accurate of {len(accuracies)}"


def finished_models(runs: Runs, regime: str) -> pd.DataFrame:
    return runs.table[(runs.table["regime"] == regime) & ~runs.table["diverged"]]


def accuracy_clause(runs: Runs, models: pd.DataFrame, remark: str = "") -> str:
    """A model that was trained elsewhere has no seed, and no regime to speak of."""
    where = f"In regime {_described(models.iloc[0])}{remark}, the" if "seed" in models else "The"
    subject = "model gets" if len(models) == 1 else f"{len(models)} models get on average"
    return f"{where} {subject} {models['accuracy'].mean():.1%} of the test {example_noun(runs.results['data'])} right"


def _described(model: pd.Series) -> str:
    return f"“{model['regime']}” (input noise {model['noise']:g}, weight decay {model['weight_decay']:g})"


def _largest_terms(terms: pd.DataFrame) -> str:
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
        name = term_name(term["first"], term["second"])
        sentences.append(f"The largest {kind} is {name}, at {term['value']:+.3g} for class “{term['class']}”.")
    return " ".join(sentences)
