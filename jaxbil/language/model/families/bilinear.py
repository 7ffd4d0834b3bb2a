"""Bilinear transformers as Pearce et al.'s code saves them."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxbil.errors import CheckpointError
from jaxbil.language.model.bilinear import TransformerConfig, rotary_frequencies
from jaxbil.language.model.families.family import refuse_unknown
from jaxbil.runtime import devices
from jaxbil.storage.export import Export
from jaxbil.storage.options import MOST_LAYERS, Options
from jaxbil.storage.tensors import Tensors
from jaxbil.tensor.activations import GATES


def read_settings(options: Options) -> dict[str, Any]:
    """The fields of a `TransformerConfig` but for `n_vocab`, which only the weights show."""
    settings: dict[str, Any] = {key: options.count(key) for key in ("n_head", "n_ctx", "d_model", "d_hidden")}
    settings["n_layer"] = options.count("n_layer", MOST_LAYERS)
    if settings["d_model"] % (2 * settings["n_head"]):
        raise CheckpointError(
            f"In {options.path}, d_model ({settings['d_model']}) must split into n_head ({settings['n_head']}) "
            "heads of even width."
        )
    options.choice("attention2", [False], False)
    for key in ("bilinear", "bias", "normalization", "scale_attn"):
        settings[key] = options.get(key, bool, getattr(TransformerConfig, key))
    settings["gate"] = options.choice("gate", [False, *GATES], False) or None
    options.ignore("repo", "architectures", "model_type", "tie_word_embeddings")  # the original class reads none
    refuse_unknown(options)
    return settings


def read_weights(
    tensors: Tensors, settings: dict[str, Any], shard: bool | None, budget: int
) -> tuple[TransformerConfig, dict[str, Array]]:
    vocabulary, width = tensors.check("transformer.wte.weight", None, settings["d_model"])
    config = TransformerConfig(**settings, n_vocab=vocabulary)
    place = devices.placement(tensors.sizes(), shard, budget)

    # One at a time onto the device, so that the peak is the model and one tensor.
    weights = {n: place(tensors.take(n, vocabulary, width)) for n in ("transformer.wte.weight", "lm_head.weight")}
    for layer in range(config.n_layer):
        for part, shape in config.layer_shapes().items():
            key = f"transformer.h.{layer}.{part}"
            derived = part == "attn.rotary.inv_freq" and key not in tensors
            weights[key] = place(rotary_frequencies(*shape) if derived else tensors.take(key, *shape))
    tensors.finish()
    return config, weights


def as_export(config: TransformerConfig, weights: dict[str, Array], tokenizer_name: str | None) -> Export:
    """The original class has one `d_hidden`, so after an edit every layer is padded to the widest."""
    tensors: dict[str, Any] = dict(weights)
    mlps = [f"transformer.h.{layer}.mlp." for layer in range(config.n_layer)]
    d_hidden = max(tensors[mlp + "p.weight"].shape[1] for mlp in mlps)
    sides = 2 if config.bilinear else 1
    for mlp in mlps:
        if missing := d_hidden - tensors[mlp + "p.weight"].shape[1]:
            tensors[mlp + "p.weight"] = np.pad(tensors[mlp + "p.weight"], [(0, 0), (0, missing)])
            for name in ("w.weight", "w.bias") if config.bias else ("w.weight",):
                tensors[mlp + name] = _with_zero_rows(np.asarray(tensors[mlp + name]), sides, missing)

    options = {"architectures": ["Transformer"], **dataclasses.asdict(config), "tokenizer": tokenizer_name}
    options["d_hidden"] = d_hidden
    del options["n_vocab"]  # the original class asks the tokenizer
    return Export(tensors, options)


def _with_zero_rows(array: np.ndarray, sides: int, count: int) -> np.ndarray:
    """`count` more rows at the end of each side, so that left and right rows still pair up."""
    zeros = np.zeros((count, *array.shape[1:]), array.dtype)
    return np.concatenate([part for side in np.split(array, sides) for part in (side, zeros)])
