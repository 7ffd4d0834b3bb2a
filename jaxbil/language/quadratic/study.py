"""The stages of `jaxbil quadratic`."""

import dataclasses
import functools
import logging
import zlib
from typing import Any

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveInt
from tqdm import tqdm

from jaxbil.errors import ConfigError
from jaxbil.language import earlier_rules
from jaxbil.language.left_out import FITTED, MEASURED, outlier_table
from jaxbil.language.model.fingerprints import model_fingerprints
from jaxbil.language.model.loading import load_for_a_run
from jaxbil.language.model.transformer import Transformer, checked_layer, parts_of
from jaxbil.language.outliers import Outliers
from jaxbil.language.passes import ForwardPass, checked_context
from jaxbil.language.quadratic import errors, fitting
from jaxbil.language.quadratic.stored import fit_in_stages
from jaxbil.language.text.config import TextSettings
from jaxbil.language.text.documents import FEWEST_DOCUMENTS, TextSample, draw, template_fingerprints
from jaxbil.language.text.files import documents, survey, text_files
from jaxbil.runtime.backends import product_type
from jaxbil.storage import identity
from jaxbil.storage.stage import Stage
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.config import PathText, Several
from jaxbil.study.models import EXTERNAL, StoredModel
from jaxbil.study.steps import Findings, Work

LAYERS_FILE = "layers.csv"

_log = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.2  # at most, of a short text
_COLUMNS = ["layer", "unexplained", "unexplained_linear", "kl", "kl_linear", "kl_mean", "unexplained_mean"]


class QuadraticConfig(TextSettings):
    """`model` is a folder or a Hub name, and `dataset` the text. docs/language.md describes the keys."""

    GROWING = ("layers",)
    FREE = ("other_text", "other_text_fingerprint", "kl_tokens")

    model: PathText
    dataset: PathText = ""
    tokenizer: PathText | None = None
    mixed_precision: bool = False
    layers: Several[NonNegativeInt] = ()
    fit_tokens: PositiveInt | None = None
    context: PositiveInt | None = None
    kl_tokens: PositiveInt = 2048
    other_text: PathText | None = None


@dataclasses.dataclass(frozen=True)
class FitErrors:
    """On one text. `layers` has a row for each fit, and `losses` one for each way of replacing the MLPs.

    `outliers` is an `outlier_table` by `layer`. A stored run that counted those tokens has none.
    """

    layers: pd.DataFrame
    losses: pd.DataFrame
    outliers: pd.DataFrame | None = None


@dataclasses.dataclass(frozen=True)
class QuadraticAnalysis:
    held_out: FitErrors
    other: FitErrors | None


@dataclasses.dataclass(frozen=True)
class _Table:
    rows: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class _Unexplained:
    """`outlying` is [layers, vocabulary]: how often each token was left out."""

    rows: pd.DataFrame
    outlying: np.ndarray


def run(config: QuadraticConfig, workspace: Workspace) -> Findings:
    if not config.dataset:
        raise ConfigError("Give the text to fit on, as in --config.dataset=tinystories.")
    for text in filter(None, (config.dataset, config.other_text)):
        text_files(config.corpus(text))  # refuses a missing text before a long download
    lm = load_for_a_run(
        config.model, workspace.memory_budget, tokenizer=config.tokenizer, mixed_precision=config.mixed_precision
    )
    layers = sorted({checked_layer(lm, layer) for layer in config.layers or range(lm.config.n_layer)})
    corpus = config.corpus(config.dataset)
    data_facts = survey(documents(corpus), corpus.name)
    held_out, training = _split(lm, layers, config, workspace.memory_budget)
    other, other_fingerprint = _other_text(lm, config, training)

    fingerprints = {"data_fingerprint": data_facts["fingerprint"], "other_text_fingerprint": other_fingerprint}
    fingerprints |= template_fingerprints(training.census, lm.tokenizer)
    # With the layers spelt out, a run of some layers can grow into one of all.
    explicit = config.replace(layers=layers, context=training.context)
    steps.lock_folder(
        workspace, explicit, fingerprints | model_fingerprints(lm), [LAYERS_FILE], check=earlier_rules.check_fit
    )
    fits = {layer: fit._approximation for layer, fit in fit_in_stages(workspace, lm, layers, training).items()}
    device_count = steps.go_on_alone(workspace)

    measure = functools.partial(_measure, ForwardPass(lm), lm.tokenizer, fits, config.kl_tokens, workspace.progress)
    analysis = QuadraticAnalysis(
        held_out=measure(held_out, workspace.stages / "held-out"),
        other=None if other is None else measure(other, workspace.stages / f"text-{other_fingerprint[:16]}"),
    )
    tokens = {"fit": training.tokens, "held_out": held_out.tokens, "other": None if other is None else other.tokens}
    data_facts["vocabulary"] = lm.config.n_vocab
    if other is not None:
        data_facts["other_census"] = dataclasses.asdict(other.census)
    return Findings(
        table=analysis.held_out.layers,
        models=[StoredModel(EXTERNAL)] * len(layers),
        record=analysis,
        data_facts={**data_facts, "tokens": tokens, "census": dataclasses.asdict(training.census)},
        model_facts={"kind": EXTERNAL, "layers": lm.config.n_layer},
        work=Work(steps=training.tokens, devices=device_count, products=[product_type(lm.in_bfloat16)]),
    )


