"""Transformers of every family, in and out."""

import dataclasses
import json
import logging
import os
from typing import Any

from jaxbil import sharding
from jaxbil.convert import stored
from jaxbil.convert.checkpoint import Checkpoint
from jaxbil.convert.families import bilinear, catalog
from jaxbil.convert.options import Options
from jaxbil.convert.source import Source, local_path
from jaxbil.convert.tensors import Tensors, embedded_config
from jaxbil.convert.tokenizer import LazyTokenizer, tokenizer_to_save
from jaxbil.errors import InputError
from jaxbil.lm.bilinear import TransformerConfig
from jaxbil.lm.layout import ModelConfig
from jaxbil.lm.transformer import Transformer
from jaxbil.resources import resolve_budget

_log = logging.getLogger(__name__)


def load_transformer(
    path_or_repo: str | os.PathLike[str],
    *,
    scale_attn: bool | None = None,
    tokenizer: str | None = None,
    revision: str | None = None,
    shard: bool | None = None,
    memory_budget: float | None = None,
) -> Transformer:
    """A language model from a folder or a Hub repo, in its original format or jaxbil's.

    It may be a bilinear transformer, or a Llama, Mistral, Qwen2, Qwen3, Gemma 2, Gemma 3, GPT-2 or GPT-NeoX model.

    Args:
        scale_attn: for a bilinear transformer, overrides whether attention outputs are divided by sqrt(2 n_layer).
            Older checkpoints predate that factor without saying so; the right setting has the lower `lm.loss`.
        tokenizer: "ts-4096", "mistral" or "gpt2", for a model with no tokenizer files of its own.
        revision: a branch, tag or commit of the Hub repo. `owner/repo@revision` says the same.
        shard: whether to split every matrix over this host's devices. By default they are split if together they
            exceed `memory_budget`.
        memory_budget: the bytes that the weights may take on one device; by default half of its memory.
    """
    shard = sharding.checked_choice(shard)
    budget = resolve_budget(memory_budget)
    source = Source.of(path_or_repo, revision)
    file = local_path(path_or_repo)
    embedded = embedded_config(file)
    overrides: dict[str, Any] = {} if scale_attn is None else {"scale_attn": bool(scale_attn)}
    if not embedded and stored.kind_of(source):
        return _load_stored(source, overrides, tokenizer, shard, budget)

    def tensors() -> Tensors:
        """Called only once the config has passed, since it may download gigabytes."""
        return Tensors.open(file) if embedded else Tensors.of_model(source)

    options = embedded or Options.load(source.require("config.json"))
    if catalog.is_ordinary(options):
        config = _ordinary_config(options, overrides)
        weights = catalog.read_weights(tensors(), config, shard, budget)
        return Transformer(config, weights, LazyTokenizer(source, tokenizer))

    if source.repo == "tdooms/ts-medium" and "scale_attn" not in {**options.values, **overrides}:
        _log.warning("ts-medium seems to predate the attention scale. Compare lm.loss with scale_attn=False.")
    name = options.get("tokenizer", str, None)
    settings = {**bilinear.read_settings(options), **overrides}
    shape, weights = bilinear.read_weights(tensors(), settings, shard, budget)
    return Transformer(shape, weights, LazyTokenizer(source, tokenizer or name))


def as_checkpoint(lm: Transformer) -> Checkpoint:
    stored.refuse_edits(lm)
    name, tokenizer = tokenizer_to_save(lm)
    if isinstance(lm.config, ModelConfig):
        return Checkpoint(lm.weights(), json.loads(lm.config.original), tokenizer=tokenizer)
    return dataclasses.replace(bilinear.as_checkpoint(lm.config, lm.weights(), name), tokenizer=tokenizer)


def _load_stored(
    source: Source, overrides: dict[str, Any], tokenizer: str | None, shard: bool | None, budget: int
) -> Transformer:
    settings, arrays = stored.read(source, "transformer")
    name = settings.pop("tokenizer")
    config: ModelConfig | TransformerConfig
    if "config" in settings:
        config = _ordinary_config(Options(source.folder / "model.json", settings["config"]), overrides)
    else:
        config = TransformerConfig(**{**settings, **overrides})
    place = sharding.placement([(array.shape, array.nbytes) for array in arrays.values()], shard, budget)
    weights = {name: place(arrays.pop(name)) for name in list(arrays)}
    return Transformer(config, weights, LazyTokenizer(source, tokenizer or name))


def _ordinary_config(options: Options, overrides: dict[str, Any]) -> ModelConfig:
    config = catalog.read_config(options)
    if overrides:
        raise InputError(f"scale_attn applies only to a bilinear transformer, and this is {config.family}. Drop it.")
    return config
