"""Classifiers of one layer: decompose each, and collect the numbers that the table, claims and figures use."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxbil.classifiers.analyses.eigenvectors import (
    class_strokes,
    class_templates,
    decompose_through,
    roughness,
    stroke_shares,
    template_match,
    within_span,
)
from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.classifiers.analyses.predictions import Explanation, explain, in_blocks, most_mistaken, truncation_hits
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.studies.images import stacked_with
from jaxbil.classifiers.studies.models import Models, Pair
from jaxbil.classifiers.studies.vision.columns import LINEAR_ACCURACY, interaction_table, linear_accuracies
from jaxbil.runtime import backends
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.closed_form import similarities
from jaxbil.tensor.decomposition import Solve
from jaxbil.tensor.spectrum import Spectrum, effective_rank, with_fixed_signs

KEPT = 20  # eigenvectors a class, which the reproduction study finds to be enough
ACCURACY_WHEN_TRUNCATED = f"accuracy_top{KEPT}"
TOO_FEW = 2  # the control of that claim
ACCURACY_WITH_TOO_FEW = f"accuracy_top{TOO_FEW}"
_SAVED_VECTORS = 32
_BLOCKS_AT_ONCE = 10  # of test examples: enough for the unsettled ones to fill a block, and few enough to stay in cache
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


class ByBasis(NamedTuple):
    """The same measure in the model's own coordinates, and over its inputs."""

    embed: Any
    input: Any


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

    Beside a wider model, a model's `values` end in NaN, its `truncation` stays level, and its pictures are zero.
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


class Decomposed(NamedTuple):
    """What the device computes of one model. `top_positive` has each class's eigenvector, or NaN if it has none."""

    is_right: Any
    values: ByBasis
    ranks: ByBasis
    hits: ByBasis
    top_positive: Any


class Measured(NamedTuple):
    """What is kept of one model. `row` has its cells of the table."""

    row: dict[str, np.ndarray]
    is_right: np.ndarray
    values: ByBasis
    truncation: ByBasis


def measure(models: Models, data: Dataset) -> tuple[pd.DataFrame, ClassifierRecord]:
    found = models.measured(Measured, lambda rows: _measured(models, rows, data))
    columns = [*_MEASURES, *([LINEAR_ACCURACY] if data.features else [])]
    table = models.with_measures({index: each.row for index, each in found.items()}, columns)
    table[["seed_similarity", "seed_similarity_control"]] = models.mean_with_other_seeds(
        "class-similarity", lambda rows: itertools.combinations(rows, 2), lambda pairs: _class_cosines(models, pairs)
    )

    no_values = np.empty((len(data.classes), 0), np.float32)
    diverged = Measured({}, np.empty(0), ByBasis(no_values, no_values), ByBasis(np.empty(0), np.empty(0)))
    rows = [found.get(index, diverged) for index in table.index]
    curves = (stacked_with(np.nan, of_basis) for of_basis in zip(*(row.truncation for row in rows), strict=True))
    record = ClassifierRecord(
        history={},
        values=ByBasis(*(stacked_with(np.nan, of_basis) for of_basis in zip(*(r.values for r in rows), strict=True))),
        truncation=ByBasis(*(pd.DataFrame(curve).ffill(axis=1).to_numpy() for curve in curves)),
        pictured=np.array(models.pictured, int),
        interactions=interaction_table(models, data) if data.features else None,
    )
    are_right = [found[index].is_right for index in models.pictured]
    return table, _with_pictures(record, models, are_right, data.test) if found else record


def decomposed(model: BilinearMLP, test: Split, solve: Solve) -> Decomposed:
    """For a compiled program. Everything reads the embedded examples, so they meet the wide inputs only once."""
    embed = model.embed[...]
    form = model.interaction("embed")
    narrow, basis = within_span(form, embed)
    in_embed, in_span = solve(form), solve(narrow)
    triangle = einsum("vi,iw->vw", embed, basis)

    def tested(y: Array, x: Array) -> tuple[ByBasis, Array]:
        spanned = einsum("bi,iw->bw", x, basis)
        embed_hits, is_right = truncation_hits(in_embed, einsum("bw,vw->bv", spanned, triangle), y, is_orthonormal=True)
        return ByBasis(embed_hits, truncation_hits(in_span, spanned, y, is_orthonormal=True)[0]), is_right

    hits, is_right = in_blocks(tested, _BLOCKS_AT_ONCE * backends.current().matmul_columns, test.y, test.x)
    top = in_span.values.argmax(1)
    top_vectors = einsum("ow,iw->oi", in_span.vectors[jnp.arange(len(top)), top], basis)
    return Decomposed(
        is_right=is_right,
        values=ByBasis(in_embed.values, in_span.values),
        ranks=ByBasis(effective_rank(in_embed), effective_rank(in_span)),
        hits=hits,
        top_positive=jnp.where(in_span.values.max(1, keepdims=True) > 0, top_vectors, jnp.nan),
    )


