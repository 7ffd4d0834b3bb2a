"""The settings of the mask study."""

from pydantic import Field, NonNegativeFloat

from jaxbil.classifiers.studies.images_config import ImageSettings
from jaxbil.study.config import MOST_VALUES, Axis


class MaskConfig(ImageSettings):
    """Each seed trains a model with `noise`, and one with no regularisation whose masks keep to the edge."""

    GROWING = ("seeds", "strengths")

    noise: NonNegativeFloat = 0.15
    target: str | int = "3"
    masks: int = Field(default=3, ge=1, le=MOST_VALUES)
    strengths: Axis[NonNegativeFloat] = (0.0, 1.0, 2.0, 3.0, 4.0, 5.0)
