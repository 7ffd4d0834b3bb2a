"""Regression on a table: a bilinear layer with one output, beside a linear model."""

import dataclasses
import logging
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.studies.config import VisionConfig
from jaxbil.classifiers.studies.models import Models
from jaxbil.classifiers.studies.vision.columns import interaction_table
from jaxbil.storage.store import Arrays
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import Solve

_log = logging.getLogger(__name__)

_STEPS_AN_EPOCH = 16
_DEFAULT_BATCH = VisionConfig.model_fields["batch_size"].default
_MEASURES = ("r2", "r2_linear", "rmse", "rmse_linear", "train_loss", "test_loss")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegressionRecord:
    """`history` has a row per model, of losses on the standardised target. `interactions` is None if all diverged."""

    history: dict[str, np.ndarray]
    pictured: np.ndarray
    interactions: pd.DataFrame | None = None
    over_training: TrainingSpectra | None = None

    STORED_AS: ClassVar = {"pictured": "shown"}


class Measured(NamedTuple):
    squared_error: Any


def with_batch_size(config: VisionConfig, data: Dataset) -> VisionConfig:
    """In place of the default, which would leave a table a hundred steps, and its coefficients far too small."""
    size = max(1, len(data.train.y) // _STEPS_AN_EPOCH)
    if config.batch_size != _DEFAULT_BATCH or size >= _DEFAULT_BATCH:
        return config
    if "batch_size" in config.model_fields_set:
        _log.warning(
            "In a regression a batch_size of %d is an upper limit, so it is %d here. Any other is used as it is.",
            _DEFAULT_BATCH,
            size,
        )
    return config.replace(batch_size=size)


def target_units(data: Dataset) -> dict[str, float]:
    """The training targets' mean and deviation. A model is trained without them, at the scale that its weights suit."""
    return {"mean": float(data.train.y.mean()), "deviation": float(data.train.y.std())}


def standardised(split: Split, mean: float, deviation: float) -> Split:
    return Split(split.x, ((split.y - mean) / deviation).astype(np.float32))


def regressor(weights: Arrays, mean: float, deviation: float) -> BilinearMLP:
    """The trained model, with its output in the target's own units."""
    head = {"head.weight": weights["head.weight"] * deviation, "head.bias": np.array([mean])}
    return BilinearMLP.from_weights({**weights, **head})


def measure(models: Models, data: Dataset) -> tuple[pd.DataFrame, RegressionRecord]:
    """Errors and coefficients are in the target's own units."""
    units = target_units(data)
    test = standardised(data.test, **units)
    slopes, linear_error = _linear_model(data)

    variance = data.test.y.var() or np.nan
    rows = {}
    for index, found in models.measured(Measured, lambda new: models.in_chunks(new, _squared_error, test)).items():
        error = float(found.squared_error) * units["deviation"] ** 2
        rows[index] = {"r2": 1 - error / variance, "r2_linear": 1 - linear_error / variance}
        rows[index] |= {"rmse": np.sqrt(error), "rmse_linear": np.sqrt(linear_error)}

    terms = interaction_table(models, data)
    record = RegressionRecord(
        history={},
        pictured=np.array(models.pictured, int),
        interactions=None if terms is None else _in_own_units(terms, units["deviation"], slopes, data),
    )
    return models.with_measures(rows, _MEASURES), record


def _squared_error(model: BilinearMLP, test: Any, _: Solve) -> Measured:
    return Measured(((model(test.x)[:, 0] - test.y) ** 2).mean())


def _linear_model(data: Dataset) -> tuple[pd.Series, float]:
    """Least squares on the same training rows: the slope of each feature, and the mean squared test error."""
    x, y = data.train
    centre = x.mean(0, dtype=np.float64)
    # The categories of one column add up to a constant, up to the rounding of float32.
    slopes = np.linalg.lstsq(x - centre, y - y.mean(), rcond=1e-6)[0]
    predictions = (data.test.x - centre) @ slopes + y.mean()
    return pd.Series(slopes, data.features), float(np.mean((predictions - data.test.y) ** 2))


def _in_own_units(terms: pd.DataFrame, deviation: float, slopes: pd.Series, data: Dataset) -> pd.DataFrame:
    """`per_unit` is for columns in their own units too, each measured from its mean."""
    assert data.features is not None and data.standardisation is not None
    sizes = pd.Series([*data.standardisation[1], 1.0], [*data.features, ""])
    value = deviation * terms["value"].astype(float)
    return terms.assign(
        value=value,
        deviation=deviation * terms["deviation"].astype(float),
        per_unit=value / (terms["first"].map(sizes) * terms["second"].map(sizes)),
        linear_model=terms["first"].map(slopes).where(terms["second"] == ""),
    )
