"""Qwen3: Qwen2 with norms on each head's query and key, and usually no biases."""

import dataclasses

from jaxbil.convert.families import qwen2
from jaxbil.convert.families.decoder import Decoder, read_decoder, with_attention_bias
from jaxbil.convert.families.family import Family
from jaxbil.convert.options import Options

_DEFAULTS = {**qwen2.DEFAULTS, "head_dim": 128}


def _read(options: Options) -> Decoder:
    decoder = qwen2.with_late_window(read_decoder(options, _DEFAULTS), options)
    return dataclasses.replace(with_attention_bias(decoder, options), head_norms=True)


QWEN3 = Family(_read, "Qwen3ForCausalLM")
