"""The circuits of the features that were asked for or found. This is quick, so it is no stage."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.errors import ConfigError
from jaxbil.language.circuits import ablation, edits, prompts
from jaxbil.language.circuits.circuit import Circuit, describe
from jaxbil.language.circuits.config import CircuitSettings
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.outputs import outputs_fingerprint
from jaxbil.language.circuits.pipeline import Measurements
from jaxbil.language.circuits.record import CircuitAnalysis, SpeltEnds, TopContexts
from jaxbil.language.circuits.site import Site, checked_feature
from jaxbil.language.circuits.statistics import SCORES
from jaxbil.language.circuits.tally import (
    BEFORE,
    ENDS,
    MOST_OUTPUTS,
    NO_TOKEN,
    Contexts,
    Ends,
    TallyState,
    threshold_table,
)
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.circuits.words import Logit
from jaxbil.language.left_out import FITTED, MEASURED, outlier_table
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.text.tokens import spellings
from jaxbil.tensor.spectrum import Spectrum

_CONTRAST_ROWS = 10
_CONTRASTS_DESCRIBED = 3
_INPUTS = 15
_STRONGEST = 8

_MOST_TOKENS = 8192  # under each edit of one feature
_SEARCHED = 4  # times as many tokens may be searched for more active ones, which is much cheaper
_CONTROLS = 5

_PASSAGES = 4
_KEYS = ["feature", "signal", "end"]
_COLUMNS = [*_KEYS, "value", "before", "word", "after"]


@dataclasses.dataclass(frozen=True)
class Request:
    """`features` are described first, each with the reason for it. `directions` are drawn, by label."""

    settings: CircuitSettings
    features: list[tuple[int, str]]
    directions: dict[str, np.ndarray]


def checked_request(lm: Transformer, layer: int, outputs: int, settings: CircuitSettings) -> Request:
    features = [(checked_feature(feature, outputs), "asked for") for feature in settings.features]
    return Request(settings, features, check_words(lm, layer, settings))


def check_words(lm: Transformer, layer: int, settings: CircuitSettings) -> dict[str, np.ndarray]:
    """Refuse bad words and prompts, and return the directions that the settings name, by label."""
    if bool(settings.prompts) != bool(settings.against):
        raise ConfigError('A contrast needs both prompts and against, such as "it was not good" and "it was good".')
    if settings.prompts:
        prompts.at_last_word(lm, [*settings.prompts, *settings.against], "mlp-in", layer)
    directions = {}
    for words in settings.unembed:
        logit = Logit.of(lm, words)
        directions[f"unembed {logit.label(lm)}"] = logit.direction(lm)
    for prompt in settings.inputs_at:
        directions[f"input at “{prompt}”"] = prompts.at_last_word(lm, prompt, "mlp-in", layer)[0]
    return directions


def describe_layer(
    measured: Measurements, request: Request, text: AnalysedText, weights_fingerprint: str, progress: bool
) -> CircuitAnalysis:
    site = measured.site
    tally = measured.tally
    assert tally.contexts_out is not None
    for prompt in request.settings.inputs_at:  # which were read before the limits were known
        prompts.refuse_outlying(site, prompt)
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
    contrast = prompts.contrast(site, settings.prompts, settings.against, "out")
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


def ablate_leading(
    measured: Measurements, circuits: list[Circuit], count: int, text: AnalysedText, progress: bool
) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
    """The effects and the moved tokens of the first `count` features that can be edited, in matching rows."""
    site = measured.site
    most_tokens = _MOST_TOKENS if site.fit is None else _MOST_TOKENS // 2  # a fit has twice the edits
    spare = _spread(text.documents, _SEARCHED * most_tokens / max(1, measured.tally.tokens[0]))
    numbers_by_feature: dict[int, list[int]] = {}
    for circuit in circuits:
        assert circuit.samples is not None
        if len(numbers_by_feature) < count and len(circuit.samples) and edits.can_edit(site, circuit.feature):
            # The sampled active tokens are in random order, so stopping early favours no part of the text.
            sampled = circuit.samples["document"].tolist()
            has_more = measured.features["count"][circuit.feature] > len(sampled)
            numbers_by_feature[circuit.feature] = list(dict.fromkeys(sampled + spare if has_more else sampled))
    if not numbers_by_feature:
        return None, None

    documents = text.pick(set().union(*numbers_by_feature.values()))
    tables = []
    for feature, numbers in numbers_by_feature.items():
        texts = [documents[number] for number in numbers]
        effects = ablation.effects(
            site, feature, texts, pairs=2, scale=0.0, controls=_CONTROLS, progress=progress, most_tokens=most_tokens
        )
        tables.append(effects.assign(feature=feature))
    ablations, next_tokens = ablation.apart(pd.concat(tables, ignore_index=True))
    return ablations, ablations[["feature", "edit"]].join(next_tokens)


def _spread(documents: int, share: float) -> list[int]:
    """The numbers of that share of the documents, in a fixed random order."""
    return np.random.default_rng(0).choice(documents, int(min(share, 1) * documents), replace=False).tolist()


def spelt_ends(ends: Ends, tokenizer: Any) -> SpeltEnds:
    tokens = ends.tokens()
    tokens["word"] = pd.Series(spellings(tokenizer, tokens["token"]), dtype=str)

    def spelt(some: np.ndarray) -> str:
        return "".join(spellings(tokenizer, some[some != NO_TOKEN]))

    shape = (*ends.centre.shape, len(ENDS), -1)
    distances = ends.contexts.score.reshape(shape)
    windows = ends.contexts.tokens.reshape(*distances.shape, -1)
    rows = []
    for feature, signal, end, place in np.argwhere(distances > 0):
        distance = distances[feature, signal, end, place] * (-1) ** end
        value = ends.centre[feature, signal] + distance - ends.mean[feature, signal]
        parts = np.split(windows[feature, signal, end, place], [BEFORE, BEFORE + 1])
        rows.append((feature, signal, ENDS[end], value, *map(spelt, parts)))
    passages = pd.DataFrame(rows, columns=_COLUMNS).drop_duplicates([*_KEYS, "before", "word"])
    return SpeltEnds(tokens, passages.groupby(_KEYS).head(_PASSAGES).reset_index(drop=True))
