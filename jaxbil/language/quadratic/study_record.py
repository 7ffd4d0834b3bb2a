"""What a run stores of its fits' errors, in analysis.npz."""

import dataclasses

import pandas as pd


@dataclasses.dataclass(frozen=True)
class FitErrors:
    """On one text. `layers` has a row for each fit, and `losses` one for each way of replacing the MLPs.

    `outliers` is an `outlier_table` by `layer`. A stored run that counted those tokens has none.
    """

    layers: pd.DataFrame
    losses: pd.DataFrame
    outliers: pd.DataFrame | None = None


@dataclasses.dataclass(frozen=True)
class QuadraticAnalysis:
    held_out: FitErrors
    other: FitErrors | None
