"""Which layers to fit, and on how much text."""

from pydantic import NonNegativeInt, PositiveInt

from jaxbil.study.config import PathText, Settings, Several

LAYERS_FILE = "layers.csv"


class QuadraticConfig(Settings):
    """`model` is a folder or a Hub name, and `dataset` the text. docs/language-models.md describes the keys."""

    GROWING = ("layers",)
    FREE = ("other_text", "other_text_fingerprint", "kl_tokens")

    model: PathText
    dataset: PathText = ""
    encoding: str | None = None
    layers: Several[NonNegativeInt] = ()
    fit_tokens: PositiveInt | None = None
    context: PositiveInt | None = None
    kl_tokens: PositiveInt = 2048
    other_text: PathText | None = None
