"""The settings that the image studies share, and those of the vision study. They load neither JAX nor matplotlib."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxbil.errors import suggest
from jaxbil.study.config import Names, OneOrAxis, PathText, Seeds, Settings, Several, axis_values, comma_separated

# The keys that say where the data is and how to read it.
DATA_KEYS = ("dataset", "label", "image_size", "drop_columns", "encoding")
NOT_MNIST = "the data is not the full MNIST"  # among the ways in which a claim's protocol differs
SHAPES = ("width", "epochs", "batch_size")  # the axes of the vision study for which training is compiled anew
AXES = ("noise", "weight_decay", "learning_rate", *SHAPES)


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
    """One way to regularise. `noise` is the deviation per pixel; `learning_rate` overrides the config's.

    In the vision study each key may list several values, of which every combination is trained.
    """

    noise: OneOrAxis[NonNegativeFloat] = 0.0
    weight_decay: OneOrAxis[NonNegativeFloat] = 0.0
    learning_rate: OneOrAxis[PositiveFloat] | None = None


def _paper_regimes() -> dict[str, Regime]:
    return {
        "none": Regime(),
        "noise": Regime(noise=0.5),
        "wd": Regime(weight_decay=1.0),
        "full": Regime(noise=0.5, weight_decay=1.0),
    }


class RegimeSettings(ImageSettings):
    """A model is trained for each regime and seed. `regimes` may also list the reproduction study's regimes by name."""

    GROWING: ClassVar[tuple[str, ...]] = ("seeds", "regimes")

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


class VisionConfig(RegimeSettings):
    """A model is trained for each regime, value of each axis, and seed.

    A numeric training key becomes an axis by listing several values. `noise` and `weight_decay` take the place of the
    regimes. `validation` is the share of the training data on which the best setting is chosen.
    With several `layers`, each has a residual connection. `keep` lists epochs after which to keep the weights.

    >>> list(VisionConfig(regimes=["none", "full"], seeds=range(3)).regimes)
    ['none', 'full']
    """

    GROWING = ("seeds", "regimes", "learning_rate", *SHAPES)

    epochs: OneOrAxis[PositiveInt] = 100  # type: ignore[assignment]
    batch_size: OneOrAxis[PositiveInt] = 2048  # type: ignore[assignment]
    learning_rate: OneOrAxis[PositiveFloat] = 1e-3  # type: ignore[assignment]
    width: OneOrAxis[PositiveInt] = 256  # type: ignore[assignment]
    noise: OneOrAxis[NonNegativeFloat] | None = None
    weight_decay: OneOrAxis[NonNegativeFloat] | None = None
    validation: Annotated[float, pydantic.Field(ge=0, le=0.5)] | None = None
    task: Literal["classification", "regression"] = "classification"

    def in_regimes(self) -> Self:
        """The same sweep, with any `noise` and `weight_decay` as its one regime."""
        if self.noise is None and self.weight_decay is None:
            return self
        regime = Regime(noise=self.noise or 0.0, weight_decay=self.weight_decay or 0.0)
        return self.replace(regimes={"grid": regime}, noise=None, weight_decay=None)

    def axis_sizes(self) -> dict[str, int]:
        def size(values: Settings, *keys: str) -> int:
            return math.prod(len(axis_values(getattr(values, key))) for key in keys)

        regimes = self.in_regimes().regimes.values()
        return {
            "seeds": len(self.seeds),
            "regimes": sum(size(regime, *Regime.model_fields) for regime in regimes),
            **{key: size(self, key) for key in ("learning_rate", *SHAPES)},
        }

    def idle_keys(self) -> dict[str, str]:
        if self.noise is None and self.weight_decay is None:
            return super().idle_keys()
        remedy = "To vary one regime, set its own key, such as regimes.full.noise"
        return {"regimes": f"since noise and weight_decay take their place. {remedy}"}

    def values_if_absent(self) -> dict[str, Any]:
        return {**super().values_if_absent(), "validation": 0.0}

    def protocol_values(self) -> dict[str, Any]:
        return {**super().protocol_values(), "validation": self.validation or 0.0}


def members(config: ImageSettings, regimes: Mapping[str, Regime], shapes: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """The sweep's members: one for each regime, combination of values and seed. They name the config's `shapes` too."""
    found = []
    for name, regime in regimes.items():
        axes = {
            **regime.model_dump(),
            "learning_rate": regime.learning_rate or config.learning_rate,
            **{key: getattr(config, key) for key in shapes},
        }
        for *values, seed in itertools.product(*map(axis_values, axes.values()), config.seeds):
            found.append({"regime": name, "seed": seed, **dict(zip(axes, values, strict=True))})
    return found
