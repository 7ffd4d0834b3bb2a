"""Rotary positions, in both spellings: `rope_parameters`, and the older `rope_theta` with `rope_scaling`."""

import dataclasses
from typing import Any

import numpy as np

from jaxbil.errors import CheckpointError
from jaxbil.language.model.families.family_harmless import refuse_unknown
from jaxbil.language.model.layout import Fixed
from jaxbil.storage.options import Options

_WIDEST = 2048  # every layer holds its frequencies before any weights have confirmed the width


@dataclasses.dataclass(frozen=True)
class Rope:
    """The first `width` coordinates of each head turn, and scaling slows them by `factor`.

    Attributes:
        band: for Llama 3's scaling, two wavelengths. Shorter waves than the first keep their speed, longer ones than
            the second are slowed fully, and those between in part.
    """

    width: int
    base: float
    factor: float = 1.0
    band: tuple[float, float] | None = None

    def frequencies(self) -> Fixed:
        plain = self.base ** -(np.arange(0, self.width, 2) / self.width)
        kept = np.zeros_like(plain)
        if self.band is not None:
            fast, slow = 2 * np.pi / np.array(self.band)
            kept = np.interp(plain, [slow, fast], [0, 1])
        return Fixed(tuple((plain * (kept + (1 - kept) / self.factor)).tolist()))


def rope_section(options: Options) -> dict[str, Any]:
    """As in transformers, the older spelling wins where a config has both."""
    parameters = options.get("rope_parameters", dict, {})
    return options.get("rope_scaling", dict, {}) or parameters


def read_rope(options: Options, section: dict[str, Any], width: int, base: float, context: int) -> Rope:
    """`base` applies unless the section has its own."""
    rope = Options(options.path, section)
    if not 2 <= width <= _WIDEST or width % 2:
        raise CheckpointError(
            f"{options.path} rotates {width} coordinates of each head. jaxbil needs an even number, up to {_WIDEST}."
        )
    kind = rope.choice("rope_type", ("default", "linear", "llama3"), rope.get("type", str, "default"))
    rope.choice("partial_rotary_factor", [1], 1)
    base = rope.positive("rope_theta", base)
    factor = 1.0 if kind == "default" else rope.positive("factor")
    band = _llama3_band(rope, context) if kind == "llama3" else None
    refuse_unknown(rope)
    return Rope(width, base, factor, band)


def _llama3_band(rope: Options, context: int) -> tuple[float, float]:
    trained = rope.count("original_max_position_embeddings", default=context)
    low = rope.positive("low_freq_factor")
    high = rope.positive("high_freq_factor")
    if high < low:
        raise rope.invalid("high_freq_factor", "at least low_freq_factor")
    return trained / high, trained / low
