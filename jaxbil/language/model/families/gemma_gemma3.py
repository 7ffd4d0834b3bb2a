"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and a second rope for the sliding layers."""

import dataclasses

from jaxbil.language.model.families import gemma
from jaxbil.language.model.families.decoder import Decoder, read_decoder
from jaxbil.language.model.families.family import Family
from jaxbil.language.model.families.family_harmless import refuse_unknown
from jaxbil.language.model.families.family_rope import read_rope
from jaxbil.storage.options import Options

_DEFAULTS = {**gemma.DEFAULTS, "vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6}
_IMAGE_SETTINGS = ("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")


def text_tower(options: Options) -> Options:
    """The config of a multimodal checkpoint's text model, which is all that runs on text."""
    text = {**options.get("text_config", dict, {}), "model_type": "gemma3_text", "architectures": [GEMMA3.architecture]}
    text["tie_word_embeddings"] = options.get("tie_word_embeddings", bool, True)
    options.ignore(*_IMAGE_SETTINGS)
    refuse_unknown(options)
    return Options(options.path, text)


def text_tower_name(name: str) -> str | None:
    """A multimodal checkpoint's tensor as the text model calls it, or None if it serves images."""
    if name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector.")):
        return None
    return name.replace("language_model.", "", 1)


def _read(options: Options) -> Decoder:
    ropes = Options(options.path, options.get("rope_parameters", dict, {}))
    full = {**ropes.get("full_attention", dict, {}), **options.get("rope_scaling", dict, {})}
    local = ropes.get("sliding_attention", dict, {})
    refuse_unknown(ropes)
    options.choice("attn_logit_softcapping", [None], None)  # transformers accepts a cap here, but never applies it
    options.ignore("_sliding_window_pattern")
    period = options.count("sliding_window_pattern", default=6)
    decoder = gemma.as_gemma(read_decoder(options, _DEFAULTS, full), options, period)
    local_base = options.positive("rope_local_base_freq", 10_000)
    return dataclasses.replace(
        decoder,
        local_rope=read_rope(options, local, decoder.head_width, local_base, decoder.context),
        head_norms=True,
        logit_cap=gemma.read_cap(options, "final_logit_softcapping", None),
    )


GEMMA3 = Family(_read, "Gemma3ForCausalLM")
