"""The long stages of one layer's analysis. What they hold depends on no FREE key, so each is computed once."""

import dataclasses
import itertools
import logging
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.analysis.circuits.correlation import Tally, TallyState
from jaxbil.analysis.circuits.faithfulness import EXACT_ENOUGH, Faithfulness, FitCheck, faithfulness, fit_check
from jaxbil.analysis.circuits.outputs import Directions
from jaxbil.analysis.circuits.profiles.profile import Profiler
from jaxbil.analysis.circuits.profiles.sample import Sample, Sampler
from jaxbil.analysis.circuits.ranks import R_FIT, R_LINEAR, r_column, ranks_in
from jaxbil.analysis.circuits.refit import Refit, refit
from jaxbil.analysis.circuits.search import SCORES, scores
from jaxbil.analysis.circuits.site import Site
from jaxbil.experiments.circuits.explore import profile_columns, profiles_in_stages
from jaxbil.experiments.circuits.reading import Reader, read_text
from jaxbil.experiments.circuits.record import Profiles
from jaxbil.experiments.circuits.spectra import decompose_in_stages
from jaxbil.experiments.circuits.text import AnalysedText
from jaxbil.tensor.spectrum import Spectrum
from jaxbil.workspace.stage import Stage

_log = logging.getLogger(__name__)

FAITHFULNESS_STAGE = "faithfulness"
FEATURES_STAGE = "features"
_TALLY_STAGE = "tally"
_SAMPLE_STAGE = "sample"
_FIT_CHECK_STAGE = "fit-check"
_REFIT_STAGE = "refit"
_DOCUMENTS_WITHOUT_SAES = 8  # then only the eigenpairs are checked, and any tokens show a fault in them


@dataclasses.dataclass(frozen=True)
class FeatureTable:
    features: pd.DataFrame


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


def share_well_predicted(features: pd.DataFrame) -> float:
    """Of the features that have an r at rank 2, the share above the study's threshold of 0.75."""
    return float((features[r_column(2)].dropna() > 0.75).mean())


def measure_fit(site: Site, text: AnalysedText, stages: Stage) -> dict[str, float]:
    """The fit's columns of runs.csv, if there is a fit. They do not depend on the outputs."""
    if site.fit is None:
        return {}

    def measure() -> FitCheck:
        _log.info("Measuring the fit's error on this text.")
        return fit_check(site, list(text.sample(site)))

    check = (stages / _FIT_CHECK_STAGE).once(FitCheck, measure)
    return {"fit_tokens": site.fit.tokens, **check.as_dict()}


def measure_layer(
    site: Site, ranks: tuple[int, ...], text: AnalysedText, stages: Stage, progress: bool, *, explore: bool
) -> Measurements:
    """`explore` adds a profile of every feature."""
    checks = (stages / FAITHFULNESS_STAGE).once(Faithfulness, lambda: _faithfulness(site, text))
    if checks.eigenpair_error > EXACT_ENOUGH:
        _log.warning("The eigenpairs miss the true pre-activations by %.1e.", checks.eigenpair_error)
    spectrum = decompose_in_stages(site.form, ranks[-1], stages, progress)
    linear_terms = None
    if site.fit is not None:
        linear_terms = (stages / _REFIT_STAGE).once(Refit, lambda: refit(spectrum, ranks, site.fit_inputs, progress))
    resumed_from, tally, sample = _collect(site, spectrum, ranks, linear_terms, text, stages, explore, progress)
    table = (stages / FEATURES_STAGE).once(FeatureTable, lambda: _feature_table(site, spectrum, ranks, tally))
    features = table.features
    if isinstance(site.outputs, Directions):
        features.insert(1, "label", site.outputs.labels)

    profiler = profiles = None
    if sample is not None:
        profiler = Profiler(site, sample, spectrum, linear_terms)
        profiles = profiles_in_stages(site, sample, profiler, stages, progress)
        features = features.join(profile_columns(profiles))
    return Measurements(site, checks, spectrum, tally, features, resumed_from, profiler, profiles)


def _faithfulness(site: Site, text: AnalysedText) -> Faithfulness:
    _log.info("Checking the eigenpairs against the model.")
    most = None if site.dictionaries else _DOCUMENTS_WITHOUT_SAES
    return faithfulness(site, itertools.islice(text.sample(site), most))


def _collect(
    site: Site,
    spectrum: Spectrum,
    ranks: tuple[int, ...],
    linear_terms: Refit | None,
    text: AnalysedText,
    stages: Stage,
    explore: bool,
    progress: bool,
) -> tuple[int, TallyState, Sample | None]:
    """The number of the document at which this call took over, and the tally and the sample of the whole text."""
    start, tally = (stages / _TALLY_STAGE).latest_record(TallyState) or (0, None)
    readers = []
    if tally is None or start < text.documents:
        tallier = Tally(site, spectrum, ranks, np.arange(site.form.n_outputs), examples=True, refit=linear_terms)
        tally = tallier.state = tally or tallier.state
        readers.append(Reader(tallier, stages / _TALLY_STAGE, start))
    else:
        _log.info("Reusing the pass over the text in %s.", (stages / _TALLY_STAGE).path)

    sampler = None
    if explore:
        sampled, saved = (stages / _SAMPLE_STAGE).latest_record(Sample) or (0, None)
        if sampled < start:
            _log.info("This run has no sample for the explorer yet. Set explore to false to go without one.")
        sampler = Sampler(site, saved)
        readers.append(Reader(sampler, stages / _SAMPLE_STAGE, sampled))
    read_text(site, text, readers, progress)
    return start, tally, None if sampler is None else sampler.state.thinned()


def _feature_table(site: Site, spectrum: Spectrum, ranks: tuple[int, ...], tally: TallyState) -> FeatureTable:
    correlations = tally.table(np.arange(site.form.n_outputs), ranks)
    features = correlations.merge(scores(site.form, spectrum))
    first = ["feature", "count", "lambda_1", "lambda_2", *SCORES]
    return FeatureTable(features[[*first, *features.columns.drop(first)]])
