"""The settings of a CP sweep. The defaults are the published protocol."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxbil.classifiers.studies.images_config import ImageSettings
from jaxbil.study.config import Axis, Several


class CPConfig(ImageSettings):
    """A CP model is trained for each variant, rank, penalty, noise, weight decay and seed.

    Attributes:
        full_batch: an epoch of a CP model is one step on all the data. Otherwise it uses `batch_size`.
        dense: a dense baseline is trained with each of these weight decays, always in batches.
        validation: the share of the training data to hold out, on which the best model is chosen.
    """

    GROWING = ("seeds", "variants", "ranks", "penalty", "noise", "weight_decay", "dense")

    variants: Axis[Literal["fixed", "lambda", "gated"]] = ("fixed", "lambda", "gated")
    ranks: Axis[PositiveInt] = (32, 64, 128, 256)
    penalty: Axis[NonNegativeFloat] = (0.0,)
    noise: Axis[NonNegativeFloat] = (0.0,)
    weight_decay: Axis[NonNegativeFloat] = (0.1,)
    full_batch: bool = True
    dense: Several[NonNegativeFloat] = (0.0, 1.0)
    validation: float = Field(default=0.0, ge=0, le=0.5)

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if self.variants == ("fixed",):
            idle["penalty"] = "on the variant fixed, which has no scales or gates to prune. Add lambda or gated"
        if self.full_batch and not self.dense:
            idle["batch_size"] = "with full_batch and no dense baseline. Set full_batch=False"
        return idle
