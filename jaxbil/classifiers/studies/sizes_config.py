"""The settings of the size sweep."""

from pydantic import NonNegativeFloat, PositiveInt

from jaxbil.classifiers.studies.images_config import ImageSettings
from jaxbil.study.config import Axis


class SizeConfig(ImageSettings):
    """A model is trained for each `width` and seed."""

    GROWING = ("seeds", "width")

    width: Axis[PositiveInt] = (30, 50, 100, 300, 500, 1000)  # type: ignore[assignment]
    noise: NonNegativeFloat = 0.4
    weight_decay: NonNegativeFloat = 1.0
