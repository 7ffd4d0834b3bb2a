"""What a study gives the run pipeline."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.folder import RunFolder


@dataclasses.dataclass(frozen=True)
class Findings:
    """`table` has a row per member, in the sweep's order; `arrays` and `tables` lie behind the figures."""

    table: pd.DataFrame
    arrays: dict[str, np.ndarray]
    claims: list[Claim]
    tables: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict)


def fingerprint(weights: Mapping[str, Any], settings: object = "") -> str:
    digest = hashlib.sha256(str(settings).encode())
    for name in sorted(weights):
        digest.update(np.ascontiguousarray(weights[name]).view(np.uint8).data)
    return digest.hexdigest()


class Study(Protocol):
    """Built from a config. Building it loads the data and makes every check that needs no training."""

    @property
    def data_record(self) -> dict[str, Any]:
        """Facts about the data."""

    @property
    def model_record(self) -> dict[str, Any]:
        """The model's `kind`, and the options that its weights do not show."""

    @property
    def identity(self) -> dict[str, Any]:
        """What identifies the run beside its config: fingerprints of the inputs that the config only names.

        Under `outputs`, it lists "models" or "features.csv" if the run writes them.
        """

    def train(self, folder: RunFolder, memory_budget: float | None, progress: bool) -> Trained:
        """Leave the final weights in the folder's checkpoint."""

    def measure(self, trained: Trained, progress: bool) -> Findings: ...
