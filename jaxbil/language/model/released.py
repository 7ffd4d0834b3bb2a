"""Where the first release kept its transformer. It is now in `jaxbil.lm`."""

from jaxbil.language.model.bilinear import TransformerConfig, rotary_frequencies
from jaxbil.language.model.transformer import Transformer, with_added_units

__all__ = ["POINTS", "Transformer", "TransformerConfig", "rotary_frequencies", "with_added_units"]

# The hook points of that release. All are as wide as the model, which some of the later ones are not.
POINTS = ("resid-pre", "attn-out", "resid-mid", "mlp-in", "mlp-out", "resid-post")
