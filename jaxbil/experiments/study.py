"""What a study gives the run pipeline."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.sweep.engine import Trained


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
        """Facts about the data, among them its `fingerprint`."""

    @property
    def model_record(self) -> dict[str, Any]:
        """The model's `kind`, and the options that its weights do not show."""

    def train(self, engine: Callable[..., Trained]) -> Trained:
        """Call `engine`, which is `sweep.train` with the folder and the user's options filled in."""

    def measure(self, trained: Trained, progress: bool) -> Findings: ...
