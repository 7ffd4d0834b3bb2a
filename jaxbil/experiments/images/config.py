"""The keys that every image study has. The defaults are the study's protocol."""

from pydantic import PositiveFloat, PositiveInt

from jaxbil.experiments.config import PathText, Seeds, Settings


class ImageSettings(Settings):
    dataset: PathText = "mnist"
    label: str | None = None
    image_size: PositiveInt | None = None
    seeds: Seeds = (42, 43, 44, 45, 46)
    epochs: PositiveInt = 100
    batch_size: PositiveInt = 2048
    learning_rate: PositiveFloat = 1e-3
    width: PositiveInt = 256
    mixed_precision: bool = False
