"""What to analyse, and how."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxbil.language.saes.config import SAESettings
from jaxbil.language.text.config import TextSettings
from jaxbil.study.config import PathText, Several

FEATURES_FILE = "features.csv"


class CircuitSettings(TextSettings):
    """The keys that `CircuitsConfig` and `LanguageConfig` share. docs/language.md describes them."""

    FREE: ClassVar[tuple[str, ...]] = (
        "explore",
        "leading",
        "ablations",
        "features",
        "prompts",
        "against",
        "unembed",
        "inputs_at",
    )

    ranks: Several[PositiveInt] = (1, 2, 4, 8, 16, 32, 60)
    documents: PositiveInt | None = None
    explore: bool = True
    leading: PositiveInt = 8
    ablations: NonNegativeInt = 3
    features: Several[NonNegativeInt] = ()
    prompts: Several[str] = ()
    against: Several[str] = ()
    unembed: Several[str] = ()
    inputs_at: Several[str] = ()


class CircuitsConfig(CircuitSettings, SAESettings):
    """`model`, `sae_out` and `sae_in` are folders or Hub names, and `dataset` is the text.

    The outputs are the features of `sae_out`, those of SAEs that the run trains, or any of `tokens`, `neurons` and a
    file of `directions`. An `attribution` run supplies the `layer` and the `neurons` where they are left out.
    docs/language.md describes these keys, and those of the fit.
    """

    FREE = (
        *CircuitSettings.FREE,
        *("tokens", "neurons", "directions", "directions_fingerprint"),
        *("attribution", "attribution_fingerprint", "positions", "precision"),
    )

    model: PathText
    tokenizer: PathText | None = None
    mixed_precision: bool = False
    layer: NonNegativeInt | None = None
    sae_out: PathText | None = None
    sae_in: PathText | None = None
    point_in: Literal["mlp-in", "mlp-normed", "resid-mid", "resid-pre"] | None = None
    scale_attn: bool | None = None
    dataset: PathText = ""
    tokens: Several[str] = ()
    neurons: Several[NonNegativeInt] = ()
    directions: PathText | None = None
    attribution: PathText | None = None
    positions: Literal["all", "last", "likely"] | None = None
    precision: Annotated[float, Field(ge=0, lt=1)] = 0.1
    train_saes: bool = False
    fit: PathText | None = None
    train_text: PathText | None = None
    fit_tokens: PositiveInt | None = None
    context: PositiveInt | None = None

    @property
    def has_directions(self) -> bool:
        return bool(self.tokens or self.neurons) or self.directions is not None or self.attribution is not None

    def values_if_absent(self) -> dict[str, Any]:
        return {**super().values_if_absent(), "precision": 0}

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if not self.train_saes:
            idle.update(dict.fromkeys(SAESettings.model_fields, "in a run that trains no SAEs. Add --train-saes"))
        if self.sae_in is None and not self.train_saes:
            idle["point_in"] = "without an input SAE. Give one with --sae-in"
        if not self.has_directions:
            idle["precision"] = "on an SAE's features, which always get the whole text. Shorten that with --documents"
        return idle
