"""For a table of named features: which of them interact."""

import numpy as np
import pandas as pd

from jaxbil.data.dataset import Dataset
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.sweep.engine import Trained

_TERMS = 200  # kept for each regime and class


def interaction_table(trained: Trained, data: Dataset) -> pd.DataFrame | None:
    """The largest coefficients of each class's logit, less the mean logit, which changes no prediction.

    A term is `first * second`, or `first` alone where `second` is empty. `value` and `deviation` are over seeds.
    """
    names = np.array([*(data.features or ()), ""])
    first, second = (indices[:-1] for indices in np.triu_indices(len(names)))  # the last term is the constant
    less_mean_logit = np.eye(len(data.classes)) - 1 / len(data.classes)
    same_column = _of_one_category_column(data)
    members = pd.DataFrame(trained.members)
    finished = members[[not trained.diverged(index) for index in members.index]]
    tables = []
    for regime, rows in finished.groupby("regime", sort=False):
        models = (BilinearMLP.from_weights(trained.weights(index)) for index in rows.index)
        forms = [model.interaction().compose(after=less_mean_logit).homogeneous() for model in models]
        for output, label in enumerate(data.classes):
            matrices = np.concatenate([form.select(output).matrices() for form in forms])
            coefficients = matrices * (2 - np.eye(len(names)))
            _fold_into_linear_terms(coefficients, data, same_column)
            terms = pd.DataFrame(coefficients[:, first, second])
            top = terms.mean().abs()[~same_column[first, second]].nlargest(_TERMS).index
            columns = {
                "first": names[first[top]],
                "second": names[second[top]],
                "value": terms[top].mean(),
                "deviation": terms[top].std(),
            }
            tables.append(pd.DataFrame({"regime": regime, "class": label, **columns}))
    return pd.concat(tables, ignore_index=True) if tables else None


def _of_one_category_column(data: Dataset) -> np.ndarray:
    """For each pair of features, with the constant last: do both stand for categories of one column?"""
    assert data.features is not None and data.standardisation is not None
    mean, deviation = data.standardisation
    levels: dict[str, list[int]] = {}
    for index, name in enumerate(data.features):
        column, equals, _ = name.partition("=")
        if equals:
            levels.setdefault(column, []).append(index)
    same_column = np.zeros((len(data.features) + 1,) * 2, bool)
    for indices in levels.values():
        values = (data.train.x[:, indices] * deviation[indices] + mean[indices]).round(3)
        if np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
            same_column[np.ix_(indices, indices)] = True
    return same_column


def _fold_into_linear_terms(coefficients: np.ndarray, data: Dataset, same_column: np.ndarray) -> None:
    """A row has one category of a column, so a product of two of its features is no interaction, but linear in them.

    With x = mean + deviation * z for a feature z, x_i * x_j is x_i if i is j, and otherwise 0.
    """
    assert data.standardisation is not None
    mean, deviation = data.standardisation
    linear = coefficients[:, :, -1]
    for i, j in zip(*np.nonzero(np.triu(same_column)), strict=True):
        product = coefficients[:, i, j]
        linear[:, i] += product * ((i == j) - mean[j]) / deviation[j]
        linear[:, j] -= product * mean[i] / deviation[i]
