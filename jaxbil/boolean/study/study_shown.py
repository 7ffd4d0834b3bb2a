"""Choosing the nets that the page opens."""

import numpy as np
import pandas as pd

from jaxbil.boolean.net import BooleanNet
from jaxbil.boolean.recovery.recover import agreement, recover_formula
from jaxbil.boolean.study.config import AXES
from jaxbil.boolean.study.measure_record import ShownNet
from jaxbil.boolean.study.problems_data import SampledData
from jaxbil.sweep.engine import Trained

_MOST_SHOWN = 6


def shown_nets(trained: Trained, data: SampledData, table: pd.DataFrame) -> list[ShownNet]:
    """The first finished seed at a few points of the grid, evenly spaced."""
    candidates = table[~table["diverged"]].drop_duplicates(list(AXES)).index
    places = np.linspace(0, len(candidates) - 1, _MOST_SHOWN).round().astype(int)
    indices = candidates[np.unique(places)].tolist()

    nets = []
    for index in indices:
        row = table.loc[index]
        weights = trained.weights(index)
        agreement_table = None
        if pd.notna(row.get("agreement")):
            agreement_table = agreement(BooleanNet(weights), row["recovered"], output=0)
        support = _support(BooleanNet(weights)) if pd.notna(row.get("exact_from_weights")) else None
        start = None
        if index == indices[0] and row["model"] == "relu":
            start = {name: copies[0] for name, copies in trained.kept(index).items()} or None
        nets.append(ShownNet(index, weights, data.problems[index].formulas, agreement_table, support, start))
    return nets


def _support(model: BooleanNet) -> pd.DataFrame | None:
    """With the lists of neurons as text, which can be stored. A constant has no clauses."""
    support = recover_formula(model, output=0, method="weights", warn=False).support
    for column in ("firing", "silenced"):
        support[column] = [" ".join(map(str, neurons)) or "none" for neurons in support[column]]
    # Stored tables with the column `logit` hold estimates, which the page must not take for these.
    support = support.rename(columns={"logit": "mean_logit", "near_miss_logit": "mean_near_miss_logit"})
    return support if len(support) else None
