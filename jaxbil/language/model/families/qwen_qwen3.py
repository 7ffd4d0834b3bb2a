"""Qwen3: Qwen2 with norms on each head's query and key, and usually no biases."""

import dataclasses

from jaxbil.language.model.families import qwen
from jaxbil.language.model.families.decoder import Decoder, read_decoder, with_attention_bias
from jaxbil.language.model.families.family import Family
from jaxbil.storage.options import Options

_DEFAULTS = {**qwen.DEFAULTS, "head_dim": 128}


def _read(options: Options) -> Decoder:
    decoder = qwen.with_late_window(read_decoder(options, _DEFAULTS), options)
    return dataclasses.replace(with_attention_bias(decoder, options), head_norms=True)


QWEN3 = Family(_read, "Qwen3ForCausalLM")
