"""The circuits of the features that were asked for or found. This is quick, so it is no stage."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.language.circuits import prompts_probes
from jaxbil.language.circuits.circuit import Circuit, describe
from jaxbil.language.circuits.config import CircuitSettings
from jaxbil.language.circuits.describe_ablate import ablate_leading
from jaxbil.language.circuits.describe_ends import spelt_ends
from jaxbil.language.circuits.describe_request import Request
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.pipeline import Measurements
from jaxbil.language.circuits.pipeline_text import AnalysedText
from jaxbil.language.circuits.record import CircuitAnalysis, TopContexts
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.statistics import SCORES
from jaxbil.language.circuits.study_sides import outputs_fingerprint
from jaxbil.language.circuits.tally import TallyState, threshold_table
from jaxbil.language.circuits.tally_ends import MOST_OUTPUTS
from jaxbil.language.circuits.tally_examples import NO_TOKEN, Contexts
from jaxbil.language.left_out import FITTED, MEASURED, outlier_table
from jaxbil.language.text.tokens import spellings
from jaxbil.tensor.spectrum import Spectrum

_CONTRAST_ROWS = 10
_CONTRASTS_DESCRIBED = 3
_INPUTS = 15
_STRONGEST = 8


def describe_layer(
    measured: Measurements, request: Request, text: AnalysedText, weights_fingerprint: str, progress: bool
) -> CircuitAnalysis:
    site = measured.site
    tally = measured.tally
    assert tally.contexts_out is not None
    for prompt in request.settings.inputs_at:  # which were read before the limits were known
        prompts_probes.refuse_outlying(site, prompt)
    contrast = _contrast(site, request.settings)
    leading = _leading(measured.features, request, contrast)
    bar = tqdm(leading["feature"].tolist(), "Circuits", unit="feature", delay=2, disable=not progress)
    circuits = [_circuit(measured, feature, request) for feature in bar]
    leading["share"] = [circuit.share for circuit in circuits]
    leading["chance_share"] = [circuit.chance_share for circuit in circuits]
    if measured.profiler is not None and site.inputs is not None:
        covered_by = measured.profiler.covered_by
        leading["covered"] = [covered_by(one.feature, one.inputs["input"].to_numpy()) for one in circuits]
    used_tokens = _used_tokens(tally)
    ablations, next_tokens = ablate_leading(measured, circuits, request.settings.ablations, text, progress)

    def stacked(part: Callable[[Circuit], pd.DataFrame | None]) -> pd.DataFrame:
        tables = [pd.DataFrame(part(circuit)).assign(feature=circuit.feature) for circuit in circuits]
        return pd.concat(tables, ignore_index=True)

    return CircuitAnalysis(
        site=np.array([weights_fingerprint, str(site.layer), outputs_fingerprint(site.outputs)]),
        values=np.asarray(measured.spectrum.values),
        contexts_out=_renumbered(tally.contexts_out, used_tokens),
        contexts_in=None if tally.contexts_in is None else _renumbered(tally.contexts_in, used_tokens),
        words=np.array(["", *spellings(site.lm.tokenizer, used_tokens[1:])]),
        features=measured.features,
        thresholds=threshold_table(measured.features),
        contrast=contrast,
        leading=leading,
        strongest=None if site.inputs is None else _strongest(measured, request, circuits),
        inputs=stacked(lambda circuit: circuit.inputs),
        interactions=stacked(lambda circuit: pd.DataFrame({"value": circuit.matrix.ravel()})),
        directions=stacked(lambda circuit: circuit.directions),
        related=stacked(lambda circuit: circuit.related),
        samples=stacked(lambda circuit: circuit.samples),
        ablations=ablations,
        next_tokens=next_tokens,
        ends=None if tally.ends is None else spelt_ends(tally.ends, site.lm.tokenizer),
        profiles=measured.profiles,
        token_count=np.array(tally.tokens[0]),
        random_directions=measured.random_directions,
        outliers=_outliers(site, tally),
    )


def _outliers(site: Site, tally: TallyState) -> pd.DataFrame:
    found = {MEASURED: tally.outliers, FITTED: None if site.fit is None else site.fit._approximation.outliers}
    return outlier_table(site.lm.tokenizer, {text: one for text, one in found.items() if one is not None})


def _contrast(site: Site, settings: CircuitSettings) -> pd.DataFrame | None:
    if not settings.prompts:
        return None
    contrast = prompts_probes.contrast(site, settings.prompts, settings.against, "out")
    return contrast[contrast["difference"] > 0].head(_CONTRAST_ROWS)


def _leading(features: pd.DataFrame, request: Request, contrast: pd.DataFrame | None) -> pd.DataFrame:
    """The features to describe, with the `reason`: those asked for, then the searches' finds in turn."""
    chosen = list(request.features)
    if "label" in features:  # every token or direction was asked for
        chosen += [(feature, "asked for") for feature in features["feature"][:MOST_OUTPUTS]]
    if contrast is not None:
        chosen += [(feature, "contrast") for feature in contrast["feature"][:_CONTRASTS_DESCRIBED]]
    candidates = _candidates(features)
    rankings = []
    for score in SCORES:
        best = candidates.nlargest(request.settings.leading, score)["feature"]
        rankings.append([(feature, score) for feature in best])
    for same_place in itertools.zip_longest(*rankings):
        chosen += filter(None, same_place)
    return pd.DataFrame(chosen, columns=["feature", "reason"]).drop_duplicates("feature", ignore_index=True)


def _candidates(features: pd.DataFrame) -> pd.DataFrame:
    alive = features[features["count"] >= FEWEST_TOKENS]
    return alive if len(alive) else features


def _strongest(measured: Measurements, request: Request, described: list[Circuit]) -> pd.DataFrame:
    """A claim rests on these features, so they must not depend on which ones were asked about."""
    known = {circuit.feature: circuit for circuit in described}
    features = _candidates(measured.features).nlargest(_STRONGEST, "strength")["feature"].tolist()
    circuits = [known.get(feature) or _circuit(measured, feature, request) for feature in features]
    rows = [(circuit.feature, circuit.share, circuit.chance_share) for circuit in circuits]
    return pd.DataFrame(rows, columns=["feature", "share", "chance_share"])


def _circuit(measured: Measurements, feature: int, request: Request) -> Circuit:
    tally = measured.tally
    assert tally.samples is not None
    eigenpairs = Spectrum(measured.spectrum.values[feature][None], measured.spectrum.vectors[feature][None])
    circuit = describe(measured.site, feature, eigenpairs, _INPUTS, request.directions, tally.alive_inputs)
    return dataclasses.replace(circuit, samples=tally.samples.table(feature))


def _used_tokens(tally: TallyState) -> np.ndarray:
    """Those in any context, ascending from `NO_TOKEN`."""
    sides = [contexts.tokens.ravel() for contexts in (tally.contexts_out, tally.contexts_in) if contexts is not None]
    return np.unique(np.concatenate([[NO_TOKEN], *sides]))


def _renumbered(contexts: Contexts, used_tokens: np.ndarray) -> TopContexts:
    return TopContexts(np.searchsorted(used_tokens, contexts.tokens).astype(np.int32), contexts.values)
