"""Bilinear transformers as Pearce et al.'s code saves them."""

import dataclasses
import logging
import os
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbil.convert import stored
from jaxbil.convert.checkpoint import Checkpoint
from jaxbil.convert.options import Options
from jaxbil.convert.source import Source, local_path
from jaxbil.convert.tensors import Tensors, embedded_config
from jaxbil.convert.tokenizer import LazyTokenizer, tokenizer_to_save
from jaxbil.errors import CheckpointError
from jaxbil.lm.bilinear import TransformerConfig, rotary_frequencies
from jaxbil.lm.transformer import Transformer
from jaxbil.models.bilinear import GATES

_log = logging.getLogger(__name__)
# Beside `repo`, these are what transformers may write into any config. The original class reads none of them.
_HARMLESS = (
    *("repo", "architectures", "transformers_version", "torch_dtype", "dtype", "model_type", "_name_or_path"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "torchscript", "_attn_implementation_autoset"),
)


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
    file = local_path(path_or_repo)
    embedded = embedded_config(file)
    overrides: dict[str, Any] = {} if scale_attn is None else {"scale_attn": bool(scale_attn)}
    if not embedded and stored.kind_of(source):
        settings, weights = stored.load(source, "transformer")
        name = settings.pop("tokenizer")
        config = TransformerConfig(**{**settings, **overrides})
        return Transformer(config, weights, LazyTokenizer(source, tokenizer or name))

    options = embedded or Options.load(source.require("config.json"))
    if options.values.get("model_type") == "llama":
        from jaxbil.convert.families import llama

        model = llama.config(options)
        tensors = Tensors.of_model(source)
        weights = {name: jnp.asarray(tensors.take(name, *shape)) for name, shape in model.layout.shapes().items()}
        return Transformer(model, weights, LazyTokenizer(source, tokenizer))
    if source.repo == "tdooms/ts-medium" and "scale_attn" not in {**options.values, **overrides}:
        _log.warning("ts-medium seems to predate the attention scale. Compare lm.loss with scale_attn=False.")
    settings = _settings(options)
    name = options.get("tokenizer", str, None)
    options.warn_of_unknown(_HARMLESS)
    tensors = Tensors.open(file) if embedded else Tensors.of_model(source)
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


def as_checkpoint(lm: Transformer) -> Checkpoint:
    """The original class has one `d_hidden`, so after an edit every layer is padded to the widest."""
    tensors: dict[str, Any] = lm.weights()
    mlps = [f"transformer.h.{layer}.mlp." for layer in range(lm.config.n_layer)]
    d_hidden = max(tensors[mlp + "p.weight"].shape[1] for mlp in mlps)
    sides = 2 if lm.config.bilinear else 1
    for mlp in mlps:
        if missing := d_hidden - tensors[mlp + "p.weight"].shape[1]:
            tensors[mlp + "p.weight"] = np.pad(tensors[mlp + "p.weight"], [(0, 0), (0, missing)])
            for name in ("w.weight", "w.bias") if lm.config.bias else ("w.weight",):
                tensors[mlp + name] = _with_zero_rows(np.asarray(tensors[mlp + name]), sides, missing)

    tokenizer_name, tokenizer = tokenizer_to_save(lm)
    config = {"architectures": ["Transformer"], **dataclasses.asdict(lm.config), "tokenizer": tokenizer_name}
    config["d_hidden"] = d_hidden
    del config["n_vocab"]  # the original class asks the tokenizer
    return Checkpoint(tensors, config, tokenizer=tokenizer)


def _with_zero_rows(array: np.ndarray, sides: int, count: int) -> np.ndarray:
    """`count` more rows at the end of each side, so that left and right rows still pair up."""
    zeros = np.zeros((count, *array.shape[1:]), array.dtype)
    return np.concatenate([part for side in np.split(array, sides) for part in (side, zeros)])
