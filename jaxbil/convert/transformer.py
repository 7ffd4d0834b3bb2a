"""Bilinear transformers as Pearce et al.'s code saves them."""

import logging
import os
from typing import Any

import jax.numpy as jnp

from jaxbil.convert import stored
from jaxbil.convert.options import Options
from jaxbil.convert.source import Source
from jaxbil.convert.tensors import Tensors
from jaxbil.convert.tokenizer import LazyTokenizer
from jaxbil.errors import CheckpointError
from jaxbil.models.bilinear import GATES
from jaxbil.models.transformer import Transformer, TransformerConfig, rotary_frequencies

_log = logging.getLogger(__name__)
_HARMLESS = ("architectures", "transformers_version", "torch_dtype", "dtype", "model_type", "_name_or_path", "repo")


def load_transformer(
    path_or_repo: str | os.PathLike[str], *, scale_attn: bool | None = None, tokenizer: str | None = None
) -> Transformer:
    """A bilinear transformer from a folder or a Hub repo, in the original format or jaxbil's.

    Args:
        scale_attn: overrides whether attention outputs are divided by sqrt(2 n_layer). Older checkpoints
            predate that factor without saying so; the right setting has the lower `lm.loss`.
        tokenizer: "ts-4096", "mistral" or "gpt2", for a model with no tokenizer files of its own.
    """
    source = Source.of(path_or_repo)
    overrides: dict[str, Any] = {} if scale_attn is None else {"scale_attn": bool(scale_attn)}
    if stored.kind_of(source):
        settings, weights = stored.load(source, "transformer")
        name = settings.pop("tokenizer")
        config = TransformerConfig(**{**settings, **overrides})
        return Transformer(config, weights, LazyTokenizer(source, tokenizer or name))

    options = Options.load(source.require("config.json"))
    if source.repo == "tdooms/ts-medium" and "scale_attn" not in {**options.values, **overrides}:
        _log.warning("ts-medium seems to predate the attention scale. Compare lm.loss with scale_attn=False.")
    settings, name = _settings(options), options.get("tokenizer", str, None)
    options.warn_of_unknown(_HARMLESS)
    tensors = Tensors.of_model(source)
    vocabulary, width = tensors.check("transformer.wte.weight", None, settings["d_model"])
    config = TransformerConfig(**{**settings, **overrides}, n_vocab=vocabulary)

    # One at a time onto the device, so that the peak is the model and one tensor.
    weights = {n: jnp.asarray(tensors.take(n, vocabulary, width)) for n in ("transformer.wte.weight", "lm_head.weight")}
    for layer in range(config.n_layer):
        for part, shape in config.layer_shapes().items():
            key = f"transformer.h.{layer}.{part}"
            derived = part == "attn.rotary.inv_freq" and key not in tensors
            weights[key] = jnp.asarray(rotary_frequencies(*shape) if derived else tensors.take(key, *shape))
    tensors.finish()
    return Transformer(config, weights, LazyTokenizer(source, tokenizer or name))


def _settings(options: Options) -> dict[str, Any]:
    settings: dict[str, Any] = {
        key: options.count(key) for key in ("n_layer", "n_head", "n_ctx", "d_model", "d_hidden")
    }
    if settings["d_model"] % (2 * settings["n_head"]):
        raise CheckpointError(
            f"In {options.path}, d_model ({settings['d_model']}) must split into n_head ({settings['n_head']}) "
            "heads of even width."
        )
    options.choice("attention2", [False], False)
    for key in ("bilinear", "bias", "normalization", "scale_attn"):
        settings[key] = options.get(key, bool, getattr(TransformerConfig, key))
    return {**settings, "gate": options.choice("gate", [False, *GATES], False) or None}
