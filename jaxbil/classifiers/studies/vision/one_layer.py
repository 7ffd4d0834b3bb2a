"""Classifiers of one layer: decompose each, and collect the numbers that the table, claims and figures use."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.classifiers.analyses.eigenvectors import (
    at_most,
    class_strokes,
    class_templates,
    decompose_through,
    leading,
    roughness,
    stroke_shares,
    template_match,
)
from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.classifiers.analyses.predictions import Explanation, explain, most_mistaken, truncation_accuracy
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.studies.vision.columns import LINEAR_ACCURACY, interaction_table, linear_accuracies
from jaxbil.runtime.resources import release_free_memory
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.closed_form import similarity
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import Spectrum, effective_rank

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
class ByBasis:
    """The same measure in the model's own coordinates, and over its inputs."""

    embed: np.ndarray
    input: np.ndarray


@dataclasses.dataclass(frozen=True)
class Predictions:
    """Some test examples of each pictured model. Every array starts with the axes [pictured, examples]."""

    index: np.ndarray
    label: np.ndarray
    explanations: Explanation

    STORED_AS: ClassVar = {"explanations": ""}

    def explanation(self, place: int, example: int) -> Explanation:
        return Explanation(*(array[place, example] for array in self.explanations))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierRecord:
    """`history`, `values` and `truncation` have a row per model, which is NaN if it diverged.

    `pictured` lists the models that the page draws. The fields after it follow that list, and are None if it is
    empty. `interactions` is for a table of named features, and `over_training` for a run that kept weights.
    """

    history: dict[str, np.ndarray]
    values: ByBasis
    truncation: ByBasis
    pictured: np.ndarray
    pictured_values: np.ndarray | None = None
    pictured_vectors: np.ndarray | None = None
    explained: Predictions | None = None
    interactions: pd.DataFrame | None = None
    over_training: TrainingSpectra | None = None

    STORED_AS: ClassVar = {"pictured": "shown", "pictured_values": "shown_values", "pictured_vectors": "shown_vectors"}

    def pictured_spectra(self) -> list[Spectrum]:
        """Each pictured model's leading eigenpairs, in the input basis."""
        if self.pictured_values is None or self.pictured_vectors is None:
            return []
        return list(map(Spectrum, self.pictured_values, self.pictured_vectors))


@dataclasses.dataclass(frozen=True)
class _Pictures:
    """One model's leading eigenpairs, and its account of some test examples."""

    spectrum: Spectrum
    examples: np.ndarray
    explanations: list[Explanation]


def measure(
    settings: pd.DataFrame, models: Mapping[int, BilinearMLP], widths: Sequence[int], data: Dataset, progress: bool
) -> tuple[pd.DataFrame, ClassifierRecord]:
    """`settings` has a row with a `regime` for each model. The rows that `models` lacks diverged, and get NaN.

    `widths` are those of a model's chain.
    """
    table = settings.assign(**dict.fromkeys(_MEASURES, np.nan), diverged=~settings.index.isin(list(models)))
    finished = table[~table["diverged"]]
    pictured = finished.drop_duplicates("regime").index
    sizes = (widths[0], min(widths[0], data.train.x.shape[1]))
    values = ByBasis(*(np.full((len(table), len(data.classes), size), np.nan, np.float32) for size in sizes))
    truncation = ByBasis(*(np.full((len(table), size), np.nan) for size in sizes))

    x, y = data.test
    templates = class_templates(*data.train, len(data.classes))
    strokes = [] if data.features else class_strokes(x, y, len(data.classes))
    predictions = {index: np.asarray(model(x)).argmax(-1) for index, model in models.items()}
    examples = _examples([predictions[index] for index in pictured], y)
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

        row = {
            "accuracy": np.mean(predictions[index] == y),
            "effective_rank_embed": np.nanmean(effective_rank(in_embed)),
            "effective_rank_input": np.nanmean(input_ranks),
            **truncated_accuracies(truncation.embed[index]),
        }
        if not data.features:
            top_positive = leading(in_input, +1, 1)[1][:, 0]
            row["template_match"] = template_match(top_positive, templates)
            row["stroke_share"], row["stroke_share_control"] = stroke_shares(top_positive, strokes)
            row["roughness"] = roughness(top_positive.reshape(-1, *data.image_shape))
        table.loc[index, list(row)] = [float(value) for value in row.values()]
        if index in pictured:
            explanations = [explain(in_input, x[example]) for example in examples]
            pictures.append(_Pictures(at_most(in_input, _SAVED_VECTORS), examples, explanations))
        release_free_memory()
    for _, regime in finished.groupby("regime"):
        similarities = _similarity_across_seeds([models[index] for index in regime.index])
        table.loc[regime.index, ["seed_similarity", "seed_similarity_control"]] = similarities

    record = ClassifierRecord(history={}, values=values, truncation=truncation, pictured=pictured.to_numpy())
    if data.features:
        table[LINEAR_ACCURACY] = linear_accuracies(models, data)
        record = dataclasses.replace(record, interactions=interaction_table(finished["regime"], models, data))
    return table, _with_pictures(record, pictures, y) if pictures else record


def truncated_accuracies(curve: np.ndarray) -> dict[str, float]:
    """The two points of `truncation_accuracy` that a run's table has."""
    return {ACCURACY_WHEN_TRUNCATED: curve[:KEPT][-1], ACCURACY_WITH_TOO_FEW: curve[:TOO_FEW][-1]}


def _similarity_across_seeds(models: list[BilinearMLP]) -> np.ndarray:
    """[models, 2]: the mean Quadratic Form Similarity with the other models, of the same class and of other classes."""
    forms = [model.interaction() for model in models]
    totals = np.zeros((len(forms), 2))
    for a, b in itertools.combinations(range(len(forms)), 2):
        by_classes = np.asarray(similarity(forms[a], forms[b]))
        is_same = np.eye(len(by_classes), dtype=bool)
        totals[[a, b]] += np.nanmean(by_classes[is_same]), np.nanmean(by_classes[~is_same])
    return totals / (len(forms) - 1) if len(forms) > 1 else np.full((1, 2), np.nan)


def _examples(predictions: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """The first two test images, and a mistake. All models get the same, so that they can be compared."""
    firsts = np.arange(min(2, len(labels)))
    return np.concatenate([firsts, most_mistaken(predictions, labels, firsts)[:1]])


def _with_pictures(record: ClassifierRecord, pictures: Sequence[_Pictures], labels: np.ndarray) -> ClassifierRecord:
    def stacked(field: str) -> np.ndarray:
        return np.array([[getattr(explanation, field) for explanation in model.explanations] for model in pictures])

    examples = np.stack([model.examples for model in pictures])
    return dataclasses.replace(
        record,
        pictured_values=np.stack([model.spectrum.values for model in pictures]),
        pictured_vectors=np.stack([model.spectrum.vectors for model in pictures]),
        explained=Predictions(examples, labels[examples], Explanation(*map(stacked, Explanation._fields))),
    )
