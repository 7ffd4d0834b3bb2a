"""The similarity of whole classifiers across seeds, in a run's table and on its page."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.similarity_seed_similarity import seed_similarity
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.report.page import Section, Table, number
from jaxbil.tensor.bilinear_mlp import BilinearMLP

_COLUMNS = {"model_similarity": "Similarity", "model_similarity_control": "With shuffled inputs"}
_SAMPLE = 2000


def training_sample(data: Dataset, count: int) -> np.ndarray:
    """At most that many training inputs, evenly spaced, since a file may be sorted by class."""
    return data.train.x[:: -(-len(data.train.x) // count)]


def with_seed_similarity(table: pd.DataFrame, models: Mapping[int, BilinearMLP], data: Dataset) -> pd.DataFrame:
    table = table.assign(**dict.fromkeys(_COLUMNS, np.nan))
    sample = training_sample(data, _SAMPLE)
    for _, rows in table[~table["diverged"]].groupby("regime"):
        chains = [models[index].chain() for index in rows.index]
        table.loc[rows.index, list(_COLUMNS)] = np.transpose(seed_similarity(chains, sample))
    return table


def seed_sections(table: pd.DataFrame, is_deep: bool) -> list[Section]:
    """None with a single seed, or for a stored run that has not measured this."""
    if "model_similarity" not in table or table["model_similarity"].isna().all():
        return []
    about = (
        "The cosine of two seeds' logits as functions, which is 1 if they are equal up to a factor. It is computed "
        "from the weights, for Gaussian inputs with the mean and covariance of the training data."
    )
    if is_deep:
        about = (
            "The cosine of two seeds' coefficients, written out over inputs with the mean and covariance of the "
            "training data. At 1 the nets compute the same up to a factor, but nets that agree may still score low."
        )
    rows = pd.DataFrame(
        {"Regime": regime, **{name: number(models[column].mean()) for column, name in _COLUMNS.items()}}
        for regime, models in table.groupby("regime", sort=False)
    )
    control = (
        "Two parts are left out, since they would make unlike nets look alike: what all classes' logits share, and "
        "each logit's value on the mean input. "
        "As a control, one of the two nets reads its inputs in a shuffled order."
    )
    return [Section("Similarity across seeds", f"{about} {control}", [Table(rows)])]
