"""Decompose every classifier, and collect the numbers that the table, claims and figures use."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.classifiers.analyses.eigenvectors import (
    class_strokes,
    class_templates,
    decompose_through,
    leading,
    roughness,
    stroke_shares,
    template_match,
)
from jaxbil.classifiers.analyses.eigenvectors_explanation import Explanation, explain
from jaxbil.classifiers.analyses.eigenvectors_truncation import truncation_accuracy
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.studies.vision.columns import LINEAR_ACCURACY, interaction_table, linear_accuracies
from jaxbil.classifiers.studies.vision.deep_record import DeepRecord
from jaxbil.classifiers.studies.vision.measure_classifier_record import ByBasis, ClassifierRecord, Predictions
from jaxbil.runtime.resources import release_free_memory
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.closed_form import similarity
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import Spectrum, effective_rank

Record = TypeVar("Record", ClassifierRecord, DeepRecord)

KEPT = 20  # eigenvectors a class, which the reproduction study finds to be enough
ACCURACY_WHEN_TRUNCATED = f"accuracy_top{KEPT}"
TOO_FEW = 2  # the control of that claim
ACCURACY_WITH_TOO_FEW = f"accuracy_top{TOO_FEW}"
_SAVED_VECTORS = 32
_MEASURES = (
    "accuracy",
    "effective_rank_embed",
    "effective_rank_input",
    "train_loss",
    "test_loss",
    ACCURACY_WHEN_TRUNCATED,
    "template_match",
    "roughness",
    "seed_similarity",
    ACCURACY_WITH_TOO_FEW,
    "stroke_share",
    "stroke_share_control",
    "seed_similarity_control",
)


@dataclasses.dataclass(frozen=True)
class _Pictures:
    """One model's leading eigenpairs, and its account of some test examples."""

    spectrum: Spectrum
    examples: np.ndarray
    explanations: list[Explanation]


def measure_sweep(trained: Trained, data: Dataset, progress: bool) -> tuple[pd.DataFrame, ClassifierRecord]:
    """`measure`, with the members' training curves and last losses."""
    indices = range(len(trained.members))
    models = {i: BilinearMLP.from_weights(trained.weights(i)) for i in indices if not trained.diverged(i)}
    width = len(trained.weights(0)["embed.weight"])
    table, record = measure(pd.DataFrame(trained.members), models, width, data, progress)
    return with_training(trained, table, record)


def with_training(trained: Trained, table: pd.DataFrame, record: Record) -> tuple[pd.DataFrame, Record]:
    history = {name: np.stack([trained.history(index)[name] for index in table.index]) for name in trained.history(0)}
    table["train_loss"] = np.where(table["diverged"], np.nan, history["loss"][:, -1].astype(float))
    table["test_loss"] = np.where(table["diverged"], np.nan, history["test_loss"][:, -1].astype(float))
    return table, dataclasses.replace(record, history=history)


