"""The numbers behind the figures of a set of classifiers. docs/runs.md gives their shapes."""

import dataclasses
from typing import ClassVar

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors_explanation import Explanation
from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.tensor.spectrum import Spectrum


@dataclasses.dataclass(frozen=True)
class ByBasis:
    """The same measure in the model's own coordinates, and over its inputs."""

    embed: np.ndarray
    input: np.ndarray


@dataclasses.dataclass(frozen=True)
class Predictions:
    """Some test examples of each shown model. Every array starts with the axes [shown, examples]."""

    index: np.ndarray
    label: np.ndarray
    explanations: Explanation

    STORED_AS: ClassVar = {"explanations": ""}

    def explanation(self, place: int, example: int) -> Explanation:
        return Explanation(*(array[place, example] for array in self.explanations))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierRecord:
    """`history`, `values` and `truncation` have a row per model, which is NaN if it diverged.

    `shown` lists the models that the page pictures. The fields after it follow that list, and are None if it is
    empty. `interactions` is for a table of named features, and `over_training` for a run that kept weights.
    """

    history: dict[str, np.ndarray]
    values: ByBasis
    truncation: ByBasis
    shown: np.ndarray
    shown_values: np.ndarray | None = None
    shown_vectors: np.ndarray | None = None
    explained: Predictions | None = None
    interactions: pd.DataFrame | None = None
    over_training: TrainingSpectra | None = None

    def shown_spectra(self) -> list[Spectrum]:
        """Each shown model's leading eigenpairs, in the input basis."""
        if self.shown_values is None or self.shown_vectors is None:
            return []
        return list(map(Spectrum, self.shown_values, self.shown_vectors))
