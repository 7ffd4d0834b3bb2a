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
    members = pd.DataFrame(trained.members)
    finished = members[[not trained.diverged(index) for index in members.index]]
    tables = []
    for regime, rows in finished.groupby("regime", sort=False):
        models = (BilinearMLP.from_weights(trained.weights(index)) for index in rows.index)
        forms = [model.interaction().compose(after=less_mean_logit).homogeneous() for model in models]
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
    return pd.concat(tables, ignore_index=True) if tables else None
