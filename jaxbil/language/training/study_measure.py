"""The passes over the validation text that a language run adds to those of the circuit analysis."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxbil.language.circuits.faithfulness import faithfulness
from jaxbil.language.circuits.interface import Circuits
from jaxbil.language.circuits.pipeline import Measurements
from jaxbil.language.circuits.pipeline_text import AnalysedText
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.statistics_ranks import r_column
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.sae import SAE

LOSS_STAGE = "loss"
SAE_TRAINING_STAGE = "sae-training"


@dataclasses.dataclass(frozen=True)
class ValidationLoss:
    loss: float


@dataclasses.dataclass(frozen=True)
class SAETraining:
    """A row for each feature and `version` of the output SAE, with that version's `unexplained` variance."""

    sae_training: pd.DataFrame


def validation_loss(lm: Transformer, rows: np.ndarray, batch_size: int) -> ValidationLoss:
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    losses = [lm.loss(batch, np.ones_like(batch)) for batch in batches]
    return ValidationLoss(float(np.average(losses, weights=[len(batch) for batch in batches])))


def sae_training(measured: Measurements, early_versions: Sequence[SAE], text: AnalysedText) -> SAETraining:
    """The `early_versions` of the output SAE, then the finished one, which is `measured` already."""
    lm = measured.site.lm
    layer = measured.site.layer
    results = []
    for sae in early_versions:
        features = Circuits(lm, layer, sae).correlation(text.stream())
        checks = faithfulness(Site(lm, layer, sae).with_limits(measured.site.limits), text.sample(measured.site))
        results.append((features, checks))
    results.append((measured.features, measured.checks))

    columns = ["feature", "count", r_column(1), r_column(2)]
    tables = [
        features[columns].assign(version=version, unexplained=float(checks.unexplained_out))
        for version, (features, checks) in enumerate(results)
    ]
    return SAETraining(pd.concat(tables, ignore_index=True))
