"""Qwen: Llama with perhaps a window in the later layers.

Qwen2 and Qwen2.5 have biases on the queries, keys and values. Qwen3 norms each head's query and key.
"""

import dataclasses

from jaxbil.language.model.families.decoder import (
    Decoder,
    read_decoder,
    read_window,
    sliding_layers,
    with_attention_bias,
    with_window,
)
from jaxbil.language.model.families.family import Family
from jaxbil.storage.options import Options

_QWEN2_DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 22_016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "hidden_act": "silu",
}
_QWEN3_DEFAULTS = {**_QWEN2_DEFAULTS, "head_dim": 128}


def _read_qwen2(options: Options) -> Decoder:
    options.choice("use_mrope", [False], False)
    return dataclasses.replace(_with_late_window(read_decoder(options, _QWEN2_DEFAULTS), options), qkv_bias=True)


def _read_qwen3(options: Options) -> Decoder:
    decoder = _with_late_window(read_decoder(options, _QWEN3_DEFAULTS), options)
    return dataclasses.replace(with_attention_bias(decoder, options), head_norms=True)


def _with_late_window(decoder: Decoder, options: Options) -> Decoder:
    first = options.get("max_window_layers", int, 28)
    sliding = sliding_layers(options, decoder.layers, [layer for layer in range(decoder.layers) if layer >= first])
    options.ignore("sliding_window")  # published configs give one that is switched off
    window = read_window(options) if options.get("use_sliding_window", bool, False) else None
    return with_window(decoder, window, sliding)


QWEN2 = Family(_read_qwen2, "Qwen2ForCausalLM")
QWEN3 = Family(_read_qwen3, "Qwen3ForCausalLM")
