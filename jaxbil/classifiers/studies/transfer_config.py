"""The settings of the transfer study."""

from pydantic import NonNegativeFloat

from jaxbil.classifiers.studies.images_config import ImageSettings
from jaxbil.study.config import PathText


class TransferConfig(ImageSettings):
    """Models train on `dataset`, `digits` and `letters` with this regularisation, and on `dataset` without."""

    digits: PathText = "emnist_digits"
    letters: PathText = "emnist_letters"
    usps: PathText = "usps"
    noise: NonNegativeFloat = 0.5
    weight_decay: NonNegativeFloat = 1.0
