"""The settings of the grokking study."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from jaxbil.study.config import Axis, Seeds, Settings


class GrokkingConfig(Settings):
    """A bilinear net learns `(a + b) % modulus`, for each `weight_decay` and seed."""

    GROWING = ("seeds", "weight_decay")

    modulus: Annotated[int, Field(ge=3)] = 31
    train_share: Annotated[float, Field(gt=0, lt=1)] = 0.6
    split_seed: NonNegativeInt = 0
    seeds: Seeds = (0, 1, 2, 3, 4)
    weight_decay: Axis[NonNegativeFloat] = (0.0, 0.1, 0.3, 1.0)
    epochs: PositiveInt = 2000
    learning_rate: PositiveFloat = 0.01
    width: PositiveInt = 64
    snapshots: Annotated[int, Field(ge=2, le=1000)] = 20

    @field_validator("weight_decay")
    @classmethod
    def _with_control(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        if 0 not in values:
            raise ValueError(f"the nets without decay are the control. Add 0, as in {(0, *values)}.")
        return values
