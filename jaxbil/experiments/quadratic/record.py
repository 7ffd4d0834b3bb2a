"""What a run stores of its fits' errors, in analysis.npz."""

import dataclasses

import pandas as pd


@dataclasses.dataclass(frozen=True)
class FitErrors:
    """On one text. `layers` has a row for each fit, and `losses` one for each way of replacing the MLPs."""

    layers: pd.DataFrame
    losses: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class QuadraticAnalysis:
    held_out: FitErrors
    other: FitErrors | None
