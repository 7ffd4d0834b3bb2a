"""Gemma 2: Llama with norms after attention and the MLP too, soft caps, and a window in every other layer."""

import dataclasses

from jaxbil.language.model.families.decoder import (
    Decoder,
    read_decoder,
    sliding_layers,
    with_attention_bias,
    with_window,
)
from jaxbil.language.model.families.family import Family
from jaxbil.storage.options import Options

DEFAULTS = {
    "vocab_size": 256_000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}


def as_gemma(decoder: Decoder, options: Options, period: int) -> Decoder:
    """With what both Gemmas share. Unless the config lists them, all layers slide but the last of each `period`."""
    options.choice("use_bidirectional_attention", [False], False)
    options.ignore("hidden_act", "sliding_window_size")  # published beside the keys that transformers reads
    sliding = sliding_layers(options, decoder.layers, [i for i in range(decoder.layers) if (i + 1) % period])
    if sliding and options.is_null("sliding_window"):
        raise options.invalid("sliding_window", "a number, since some layers slide")
    decoder = with_window(decoder, options.count("sliding_window", default=4096), sliding)
    return dataclasses.replace(
        with_attention_bias(decoder, options),
        score_scale=options.positive("query_pre_attn_scalar", 256) ** -0.5,
        norms_after=True,
        gain_offset=1.0,
        embedding_scale=decoder.width**0.5,
    )


def read_cap(options: Options, key: str, default: float | None) -> float | None:
    """A null switches the cap off."""
    return None if options.is_null(key) else options.positive(key) if key in options.values else default


def _read(options: Options) -> Decoder:
    return dataclasses.replace(
        as_gemma(read_decoder(options, DEFAULTS), options, period=2),
        score_cap=read_cap(options, "attn_logit_softcapping", 50.0),
        logit_cap=read_cap(options, "final_logit_softcapping", 30.0),
    )


GEMMA2 = Family(_read, "Gemma2ForCausalLM")
