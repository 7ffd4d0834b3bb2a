"""What a study gives the run pipeline."""

import dataclasses
from typing import Any, Protocol

import numpy as np
import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.folder import RunFolder


@dataclasses.dataclass(frozen=True)
class Findings:
    """`table` has a row per member, in the sweep's order; `arrays` are the numbers behind the figures."""

    table: pd.DataFrame
    arrays: dict[str, np.ndarray]
    claims: list[Claim]


class Study(Protocol):
    """Built from a config. Building it loads the data and makes every check that needs no training."""

    @property
    def data_record(self) -> dict[str, Any]:
        """Facts about the data."""

    @property
    def model_record(self) -> dict[str, Any]:
        """The model's `kind`, and the options that its weights do not show."""

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the inputs that the config only names. With the config, they identify the run."""

    def train(self, folder: RunFolder, memory_budget: float | None, progress: bool) -> Trained:
        """Leave the final weights in the folder's checkpoint."""

    def measure(self, trained: Trained, progress: bool) -> Findings: ...