def measure(
    settings: pd.DataFrame, models: Mapping[int, BilinearMLP], width: int, data: Dataset, progress: bool
) -> tuple[pd.DataFrame, ClassifierRecord]:
    """`settings` has a row with a `regime` for each model. The rows that `models` lacks diverged, and get NaN."""
    table = settings.assign(**dict.fromkeys(_MEASURES, np.nan), diverged=~settings.index.isin(list(models)))
    finished = table[~table["diverged"]]
    shown = finished.drop_duplicates("regime").index
    sizes = (width, min(width, data.train.x.shape[1]))
    values = ByBasis(*(np.full((len(table), len(data.classes), size), np.nan, np.float32) for size in sizes))
    truncation = ByBasis(*(np.full((len(table), size), np.nan) for size in sizes))

    x, y = data.test
    templates = class_templates(*data.train, len(data.classes))
    strokes = [] if data.features else class_strokes(x, y, len(data.classes))
    pictures = []
    for index, model in tqdm(models.items(), "Decomposing", unit="model", disable=not progress):
        embed = model.embed[...]
        form = model.interaction("embed")
        in_embed = decompose(form, progress=False)
        in_input, input_ranks = decompose_through(form, embed)
        values.embed[index] = in_embed.values
        values.input[index] = in_input.values
        truncation.embed[index] = truncation_accuracy(in_embed, x @ np.asarray(embed).T, y)
        truncation.input[index] = truncation_accuracy(in_input, x, y)

        predictions = np.asarray(model(x)).argmax(-1)
        row = {
            "accuracy": np.mean(predictions == y),
            "effective_rank_embed": np.nanmean(effective_rank(in_embed)),
            "effective_rank_input": np.nanmean(input_ranks),
            ACCURACY_WHEN_TRUNCATED: truncation.embed[index, :KEPT][-1],
            ACCURACY_WITH_TOO_FEW: truncation.embed[index, :TOO_FEW][-1],
        }
        if not data.features:
            top_positive = leading(in_input, +1, 1)[1][:, 0]
            row["template_match"] = template_match(top_positive, templates)
            row["stroke_share"], row["stroke_share_control"] = stroke_shares(top_positive, strokes)
            row["roughness"] = roughness(top_positive.reshape(-1, *data.image_shape))
        table.loc[index, list(row)] = [float(value) for value in row.values()]
        if index in shown:
            pictures.append(_pictures(in_input, data.test, predictions))
        release_free_memory()
    for _, regime in finished.groupby("regime"):
        similarities = _seed_similarity([models[index] for index in regime.index])
        table.loc[regime.index, ["seed_similarity", "seed_similarity_control"]] = similarities

    record = ClassifierRecord(history={}, values=values, truncation=truncation, shown=shown.to_numpy())
    if data.features:
        table[LINEAR_ACCURACY] = linear_accuracies(models, data)
        record = dataclasses.replace(record, interactions=interaction_table(finished["regime"], models, data))
    return table, _with_pictures(record, pictures, y) if pictures else record


def _seed_similarity(models: list[BilinearMLP]) -> np.ndarray:
    """[models, 2]: the mean Quadratic Form Similarity with the other models, of the same class and of other classes."""
    forms = [model.interaction() for model in models]
    totals = np.zeros((len(forms), 2))
    for a, b in itertools.combinations(range(len(forms)), 2):
        by_classes = np.asarray(similarity(forms[a], forms[b]))
        is_same = np.eye(len(by_classes), dtype=bool)
        totals[[a, b]] += np.nanmean(by_classes[is_same]), np.nanmean(by_classes[~is_same])
    return totals / (len(forms) - 1) if len(forms) > 1 else np.full((1, 2), np.nan)


def _pictures(spectrum: Spectrum, test: Split, predictions: np.ndarray) -> _Pictures:
    """The examples are the first two test images, and the model's first mistake after them."""
    later_mistakes = 2 + np.flatnonzero(predictions[2:] != test.y[2:])
    third = later_mistakes[0] if len(later_mistakes) else 2
    examples = np.minimum([0, 1, third], len(test.y) - 1)
    explanations = [explain(spectrum, test.x[example]) for example in examples]
    return _Pictures(spectrum.truncate(min(_SAVED_VECTORS, spectrum.k)), examples, explanations)


def _with_pictures(record: ClassifierRecord, pictures: Sequence[_Pictures], labels: np.ndarray) -> ClassifierRecord:
    def stacked(field: str) -> np.ndarray:
        return np.array([[getattr(explanation, field) for explanation in model.explanations] for model in pictures])

    examples = np.stack([model.examples for model in pictures])
    return dataclasses.replace(
        record,
        shown_values=np.stack([model.spectrum.values for model in pictures]),
        shown_vectors=np.stack([model.spectrum.vectors for model in pictures]),
        explained=Predictions(examples, labels[examples], Explanation(*map(stacked, Explanation._fields))),
    )
