"""For a table of named features: which of them interact."""

import numpy as np
import pandas as pd

from jaxbil.data.dataset import Dataset
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.sweep.engine import Trained

_TERMS = 200  # kept for each regime and class


def feature_tables(trained: Trained, data: Dataset) -> dict[str, pd.DataFrame]:
    """The largest coefficients of each class's logit, less the mean logit, which changes no prediction.

    A term is `first * second`, or `first` alone where `second` is empty. `value` and `deviation` are over seeds.
    """
    names, classes = np.array([*(data.features or ()), ""]), len(data.classes)
    first, second = np.triu_indices(len(names))
    first, second = first[:-1], second[:-1]  # the constant is no feature's
    sound = pd.DataFrame(trained.members)[[not trained.diverged(index) for index in range(len(trained.members))]]
    tables = []
    for regime, rows in sound.groupby("regime", sort=False):
        models = (BilinearMLP.from_weights(trained.weights(index)) for index in rows.index)
        forms = [model.interaction().compose(after=np.eye(classes) - 1 / classes).homogeneous() for model in models]
        for output, label in enumerate(data.classes):
            matrices = np.concatenate([form.select(output).matrices() for form in forms])
            terms = pd.DataFrame(matrices[:, first, second] * np.where(first == second, 1, 2))
            top = terms.mean().abs().nlargest(_TERMS).index
            columns = {
                "first": names[first[top]],
                "second": names[second[top]],
                "value": terms[top].mean(),
                "deviation": terms[top].std(),
            }
            tables.append(pd.DataFrame({"regime": regime, "class": label, **columns}))
    return {"interactions": pd.concat(tables, ignore_index=True)} if tables else {}