def _split(
    lm: Transformer, layers: list[int], config: QuadraticConfig, memory_budget: float | None
) -> tuple[TextSample, TextSample]:
    """The held-out documents, and those for the fit."""
    wanted = config.fit_tokens or fitting.usual_tokens(parts_of(lm).block(layers[0]).mlp)
    context = checked_context(lm, config.context)
    texts = documents(config.corpus(config.dataset))
    sample = draw(texts, lm.tokenizer, context, wanted + errors.UNEXPLAINED_TOKENS + context)
    held_out, rest = sample.split(min(errors.UNEXPLAINED_TOKENS, _HELD_OUT_SHARE * sample.tokens))
    training = rest.split(wanted)[0]
    remedy = "Give more text; a fifth of it is held out." if training.tokens < wanted else "Raise --fit-tokens."
    fitting.check_fit(lm, layers, training, remedy, memory_budget)
    return held_out, training


def _other_text(lm: Transformer, config: QuadraticConfig, training: TextSample) -> tuple[TextSample | None, str]:
    """Its documents that the fit has not seen, and its fingerprint."""
    if config.other_text is None:
        return None, ""
    corpus = config.corpus(config.other_text)
    fingerprint = survey(documents(corpus), corpus.name)["fingerprint"]
    sample = draw(documents(corpus), lm.tokenizer, training.context, errors.UNEXPLAINED_TOKENS, seen=training.hashes)
    sample.census.require(FEWEST_DOCUMENTS, corpus.name, "Give another --other-text.")
    if template := template_fingerprints(sample.census, lm.tokenizer):
        fingerprint = identity.fingerprint({}, [fingerprint, template])
    return sample, fingerprint


def _measure(
    forward: ForwardPass,
    tokenizer: Any,
    fits: errors.Fits,
    kl_tokens: int,
    progress: bool,
    sample: TextSample,
    stage: Stage,
) -> FitErrors:
    @functools.cache
    def comparison() -> errors.Comparison:
        return errors.Comparison(forward, fits, sample.split(kl_tokens)[0].rows())

    def unexplained() -> _Unexplained:
        _log.info("Measuring the fits on %s tokens.", f"{sample.tokens:,}")
        by_layer, found = errors.unexplained(forward, fits, sample.rows())
        rows = [{"layer": layer, **by_layer[layer]} for layer in sorted(fits)]
        return _Unexplained(pd.DataFrame(rows), np.stack([found[layer].counts for layer in sorted(fits)]))

    def divergences(layer: int) -> _Table:
        return _Table(pd.DataFrame([{"layer": layer, **comparison().divergences(layer)}]))

    def losses() -> _Table:
        _log.info("Replacing %s.", "the fitted MLP" if len(fits) == 1 else "several of the fitted MLPs together")
        return _Table(comparison().replaced_losses())

    these_layers = zlib.crc32(repr(sorted(fits)).encode())
    measured = (stage / f"unexplained-{these_layers:08x}").once(_Unexplained, unexplained)
    outliers = []
    for layer, counts in zip(sorted(fits), measured.outlying, strict=True):
        in_the_fit = fits[layer].outliers
        assert in_the_fit is not None
        found = {FITTED: in_the_fit, MEASURED: Outliers(in_the_fit.limits, counts)}
        outliers.append(outlier_table(tokenizer, found).assign(layer=layer))
    stage = stage / f"kl-{kl_tokens}"
    bar = tqdm(sorted(fits), "Replacing", unit="layer", delay=2, disable=not progress)
    rows = [(stage / f"layer-{layer}").once(_Table, functools.partial(divergences, layer)).rows for layer in bar]
    replaced = (stage / f"losses-{these_layers:08x}").once(_Table, losses).rows
    table = measured.rows.merge(pd.concat(rows))[_COLUMNS]
    return FitErrors(table, errors.labelled_losses(replaced, sorted(fits)), pd.concat(outliers, ignore_index=True))
