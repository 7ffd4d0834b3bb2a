"""What to analyse, and how."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from jaxbil.experiments.config import PathText, Settings, Several

FEATURES_FILE = "features.csv"


class CircuitSettings(Settings):
    """The keys that `CircuitsConfig` and `LanguageConfig` share. docs/language.md describes them."""

    FREE = ("leading", "ablations", "features", "prompts", "against", "unembed", "inputs_at")

    ranks: Several[PositiveInt] = (1, 2, 4, 8, 16, 32, 60)
    documents: PositiveInt | None = None
    leading: PositiveInt = 8
    ablations: NonNegativeInt = 3
    features: Several[NonNegativeInt] = ()
    prompts: Several[str] = ()
    against: Several[str] = ()
    unembed: Several[str] = ()
    inputs_at: Several[str] = ()


class CircuitsConfig(CircuitSettings):
    """`model`, `sae_out` and `sae_in` are folders or Hub names, and `dataset` is the text."""

    model: PathText
    layer: NonNegativeInt
    sae_out: PathText
    sae_in: PathText | None = None
    point_in: Literal["mlp-in", "resid-mid"] | None = None
    scale_attn: bool | None = None
    dataset: PathText = ""
