"""Where the first release kept its transformer. It is now in `jaxbil.lm`."""

from jaxbil.lm.bilinear import TransformerConfig, rotary_frequencies
from jaxbil.lm.transformer import Transformer, with_added_units

__all__ = ["Transformer", "TransformerConfig", "rotary_frequencies", "with_added_units"]
