"""The settings of a language run."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxbil.errors import ConfigError
from jaxbil.language.circuits.config import CircuitSettings
from jaxbil.language.saes.config import SAESettings
from jaxbil.study.config import Axis, PathText, Seeds

SMALLEST_VOCABULARY = 258  # every byte, BOS and EOS
_MOST_LAYERS = 1000  # each is compiled on its own
_MOST_REPEATS = 1_000_000  # epochs, or rows of a batch. The exact limits are known only once the text is tokenized


class LanguageConfig(CircuitSettings, SAESettings):
    """A transformer and its SAEs are trained for each `mlp` and seed. docs/language.md describes the keys."""

    GROWING = ("mlp", "seeds")

    dataset: PathText = "tinystories"
    mlp: Axis[Literal["bilinear", "swiglu", "gelu"]] = ("bilinear",)
    seeds: Seeds = (0,)
    vocabulary: int = Field(default=2048, ge=SMALLEST_VOCABULARY)
    context: int = Field(default=128, ge=3)
    layers: PositiveInt = 3
    width: PositiveInt = 128
    heads: PositiveInt = 4
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 16
    learning_rate: PositiveFloat = 3e-3
    weight_decay: float = Field(default=0.1, ge=0)
    mixed_precision: bool = False
    layer: NonNegativeInt | None = None
    sae_expansion: PositiveInt = 8
    sae_k: PositiveInt = 16
    sae_tokens: PositiveInt = 400_000
    sae_epochs: PositiveInt = 8

    @property
    def sae_layer(self) -> int:
        """By default two thirds of the way up, as in the reproduction study."""
        return round(2 * (self.layers - 1) / 3) if self.layer is None else self.layer

    @property
    def sae_latents(self) -> int:
        return self.width * self.sae_expansion

    def check(self) -> None:
        """The rules that tie keys together."""
        latents = self.sae_latents
        if self.layers > _MOST_LAYERS:
            raise ConfigError(f"layers is {self.layers:,}, too many to compile. Give at most {_MOST_LAYERS:,}.")
        for key in ("epochs", "sae_epochs", "batch_size", "sae_batch_size"):
            if (value := getattr(self, key)) > _MOST_REPEATS:
                raise ConfigError(f"{key} makes too large a job, at {value:,}. Give at most {_MOST_REPEATS:,}.")
        if self.width % (2 * self.heads):
            raise ConfigError(f"width ({self.width}) must split into heads ({self.heads}) of even width.")
        if self.sae_layer >= self.layers:
            raise ConfigError(f"layer must be from 0 to {self.layers - 1}; got {self.layer}.")
        if any(feature >= latents for feature in self.features):
            raise ConfigError(f"features run from 0 to {latents - 1}; got {max(self.features)}.")
