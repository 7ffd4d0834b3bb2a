"""Llama, which includes SmolLM2, and Mistral, which adds a sliding window."""

import dataclasses

from jaxbil.language.model.families.decoder import Decoder, read_decoder, read_window, with_attention_bias, with_window
from jaxbil.language.model.families.family import Family
from jaxbil.storage.options import Options

_LLAMA_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
}
_MISTRAL_DEFAULTS = {
    **_LLAMA_DEFAULTS,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def _read_llama(options: Options) -> Decoder:
    # Left by the code that trained some models. transformers reads neither, so only these values are safe.
    options.choice("rope_interleaved", [False], False)
    options.choice("sliding_window", [None], None)
    options.ignore("max_sequence_length")  # the first Llama's name for the context
    decoder = with_attention_bias(read_decoder(options, _LLAMA_DEFAULTS), options)
    return dataclasses.replace(decoder, mlp_bias=options.get("mlp_bias", bool, False))


def _read_mistral(options: Options) -> Decoder:
    for key in ("attention_bias", "mlp_bias"):
        options.choice(key, [False], False)
    decoder = read_decoder(options, _MISTRAL_DEFAULTS)
    return with_window(decoder, read_window(options), range(decoder.layers))


LLAMA = Family(_read_llama, "LlamaForCausalLM")
MISTRAL = Family(_read_mistral, "MistralForCausalLM")