def _measured(models: Models, rows: list[int], data: Dataset) -> Iterator[tuple[int, Measured]]:
    x, y = data.test
    if data.features:
        linear = linear_accuracies(models, rows, data)
    else:
        templates = class_templates(*data.train, len(data.classes))
        strokes = class_strokes(x, y, len(data.classes))
    for index, found in models.in_chunks(rows, decomposed, data.test):
        truncation = ByBasis(*(hits / len(y) for hits in found.hits))
        row = {
            "accuracy": np.mean(found.is_right),
            "effective_rank_embed": np.nanmean(found.ranks.embed),
            "effective_rank_input": np.nanmean(found.ranks.input),
            **truncated_accuracies(truncation.embed),
        }
        if data.features:
            row[LINEAR_ACCURACY] = linear[index]
        else:
            row["template_match"] = template_match(found.top_positive, templates)
            row["stroke_share"], row["stroke_share_control"] = stroke_shares(found.top_positive, strokes)
            row["roughness"] = roughness(found.top_positive.reshape(-1, *data.image_shape))
        yield index, Measured(row, found.is_right, found.values, truncation)


def truncated_accuracies(curve: np.ndarray) -> dict[str, float]:
    """The two points of `truncation_accuracy` that a run's table has."""
    return {ACCURACY_WHEN_TRUNCATED: curve[:KEPT][-1], ACCURACY_WITH_TOO_FEW: curve[:TOO_FEW][-1]}


def _class_cosines(models: Models, pairs: list[Pair]) -> list[np.ndarray]:
    """For each pair, the mean Quadratic Form Similarity of a class with itself, and with the other classes."""
    forms = {index: models.model(index).interaction() for index in np.unique(pairs).tolist()}
    cosines = similarities(forms, pairs)
    is_same = np.eye(len(cosines[0]), dtype=bool)
    return [np.array([np.nanmean(each[is_same]), np.nanmean(each[~is_same])], float) for each in cosines]


def _examples(are_right: Sequence[np.ndarray]) -> np.ndarray:
    """The first two test images, and a mistake. All models get the same, so that they can be compared."""
    firsts = np.arange(min(2, len(are_right[0])))
    return np.concatenate([firsts, most_mistaken(are_right, firsts)[:1]])


def _input_spectrum(model: BilinearMLP, _: Any, solve: Solve) -> Spectrum:
    return decompose_through(model.interaction("embed"), model.embed[...], solve)[0]


def _with_pictures(
    record: ClassifierRecord, models: Models, are_right: Sequence[np.ndarray], test: Split
) -> ClassifierRecord:
    """With each pictured model's leading eigenpairs, and its account of some test examples."""
    examples = _examples(are_right)
    found = {}
    for row, spectrum in models.in_chunks(models.pictured, _input_spectrum, ()):
        values, vectors = (np.array(array[:, :_SAVED_VECTORS]) for array in (spectrum.values, spectrum.vectors))
        each = map(functools.partial(explain, jax.device_put(spectrum)), test.x[examples])
        explained = Explanation(*map(np.stack, zip(*each, strict=True)))
        found[row] = values, with_fixed_signs(vectors), explained._replace(vectors=with_fixed_signs(explained.vectors))
    values, vectors, explanations = zip(*(found[row] for row in models.pictured), strict=True)
    index = np.tile(examples, (len(values), 1))
    explained = Explanation(*(stacked_with(0, field) for field in zip(*explanations, strict=True)))
    return dataclasses.replace(
        record,
        pictured_values=stacked_with(0, values),
        pictured_vectors=stacked_with(0, vectors),
        explained=Predictions(index, test.y[index], explained),
    )
