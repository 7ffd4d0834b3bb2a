"""The keys that every image study has. The defaults are the reproduction study's protocol."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from jaxbil.study.config import Names, PathText, Seeds, Settings

# The keys that say where the data is and how to read it.
DATA_KEYS = ("dataset", "label", "image_size", "drop_columns", "encoding")


class ImageSettings(Settings):
    GROWING: ClassVar[tuple[str, ...]] = ("seeds",)

    dataset: PathText = "mnist"
    label: str | None = None
    image_size: PositiveInt | None = None
    drop_columns: Names = ()
    encoding: str | None = None
    seeds: Seeds = (42, 43, 44, 45, 46)
    epochs: PositiveInt = 100
    batch_size: PositiveInt = 2048
    learning_rate: PositiveFloat = 1e-3
    width: PositiveInt = 256
    mixed_precision: bool = False

    def uncompared_keys(self) -> list[str]:
        """If a stored run's way of reading had an effect, its data has another fingerprint."""
        unset = [key for key in ("label", "image_size") if getattr(self, key) is None]
        return [*super().uncompared_keys(), *unset]
