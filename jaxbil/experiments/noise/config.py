"""The settings of the noise sweep."""

from pydantic import NonNegativeFloat

from jaxbil.experiments.config import Axis
from jaxbil.experiments.images.config import ImageSettings


class NoiseConfig(ImageSettings):
    """A model is trained for each `noise` and seed."""

    GROWING = ("seeds", "noise")

    noise: Axis[NonNegativeFloat] = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
    weight_decay: NonNegativeFloat = 0.0
