"""What a language run stores in analysis.npz."""

import dataclasses

import numpy as np
import pandas as pd

from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.storage.records import INLINE


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageAnalysis:
    """All of it is of the first seed that did not diverge. `negation` is None on any but the generated corpus."""

    circuits: CircuitAnalysis = dataclasses.field(metadata=INLINE)
    history: dict[str, np.ndarray]
    sae_training: pd.DataFrame
    negation: pd.DataFrame | None
