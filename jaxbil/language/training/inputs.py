"""All that a language run needs before it trains, with every check that can refuse it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbil.errors import ConfigError, DataError
from jaxbil.language.circuits.describe_request import check_words
from jaxbil.language.circuits.memory import check_size
from jaxbil.language.circuits.pipeline_text import AnalysedText, analysed_text
from jaxbil.language.model.bilinear import TransformerConfig
from jaxbil.language.text.documents import Distinct, as_documents
from jaxbil.language.text.files import survey
from jaxbil.language.text.tokens import batches, packed
from jaxbil.language.training import negation_negation, saes_sae_task
from jaxbil.language.training import task as transformer_task
from jaxbil.language.training.config import SMALLEST_VOCABULARY, LanguageConfig
from jaxbil.language.training.inputs_corpus import Corpus, open_corpus, train_tokenizer
from jaxbil.runtime.resources import require_memory
from jaxbil.sweep.task import Task

_BYTES_A_WEIGHT = 12  # with Adam's two moments
_BYTES_A_WORD = 128  # the tokenizer's trainer reserves its tables at once, and aborts the process if it cannot


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """The rows are packed tokens. `analysed` is the validation text that is new, as far as `documents` allows."""

    corpus: Corpus
    analysed: AnalysedText
    tokenizer: Any
    train_rows: np.ndarray
    valid_rows: np.ndarray
    sae_tokens: int
    shape: TransformerConfig
    task: Task
    data_facts: dict[str, Any]


def prepare(config: LanguageConfig) -> Inputs:
    config.check()
    _require_room(config)
    corpus = open_corpus(config.dataset, config.encoding)
    whole = survey(itertools.chain(corpus.valid(), corpus.train()), config.dataset)
    tokenizer = train_tokenizer(corpus.train(), config.vocabulary)
    train_rows = packed(corpus.train(), tokenizer, config.context)
    valid_rows = packed(corpus.valid(), tokenizer, config.context)
    _require_rows(config, len(train_rows), len(valid_rows))
    _require_sae_tokens(config, corpus, tokenizer)
    seen = np.fromiter((one.lot for one in as_documents(corpus.train(), tokenizer, config.context)), np.int64)
    distinct = Distinct(tokenizer, config.context, seen)
    analysed, facts = analysed_text(
        corpus.valid, f"The validation text of {config.dataset}", distinct, config.documents
    )
    sae_tokens = min(config.sae_tokens, train_rows.size + config.context)
    require_memory(16 * sae_tokens * config.width, "Holding the SAEs' activations", "Lower sae_tokens.")

    _require_room_for_transformers(config, len(tokenizer))
    shape = transformer_task.architecture(config, len(tokenizer))
    task = transformer_task.make_task(config, shape, len(train_rows))
    _require_countable("epochs", task)
    _require_countable("sae_epochs", saes_sae_task.make_task(config, sae_tokens))
    untrained = transformer_task.build(shape, task.init(jax.random.key(0), {}), tokenizer)
    check_words(untrained, config.sae_layer, config)
    return Inputs(
        corpus=corpus,
        analysed=analysed,
        tokenizer=tokenizer,
        train_rows=train_rows,
        valid_rows=valid_rows,
        sae_tokens=sae_tokens,
        shape=shape,
        task=task,
        data_facts={**whole, "train_tokens": train_rows.size, "validation": corpus.split, "census": facts["census"]},
    )


def _require_room(config: LanguageConfig) -> None:
    """The sizes that follow from the config alone, before any text is read."""
    require_memory(
        _BYTES_A_WORD * config.vocabulary, f"Training a tokenizer of {config.vocabulary:,} tokens", "Lower vocabulary."
    )
    _require_room_for_transformers(config, SMALLEST_VOCABULARY)
    require_memory(
        4 * config.heads * config.context**2, f"Attention over a row of {config.context:,} tokens", "Lower context."
    )
    sae_weights = len(saes_sae_task.POINTS) * 2 * config.sae_latents * config.width
    require_memory(
        _BYTES_A_WEIGHT * sae_weights,
        f"Training SAEs of {config.sae_latents:,} latents",
        "Lower sae_expansion or width.",
    )
    rank = min(config.width, max(config.ranks, default=2))
    check_size(config.sae_latents, rank, config.width)


def _require_room_for_transformers(config: LanguageConfig, vocabulary: int) -> None:
    weights = transformer_task.weight_count(transformer_task.architecture(config, vocabulary))
    require_memory(
        _BYTES_A_WEIGHT * weights * len(config.seeds),
        f"Training a transformer of {config.layers:,} layers and width {config.width:,} for each seed",
        "Lower width, layers or vocabulary, or give fewer seeds.",
    )


def _require_countable(key: str, task: Task) -> None:
    if (steps := task.epochs * task.steps_per_epoch) > np.iinfo(np.int32).max:
        raise ConfigError(f"{key} makes {steps:,} optimiser steps, which is more than can be counted. Lower it.")


def _require_rows(config: LanguageConfig, train_rows: int, valid_rows: int) -> None:
    if train_rows < config.batch_size or not valid_rows:
        raise DataError(
            f"{config.dataset} makes {train_rows} training and {valid_rows} validation rows of "
            f"{config.context} tokens, and a batch has {config.batch_size}. Give more text, with a document on "
            "each line, or lower context or batch_size."
        )


def sae_texts(config: LanguageConfig, corpus: Corpus, tokenizer: Any) -> Iterator[str]:
    """The SAEs read only the start of each document, so more texts are repeats to them than to the transformer."""
    return (
        corpus.train()
        if config.dataset == negation_negation.NAME
        else Distinct(tokenizer, config.context)(corpus.train())
    )


def _require_sae_tokens(config: LanguageConfig, corpus: Corpus, tokenizer: Any) -> None:
    # Each document has a token, so this many documents show whether there are enough.
    first = itertools.islice(sae_texts(config, corpus, tokenizer), saes_sae_task.fewest_tokens(config))
    tokens = sum(batch.counted.sum() for batch in batches(first, tokenizer, config.context, 4096))
    saes_sae_task.require_tokens(config, tokens)
