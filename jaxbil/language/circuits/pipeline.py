"""The long stages of one layer's analysis. What they hold depends on no FREE key, so each is computed once."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import pandas as pd

from jaxbil.language.circuits.eigenpairs import decompose_in_stages
from jaxbil.language.circuits.faithfulness import EXACT_ENOUGH, Faithfulness, FitCheck, faithfulness, fit_check
from jaxbil.language.circuits.outputs import Directions
from jaxbil.language.circuits.profiles import Profiler, Profiles, profile_columns, profiles_in_stages
from jaxbil.language.circuits.record import RandomDirections
from jaxbil.language.circuits.refit import Refit, refit
from jaxbil.language.circuits.sample import Sampler, TokenSample
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.stages import Reader, read_text
from jaxbil.language.circuits.statistics import (
    R_FIT,
    R_LINEAR,
    SCORES,
    r_column,
    random_direction_scores,
    ranks_in,
    scores,
)
from jaxbil.language.circuits.tally import Tally, TallyState
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.outliers import Outliers
from jaxbil.runtime import hosts
from jaxbil.storage.stage import Stage
from jaxbil.tensor.spectrum import Spectrum

_log = logging.getLogger(__name__)

R = TypeVar("R")

FAITHFULNESS_STAGE = "faithfulness"
FEATURES_STAGE = "features"
LIMITS_STAGE = "size-limits"
TALLY_STAGE = "tally"
_SAMPLE_STAGE = "sample"
_FIT_CHECK_STAGE = "fit-check"
_REFIT_STAGE = "refit"
_RANDOM_DIRECTIONS_STAGE = "random-directions"
_MOST_RANDOM_DIRECTIONS = 8192  # as many as the features that the reproduction study searched
_DOCUMENTS_WITHOUT_SAES = 8  # then only the eigenpairs are checked, and any tokens show a fault in them


@dataclasses.dataclass(frozen=True)
class FeatureTable:
    features: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class _SizeLimits:
    limits: np.ndarray


@dataclasses.dataclass(frozen=True)
class Measurements:
    """`features` is features.csv. `resumed_from` is the number of documents that earlier processes had read."""

    site: Site
    checks: Faithfulness
    spectrum: Spectrum
    tally: TallyState
    features: pd.DataFrame
    resumed_from: int
    profiler: Profiler | None
    profiles: Profiles | None
    random_directions: RandomDirections | None

    def row(self) -> dict[str, Any]:
        """The layer's columns of runs.csv."""
        features = self.features
        means = {mean_r_column(rank): features[r_column(rank)].mean() for rank in ranks_in(features)}
        means.update({f"mean_{column}": features[column].mean() for column in (R_LINEAR, R_FIT) if column in features})
        return {
            "layer": self.site.layer,
            "tokens": int(self.tally.tokens[0]),
            "features": len(features),
            "features_with_r": int(features[r_column(2)].count()),
            **means,
            "share_above_0.75": share_well_predicted(features),
            **self.checks.as_dict(),
        }


def mean_r_column(rank: int) -> str:
    return f"mean_{r_column(rank)}"


def share_well_predicted(features: pd.DataFrame, column: str = r_column(2)) -> float:
    """Of the features that have an r in that column, the share above Pearce et al.'s threshold of 0.75."""
    return float((features[column].dropna() > 0.75).mean())


def measure_fit(site: Site, text: AnalysedText, stages: Stage) -> dict[str, float]:
    """The fit's columns of runs.csv, if there is a fit. They do not depend on the outputs."""
    if site.fit is None:
        return {}

    def measure() -> FitCheck:
        _log.info("Measuring the fit's error on this text.")
        return fit_check(site, list(text.sample(site)))

    check = _once_on_the_lead(stages / _FIT_CHECK_STAGE, FitCheck, measure)
    return {"fit_tokens": site.fit.tokens, **check.as_dict()}


def measure_layer(
    site: Site,
    ranks: tuple[int, ...],
    text: AnalysedText,
    stages: Stage,
    progress: bool,
    *,
    explore: bool,
    memory_budget: float | None = None,
) -> Measurements:
    """`explore` adds a profile of every feature. `memory_budget` is the eigensolvers'.

    Several hosts call this together, and all get the result. Only the lead reads and writes the stages.
    """
    site = _with_limits(site, text, stages / LIMITS_STAGE)
    check = functools.partial(_faithfulness, site, text, memory_budget)
    checks = _once_on_the_lead(stages / FAITHFULNESS_STAGE, Faithfulness, check)
    if checks.eigenpair_error > EXACT_ENOUGH:
        _log.warning("The eigenpairs miss the true pre-activations by %.1e.", checks.eigenpair_error)
    spectrum = decompose_in_stages(site.form, ranks[-1], stages, progress, memory_budget)
    linear_terms = None if site.fit is None else _refit(site, spectrum, ranks, stages / _REFIT_STAGE, progress)
    resumed_from, tally, sample = _collect(site, spectrum, ranks, linear_terms, text, stages, explore, progress)
    table = _once_on_the_lead(
        stages / FEATURES_STAGE, FeatureTable, lambda: _feature_table(site, spectrum, ranks, tally)
    )
    features = table.features
    if isinstance(site.outputs, Directions):
        features.insert(1, "label", site.outputs.labels)

    profiler = profiles = None
    if sample is not None:
        profiler = Profiler(site, sample, spectrum, linear_terms)
        profiles = profiles_in_stages(site, sample, profiler, stages, progress)
        features = features.join(profile_columns(profiles))

    random_directions = None
    if site.fit is None:  # a run with a fit judges no claims
        control = functools.partial(_random_directions, site)
        random_directions = _once_on_the_lead(stages / _RANDOM_DIRECTIONS_STAGE, RandomDirections, control)
    return Measurements(site, checks, spectrum, tally, features, resumed_from, profiler, profiles, random_directions)


