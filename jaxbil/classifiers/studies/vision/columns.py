"""For a table of named features: which of them interact, and what is left of a model without its products."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.studies.models import Models
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import Solve
from jaxbil.tensor.interaction import symmetric_matrices

TERMS = 200  # kept for each regime and class
LINEAR_ACCURACY = "accuracy_linear"


def require_memory_for_terms(data: Dataset, seeds: int) -> None:
    """Refuse a table so wide that `interaction_table` cannot hold one class's matrices."""
    count = len(data.features or ())
    require_memory(
        (24 + 16 * seeds) * count**2, f"Ranking the products of {count:,} features", "Use fewer columns or seeds."
    )


def interaction_table(models: Models, data: Dataset) -> pd.DataFrame | None:
    """The largest coefficients of each output, in the pictured settings. A class's logit is less the mean logit.

    A term is `first * second`, or `first` alone where `second` is empty. `value` and `deviation` are over seeds.
    """
    names = np.array([*(data.features or ()), ""])
    first, second = (indices[:-1] for indices in np.triu_indices(len(names)))  # the last term is the constant
    outputs = len(data.classes)
    less_mean_logit = np.eye(outputs) - (1 / outputs if outputs > 1 else 0)
    regimes = models.table.loc[list(models.weights), "regime"]
    regimes = regimes[regimes.isin(regimes[list(models.pictured)])]
    linear_products = _linear_products(data)
    centring = _centring_of_categories(data)
    tables = []
    for regime, rows in regimes.groupby(regimes, sort=False):
        forms = [models.model(i).interaction().compose(after=less_mean_logit).homogeneous() for i in rows.index]
        for output, label in enumerate(data.classes):
            matrices = np.concatenate([form.select(output).matrices() for form in forms])
            coefficients = matrices * (2 - np.eye(len(names)))
            _fold_into_linear_terms(coefficients, data, linear_products)
            terms = pd.DataFrame(np.stack([(centring @ matrix @ centring)[first, second] for matrix in coefficients]))
            top = terms.mean().abs()[~linear_products[first, second]].nlargest(TERMS).index
            columns = {
                "first": names[first[top]],
                "second": names[second[top]],
                "value": terms[top].mean(),
                "deviation": terms[top].std(),
            }
            tables.append(pd.DataFrame({"regime": regime, "class": label, **columns}))
    return pd.concat(tables, ignore_index=True) if tables else None


def linear_accuracies(models: Models, rows: list[int], data: Dataset) -> dict[int, float]:
    """Each model's test accuracy with only its constants and the linear terms of `interaction_table`."""
    kept = _linear_products(data)
    kept[-1, :] = True
    kept[:, -1] = True
    x = np.pad(data.test.x, ((0, 0), (0, 1)), constant_values=1)
    answers = models.in_chunks(rows, _answers_with, (x, kept), more_bytes=4 * (3 * kept.size + 2 * x.size))
    return {index: float(np.mean(each == data.test.y)) for index, each in answers}


def _answers_with(model: BilinearMLP, data: tuple[Any, Any], _: Solve) -> jax.Array:
    """`data` has the rows, each ending in 1, and a mask of the products to keep."""
    x, kept = data
    form = model.interaction().homogeneous()

    def logit(out: jax.Array) -> jax.Array:
        matrix = symmetric_matrices(form.left.T, form.right, out[None])[0]
        return jnp.sum(einsum("bi,ij->bj", x, matrix * kept) * x, 1)

    return jax.lax.map(logit, form.out).argmax(0)


def _linear_products(data: Dataset) -> np.ndarray:
    """For each pair of features, with the constant last: is their product linear in them, and so no interaction?

    That holds for the square of a feature of 0 and 1, and for two categories of one column, of which a row has one.
    """
    count = data.train.x.shape[1]
    linear = np.zeros((count + 1, count + 1), bool)
    for index in range(count):
        linear[index, index] = np.array_equal(np.unique(_as_given(data, [index])), (0, 1))
    for indices in _categories(data):
        linear[np.ix_(indices, indices)] = True
    return linear


def _centring_of_categories(data: Dataset) -> csr_array:
    """The projection that takes out of a column's coefficients the part that cancels between its categories.

    A row has one category, so the standardised ones, each times its deviation, add up to zero. The loss does
    not see that part, and it would be listed as large terms that have no effect.
    """
    assert data.standardisation is not None
    _, deviation = data.standardisation
    projection = np.eye(len(deviation) + 1)
    for indices in _categories(data):
        cancelling = deviation[indices] / np.linalg.norm(deviation[indices])
        projection[np.ix_(indices, indices)] -= np.outer(cancelling, cancelling)
    return csr_array(projection)


def _categories(data: Dataset) -> list[list[int]]:
    """The features of each column of categories."""
    levels: dict[str, list[int]] = {}
    for index, name in enumerate(data.features or ()):
        column, equals, _ = name.partition("=")
        if equals:
            levels.setdefault(column, []).append(index)
    return [indices for indices in levels.values() if _is_one_hot(_as_given(data, indices))]


def _is_one_hot(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all())


def _as_given(data: Dataset, features: list[int]) -> np.ndarray:
    """Those features of the training rows, before they were standardised."""
    assert data.standardisation is not None
    mean, deviation = data.standardisation
    return (data.train.x[:, features] * deviation[features] + mean[features]).round(3)


def _fold_into_linear_terms(coefficients: np.ndarray, data: Dataset, linear_products: np.ndarray) -> None:
    """With x = mean + deviation * z for a feature z, such a product x_i * x_j is x_i if i is j, and otherwise 0."""
    assert data.standardisation is not None
    mean, deviation = data.standardisation
    linear = coefficients[:, :, -1]
    for i, j in zip(*np.nonzero(np.triu(linear_products)), strict=True):
        product = coefficients[:, i, j]
        linear[:, i] += product * ((i == j) - mean[j]) / deviation[j]
        linear[:, j] -= product * mean[i] / deviation[i]
