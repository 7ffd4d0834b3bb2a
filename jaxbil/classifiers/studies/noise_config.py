"""The settings of the noise sweep."""

from pydantic import NonNegativeFloat

from jaxbil.classifiers.studies.images_config import ImageSettings
from jaxbil.study.config import Axis


class NoiseConfig(ImageSettings):
    """A model is trained for each `noise` and seed."""

    GROWING = ("seeds", "noise")

    noise: Axis[NonNegativeFloat] = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
    weight_decay: NonNegativeFloat = 0.0
