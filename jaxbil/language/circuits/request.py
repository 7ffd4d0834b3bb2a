"""What the config's FREE keys ask of a layer, checked against the model before any long work."""

import dataclasses

import numpy as np

from jaxbil.errors import ConfigError
from jaxbil.language import words
from jaxbil.language.circuits import prompts
from jaxbil.language.circuits.config import CircuitSettings
from jaxbil.language.circuits.site import checked_feature
from jaxbil.language.model.transformer import Transformer


@dataclasses.dataclass(frozen=True)
class Request:
    """`features` are described first, each with the reason for it. `directions` are drawn, by label."""

    settings: CircuitSettings
    features: list[tuple[int, str]]
    directions: dict[str, np.ndarray]


def checked_request(lm: Transformer, layer: int, outputs: int, settings: CircuitSettings) -> Request:
    features = [(checked_feature(feature, outputs), "asked for") for feature in settings.features]
    return Request(settings, features, check_words(lm, layer, settings))


def check_words(lm: Transformer, layer: int, settings: CircuitSettings) -> dict[str, np.ndarray]:
    """Refuse bad words and prompts, and return the directions that the settings name, by label."""
    if bool(settings.prompts) != bool(settings.against):
        raise ConfigError('A contrast needs both prompts and against, such as "it was not good" and "it was good".')
    if settings.prompts:
        prompts.at_last_word(lm, [*settings.prompts, *settings.against], "mlp-in", layer)
    logits = [words.Logit.of(lm, word) for word in settings.unembed]
    directions = dict(zip((f"unembed {one.label(lm)}" for one in logits), words.directions(lm, logits), strict=True))
    for prompt in settings.inputs_at:
        directions[f"input at “{prompt}”"] = prompts.at_last_word(lm, prompt, "mlp-in", layer)[0]
    return directions