def _once_on_the_lead(stage: Stage, kind: type[R], compute: Callable[[], R]) -> R:
    return hosts.from_lead(lambda: stage.once(kind, compute))


def _with_limits(site: Site, text: AnalysedText, stage: Stage) -> Site:
    if site.fit is not None:  # which has its own
        return site
    saved = _once_on_the_lead(stage, _SizeLimits, lambda: _SizeLimits(site.limits_on(text.stream())))
    return site.with_limits(saved.limits)


def _refit(site: Site, spectrum: Spectrum, ranks: tuple[int, ...], stage: Stage, progress: bool) -> Refit:
    """Each host fits a run of the features."""
    if (saved := hosts.from_lead(lambda: stage.latest_record(Refit))) is not None:
        return saved[1]

    def of_own_features() -> Refit | None:
        if not (own := hosts.own_share(range(site.form.n_outputs))):
            return None
        some = jax.tree.map(lambda array: array[own[0] : own[-1] + 1], spectrum)
        return refit(some, ranks, site.fit_inputs, progress)

    by_place = dict(hosts.from_each((hosts.own_place(), hosts.on_each(of_own_features))))
    whole = Refit.joined([part for place in sorted(by_place) if (part := by_place[place]) is not None])
    hosts.from_lead(lambda: stage.save_record(whole))
    return whole


def _faithfulness(site: Site, text: AnalysedText, memory_budget: float | None) -> Faithfulness:
    _log.info("Checking the eigenpairs against the model.")
    most = None if site.dictionaries else _DOCUMENTS_WITHOUT_SAES
    return faithfulness(site, itertools.islice(text.sample(site), most), memory_budget)


def _random_directions(site: Site) -> RandomDirections:
    """Each is as long as one of the features' rows, since a longer row makes a feature stronger."""
    lengths = np.linalg.norm(np.asarray(site.raw_readout), axis=1)
    longest = np.sort(lengths)[::-1][:_MOST_RANDOM_DIRECTIONS]
    return RandomDirections(np.array(len(longest)), random_direction_scores(site.mlp, longest))


def _collect(
    site: Site,
    spectrum: Spectrum,
    ranks: tuple[int, ...],
    linear_terms: Refit | None,
    text: AnalysedText,
    stages: Stage,
    explore: bool,
    progress: bool,
) -> tuple[int, TallyState, TokenSample | None]:
    """The number of the document at which this call took over, and the tally and the sample of the whole text."""
    tally_stage = stages / TALLY_STAGE
    start, tally = hosts.from_lead(lambda: tally_stage.latest_record(TallyState)) or (0, None)
    if tally is not None and tally.outliers is None:  # an earlier jaxbil's, on a text that has been found to have none
        tally = dataclasses.replace(tally, outliers=Outliers.none_yet(site.limits, site.lm.config.n_vocab))
    readers = []
    if tally is None or start < text.documents:
        tallier = Tally(site, spectrum, ranks, np.arange(site.form.n_outputs), examples=True, refit=linear_terms)
        tally = tallier.state = tally or tallier.state
        readers.append(Reader(tallier, tally_stage, start))
    else:
        _log.info("Reusing the pass over the text in %s.", tally_stage.path)

    sampler = None
    if explore:
        sampled, saved = hosts.from_lead(lambda: (stages / _SAMPLE_STAGE).latest_record(TokenSample)) or (0, None)
        if sampled < start:
            _log.info("This run has no sample for the explorer yet. Set explore to false to go without one.")
        sampler = Sampler(site, saved)
        readers.append(Reader(sampler, stages / _SAMPLE_STAGE, sampled))
    read_text(site, text, readers, progress)
    return hosts.from_lead(lambda: (start, tally, None if sampler is None else sampler.state.thinned()))


def _feature_table(site: Site, spectrum: Spectrum, ranks: tuple[int, ...], tally: TallyState) -> FeatureTable:
    correlations = tally.table(np.arange(site.form.n_outputs), ranks)
    features = correlations.merge(scores(site.form, spectrum))
    first = ["feature", "count", "lambda_1", "lambda_2", *SCORES]
    return FeatureTable(features[[*first, *features.columns.drop(first)]])
