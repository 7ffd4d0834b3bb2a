"""All that a language run needs before it trains, with every check that can refuse it."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from jaxbil.errors import ConfigError, DataError
from jaxbil.language.circuits.memory import check_size
from jaxbil.language.circuits.request import check_words
from jaxbil.language.circuits.text import AnalysedText, analysed_text
from jaxbil.language.model.families.bilinear import Bilinear
from jaxbil.language.model.transformer import Transformer, parts_of
from jaxbil.language.quadratic import fitting
from jaxbil.language.saes.training import SAETrainer, require_memory_for_saes
from jaxbil.language.text.documents import Distinct, TextSample, as_documents, draw
from jaxbil.language.text.files import survey
from jaxbil.language.text.tokens import end_to_end
from jaxbil.language.training import negation
from jaxbil.language.training import task as transformer_task
from jaxbil.language.training.config import SMALLEST_VOCABULARY, LanguageConfig
from jaxbil.language.training.corpus import Splits, open_splits, train_tokenizer, whole_if_copied
from jaxbil.runtime.resources import require_memory
from jaxbil.sweep.task import Task

_BYTES_A_WEIGHT = 12  # with Adam's two moments
_BYTES_A_WORD = 128  # the tokenizer's trainer reserves its tables at once, and aborts the process if it cannot


@dataclasses.dataclass(frozen=True)
class Twin:
    """The transformer with one kind of MLP. A bilinear one needs no fit, and has no `fit_text`."""

    shape: Bilinear
    task: Task
    fit_text: TextSample | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """The rows are packed tokens. `analysed` is the validation text that is new, as far as `documents` allows."""

    analysed: AnalysedText
    tokenizer: Any
    train_rows: np.ndarray
    valid_rows: np.ndarray
    sae_text: TextSample
    sae_trainer: SAETrainer
    twins: dict[str, Twin]
    data_facts: dict[str, Any]


def prepare(config: LanguageConfig, memory_budget: float | None) -> Inputs:
    config.check()
    _require_memory(config)
    text, name = whole_if_copied(config.corpus(config.dataset))
    corpus = open_splits(text)
    whole = survey(itertools.chain(corpus.valid(), corpus.train()), name)
    tokenizer = train_tokenizer(corpus.train(), config.vocabulary)
    train_rows = end_to_end(corpus.train(), tokenizer, config.context)
    valid_rows = end_to_end(corpus.valid(), tokenizer, config.context)
    _require_rows(config, len(train_rows), len(valid_rows))
    sae_text = _sae_text(config, corpus, tokenizer)
    sae_trainer = SAETrainer(
        config, config.width, sae_text.tokens, keeps_versions=True, mixed_precision=config.mixed_precision
    )
    sae_trainer.check()
    seen = np.fromiter((one.hash for one in as_documents(corpus.train(), tokenizer, config.context)), np.int64)
    distinct = Distinct(tokenizer, config.context, seen)
    analysed, facts = analysed_text(corpus.valid, f"The validation text of {name}", distinct, config.documents)

    _require_memory_for_transformers(config, len(tokenizer))
    twins: dict[str, Twin] = {}
    for mlp in config.mlp:
        shape = transformer_task.architecture(config, len(tokenizer), mlp)
        task = transformer_task.make_task(config, shape, len(train_rows))
        if (steps := task.epochs * task.steps_per_epoch) > np.iinfo(np.int32).max:
            raise ConfigError(f"epochs makes {steps:,} optimiser steps, which is more than can be counted. Lower it.")
        untrained = transformer_task.build(shape, task.init(jax.random.key(0), {}), tokenizer)
        check_words(untrained, config.sae_layer, config)
        twins[mlp] = Twin(shape, task, _fit_text(config, corpus, untrained, memory_budget))
    return Inputs(
        analysed=analysed,
        tokenizer=tokenizer,
        train_rows=train_rows,
        valid_rows=valid_rows,
        sae_text=sae_text,
        sae_trainer=sae_trainer,
        twins=twins,
        data_facts={
            **whole,
            "train_tokens": train_rows.size,
            "validation": corpus.split,
            "census": facts["census"],
            "unigram_loss": unigram_loss(train_rows, valid_rows, len(tokenizer)),
        },
    )


def unigram_loss(train_rows: np.ndarray, valid_rows: np.ndarray, vocabulary: int) -> float:
    """The baseline, which predicts each token by its count in training, plus one. A row's first is never predicted."""
    counts = np.ones(vocabulary)
    np.add.at(counts, train_rows[:, 1:], 1)  # bincount would copy all the tokens, as int64
    return float(-np.log(counts / counts.sum())[valid_rows[:, 1:]].mean())


def _require_memory(config: LanguageConfig) -> None:
    """The sizes that follow from the config alone, before any text is read."""
    require_memory(
        _BYTES_A_WORD * config.vocabulary, f"Training a tokenizer of {config.vocabulary:,} tokens", "Lower vocabulary."
    )
    _require_memory_for_transformers(config, SMALLEST_VOCABULARY)
    require_memory(
        4 * config.heads * config.context**2, f"Attention over a row of {config.context:,} tokens", "Lower context."
    )
    require_memory_for_saes(config, config.width, "Lower sae_expansion or width.")
    rank = min(config.width, max(config.ranks, default=2))
    check_size(config.sae_latents, rank, config.width)


def _require_memory_for_transformers(config: LanguageConfig, vocabulary: int) -> None:
    weights = transformer_task.weight_count(transformer_task.architecture(config, vocabulary))
    require_memory(
        _BYTES_A_WEIGHT * weights * len(config.mlp) * len(config.seeds),
        f"Training a transformer of {config.layers:,} layers and width {config.width:,} for each mlp and seed",
        "Lower width, layers or vocabulary, or give fewer seeds.",
    )


def _require_rows(config: LanguageConfig, train_rows: int, valid_rows: int) -> None:
    if train_rows < config.batch_size or not valid_rows:
        raise DataError(
            f"{config.dataset} makes {train_rows} training and {valid_rows} validation rows of "
            f"{config.context} tokens, and a batch has {config.batch_size}. Give more text, with a document on "
            "each line, or lower context or batch_size."
        )


def _sae_text(config: LanguageConfig, corpus: Splits, tokenizer: Any) -> TextSample:
    if config.dataset != negation.NAME:
        return draw(corpus.train(), tokenizer, config.context, config.sae_tokens)
    # A draw takes each document once, and this corpus has too few for that.
    found = list(as_documents(corpus.train(), tokenizer, config.context))
    whole = TextSample([one.tokens for one in found], np.array([one.hash for one in found]), config.context)
    return whole.split(config.sae_tokens)[0]


def _fit_text(
    config: LanguageConfig, corpus: Splits, lm: Transformer, memory_budget: float | None
) -> TextSample | None:
    """From the training text, so that the fit is measured on documents that it has not seen."""
    mlp = parts_of(lm).block(config.sae_layer).mlp
    if mlp.is_quadratic:
        return None
    sample = draw(corpus.train(), lm.tokenizer, config.context, fitting.usual_tokens(mlp))
    remedy = "Give more text, lower width, or give only bilinear as the mlp."
    fitting.check_fit(lm, [config.sae_layer], sample, remedy, memory_budget)
    return sample
