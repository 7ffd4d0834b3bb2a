"""Transformers of every family, in and out."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from jaxbil.errors import CheckpointError, InputError
from jaxbil.language.model.config import ModelConfig
from jaxbil.language.model.families import catalog
from jaxbil.language.model.tokenizer import Choice, LazyTokenizer, chosen_tokenizer, read_stop_tokens
from jaxbil.language.model.transformer import Transformer, has_edits
from jaxbil.runtime import backends, devices
from jaxbil.runtime.resources import resolve_budget
from jaxbil.storage import models, store
from jaxbil.storage.export import Export
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source, local_path
from jaxbil.storage.tensors import Tensors, embedded_config


def load_transformer(
    path_or_repo: str | os.PathLike[str],
    *,
    scale_attn: bool | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    state_dict: str | None = None,
    revision: str | None = None,
    shard: bool | None = None,
    memory_budget: float | None = None,
    mixed_precision: bool = False,
) -> Transformer:
    """A language model from a folder or a Hub repo, in its original format or jaxbil's.

    It may be of any family that docs/checkpoints.md lists, such as a Llama, Qwen, Gemma, OLMo or bilinear model.
    The path of a local config or weights file chooses that file over the usual one in its folder.

    Args:
        scale_attn: for a bilinear transformer, overrides whether attention outputs are divided by sqrt(2 n_layer).
            Older checkpoints predate that factor without saying so; the right setting has the lower `lm.loss`.
        tokenizer: for a model with no tokenizer.json: a folder, a tokenizer's file, a Hub repo, or one of the names
            "gpt2", "mistral" and "ts-4096".
        state_dict: the key of other weights than the model's own in a training checkpoint, such as "ema".
        revision: a branch, tag or commit of the Hub repo. `owner/repo@revision` says the same.
        shard: whether to split every matrix over this host's devices. By default they are split if together they
            exceed `memory_budget`.
        memory_budget: the bytes that the weights may take on one device; by default half of its memory.
        mixed_precision: multiply by the weight matrices in bfloat16, on a device that can. `lm.in_bfloat16` tells.
    """
    if not isinstance(mixed_precision, bool):
        raise InputError(f"mixed_precision must be True or False; got {mixed_precision!r}.")
    in_bfloat16 = backends.grants_bfloat16(mixed_precision)
    shard = devices.checked_choice(shard)
    budget = resolve_budget(memory_budget)
    source = Source.of(path_or_repo, revision)
    file = local_path(path_or_repo)
    embedded = embedded_config(file)
    chosen = chosen_tokenizer(tokenizer, source)
    if not embedded and models.kind_of(source):
        models.refuse_state_dict(source, state_dict)
        return _load_stored(source, scale_attn, chosen, shard, budget, in_bfloat16)
    if not embedded:
        refuse_adapter(source)
    named = file if file.is_file() else None
    is_config = named is not None and named.suffix == ".json" and ".index." not in named.name
    options = embedded or Options.load(file if is_config else source.require("config.json"))
    if scale_attn is None and source.repo == "tdooms/ts-medium" and "scale_attn" not in options.values:
        scale_attn = False  # it predates that factor: others find a loss of 2.9 with it, against 1.34
    config = _with_scale_attn(catalog.read_config(options), scale_attn)
    generation = None if embedded else source.find_unless_failing("generation_config.json")
    lazy = _lazy_tokenizer(source, chosen, config, options, generation)

    # Only now that the config has passed, since this may download gigabytes.
    weights_file = None if is_config else named
    tensors = Tensors.open(file, state_dict) if embedded else Tensors.of_model(source, weights_file, state_dict)
    tensors.unnest(config.layout.embedding.tokens.name)
    config, weights = catalog.read_weights(tensors, config, shard, budget)
    tensors.say_what_lies_beside()
    return Transformer(config, weights, dataclasses.replace(lazy, rows=config.n_vocab), in_bfloat16=in_bfloat16)


def _load_stored(
    source: Source, scale_attn: bool | None, chosen: Choice | None, shard: bool | None, budget: int, in_bfloat16: bool
) -> Transformer:
    settings, arrays = models.read(source, "transformer")
    options = Options(source.folder / "model.json", settings)
    if "config" in settings:
        config = catalog.read_config(Options(options.path, options.get("config", dict)))
    else:  # the keys of a bilinear transformer's config, with the one that it lacks
        vocabulary = options.count("n_vocab")
        config = catalog.read_config(options).with_settings(vocabulary=vocabulary)
    config = _with_scale_attn(config, scale_attn)
    needed = config.layout.shapes()
    for part in sorted(needed.keys() | arrays.keys()):
        may_be_wider = config.can_fold_edits and ".mlp." in part
        if part not in needed or part not in arrays or (arrays[part].shape != needed[part] and not may_be_wider):
            raise store.damaged(source.folder, f"its settings and its arrays disagree about {part}")
    place = devices.placement([(array.shape, array.nbytes) for array in arrays.values()], shard, budget)
    weights = {part: place(arrays.pop(part)) for part in list(arrays)}
    return Transformer(config, weights, _lazy_tokenizer(source, chosen, config, options, None), in_bfloat16=in_bfloat16)


def _lazy_tokenizer(
    source: Source, chosen: Choice | None, config: ModelConfig, options: Options, generation: Path | None
) -> LazyTokenizer:
    name = chosen or options.get("tokenizer", str, None) or config.settings.usual_tokenizer
    # The last is the model's own part of a config that has several.
    configs = [options, Options(options.path, json.loads(config.original))]
    stop = read_stop_tokens(configs if generation is None else [Options.load(generation), *configs])
    return LazyTokenizer(source, name, config.n_vocab, stop)


def _with_scale_attn(config: ModelConfig, scale_attn: bool | None) -> ModelConfig:
    if scale_attn is None:
        return config
    if not hasattr(config, "scale_attn"):
        raise InputError(f"scale_attn applies only to a bilinear transformer, and this is {config.family}. Drop it.")
    return config.with_settings(scale_attn=bool(scale_attn))


def refuse_adapter(source: Source) -> None:
    """transformers applies an adapter that lies beside a model, so the weights alone are another model."""
    if source.find("adapter_config.json"):
        raise CheckpointError(
            f"{source} holds a LoRA or other PEFT adapter (adapter_config.json), which jaxbil does not apply. Merge it "
            "first, with peft.AutoPeftModelForCausalLM.from_pretrained(PATH).merge_and_unload().save_pretrained(NEW), "
            "and copy the tokenizer's files there. For the weights without it, use a copy that lacks that file."
        )


def save_transformer(lm: Transformer, folder: str | os.PathLike[str]) -> None:
    _refuse_edits(lm)
    name = _tokenizer_name(lm)
    settings = {**lm.config.settings.saved(lm.config.original), "tokenizer": name, **_stop_setting(lm)}
    models.write(folder, "transformer", lm.weights(), _tokenizer_to_write(lm, name), settings=settings)


def transformer_export(lm: Transformer) -> Export:
    _refuse_edits(lm)
    export = lm.config.settings.exported(lm.config.original, lm.weights(), _tokenizer_name(lm))
    config = {**(export.config or {}), **_stop_setting(lm)}
    name = config.get("tokenizer") or getattr(lm.config.settings, "usual_tokenizer", None)
    return dataclasses.replace(export, config=config, tokenizer=_tokenizer_to_write(lm, name))


def _refuse_edits(lm: Transformer) -> None:
    if has_edits(lm):
        raise InputError(
            "This model has an edit at a hook point, which is no part of its weights and would be lost. "
            "Write the model without the edit, and call with_edit again after loading it."
        )


def _tokenizer_name(lm: Transformer) -> str | None:
    """Never a path, which would mean nothing on another machine."""
    name = lm._tokenizer.name if isinstance(lm._tokenizer, LazyTokenizer) else None
    return name if isinstance(name, str) else None


def _tokenizer_to_write(lm: Transformer, name: str | None) -> Any:
    """None if the model has no tokenizer, or if the `name` in the written config finds it again."""
    lazy = lm._tokenizer
    return None if isinstance(lazy, LazyTokenizer) and not lazy.needs_files(name) else lm.tokenizer


def _stop_setting(lm: Transformer) -> dict[str, Any]:
    """For the written config, where transformers too looks when there is no generation_config.json."""
    stop = lm._tokenizer.stop if isinstance(lm._tokenizer, LazyTokenizer) else ()
    return {"eos_token_id": list(stop) if len(stop) > 1 else stop[0]} if stop else {}


def load_for_a_run(
    model: str, memory_budget: float | None, scale_attn: bool | None = None, **options: Any
) -> Transformer:
    """A run keeps much else on the devices, so its model is split once it takes half of the budget."""
    budget = max(1, resolve_budget(memory_budget) // 2)
    return load_transformer(model, scale_attn=scale_attn, memory_budget=budget, **options)
