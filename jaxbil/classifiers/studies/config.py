"""The settings that the image studies share, and those of the vision study. They load neither JAX nor matplotlib."""

from typing import Any, ClassVar

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxbil.errors import suggest
from jaxbil.study.config import Names, PathText, Seeds, Settings, Several, comma_separated

# The keys that say where the data is and how to read it.
DATA_KEYS = ("dataset", "label", "image_size", "drop_columns", "encoding")
NOT_MNIST = "the data is not the full MNIST"  # among the ways in which a claim's protocol differs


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


class Regime(Settings):
    """One way to regularise. `noise` is the deviation per pixel; `learning_rate` overrides the config's."""

    noise: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    learning_rate: PositiveFloat | None = None


def _paper_regimes() -> dict[str, Regime]:
    return {
        "none": Regime(),
        "noise": Regime(noise=0.5),
        "wd": Regime(weight_decay=1.0),
        "full": Regime(noise=0.5, weight_decay=1.0),
    }


class VisionConfig(ImageSettings):
    """A model is trained for each regime and seed. `regimes` may also list the reproduction study's regimes by name.

    With several `layers`, each has a residual connection. `keep` lists epochs after which to keep the weights.

    >>> list(VisionConfig(regimes=["none", "full"], seeds=range(3)).regimes)
    ['none', 'full']
    """

    GROWING = ("seeds", "regimes")

    regimes: dict[str, Regime] = pydantic.Field(default_factory=_paper_regimes)
    layers: int = pydantic.Field(default=1, ge=1, le=8)
    keep: Several[NonNegativeInt] = ()

    def idle_keys(self) -> dict[str, str]:
        if all(regime.learning_rate for regime in self.regimes.values()):
            return {"learning_rate": "since every regime has its own. Change theirs"}
        return {}

    def protocol_values(self) -> dict[str, Any]:
        values = super().protocol_values()
        del values["keep"]  # it changes no model
        for regime in values["regimes"].values():
            if regime["learning_rate"] == self.learning_rate:
                regime["learning_rate"] = None
        return values

    @pydantic.field_validator("regimes", mode="before")
    @classmethod
    def _regimes_by_name(cls, value: Any) -> Any:
        value = comma_separated(value)
        if isinstance(value, list | tuple):
            known = _paper_regimes()
            if unknown := [name for name in value if not isinstance(name, str) or name not in known]:
                raise ValueError(f"the reproduction study has no regime {unknown[0]!r}. {suggest(unknown[0], known)}")
            value = {name: known[name] for name in value}
        if isinstance(value, dict) and not (value and all(value)):
            raise ValueError("give at least one regime, and a name to each.")
        return value


def members(config: ImageSettings, regimes: dict[str, Regime]) -> list[dict[str, Any]]:
    """The sweep's members: one for each regime and seed."""
    return [
        {
            "regime": name,
            "seed": seed,
            "noise": regime.noise,
            "weight_decay": regime.weight_decay,
            "learning_rate": regime.learning_rate or config.learning_rate,
        }
        for name, regime in regimes.items()
        for seed in config.seeds
    ]
