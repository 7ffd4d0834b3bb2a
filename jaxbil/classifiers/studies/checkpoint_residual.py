"""Weights do not show a residual connection, so the test data judge the reading that the user did not choose."""

from typing import Any

import numpy as np

from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.errors import InputError
from jaxbil.tensor.bilinear_mlp import BilinearMLP

_CLEAR = 3  # standard deviations in McNemar's test


def other_reading(model: BilinearMLP, test: Split) -> dict[str, Any] | None:
    """The accuracy with `residual` the other way, or None if the widths rule that out."""
    try:
        other = BilinearMLP.from_weights(model.weights(), residual=not model.residual, gate=model.gate)
    except InputError:
        return None
    right, other_right = (np.asarray(reading(test.x)).argmax(-1) == test.y for reading in (model, other))
    gained = np.sum(other_right & ~right)
    lost = np.sum(right & ~other_right)
    is_clear = gained - lost > _CLEAR * np.sqrt(gained + lost)
    return {"accuracy": float(other_right.mean()), "clearly_better": bool(is_clear)}
