"""The record that a run stores: the pipeline's results, and the circuits and ablations of the leading features.

This follows the pipeline's stages, on the lead host alone. It is quick, so nothing of it is kept as a stage.
"""

import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.language.attribution.record import AttributionRecord
from jaxbil.language.circuits import ablation, edits, prompts
from jaxbil.language.circuits.attributed import effect_left
from jaxbil.language.circuits.circuit import USUAL_INPUTS, Circuit, circuit_on_text
from jaxbil.language.circuits.config import CircuitSettings
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.outputs import Directions
from jaxbil.language.circuits.pipeline import Measurements
from jaxbil.language.circuits.positions import ALL
from jaxbil.language.circuits.profiles import DriverFinder
from jaxbil.language.circuits.readings import readings
from jaxbil.language.circuits.record import MOST_OUTPUTS, CircuitAnalysis, TopContexts
from jaxbil.language.circuits.request import Request
from jaxbil.language.circuits.search import SCORES
from jaxbil.language.circuits.shares import views_in_order
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.statistics import Evidence, threshold_table
from jaxbil.language.circuits.tally import NO_TOKEN, Contexts, TallyState
from jaxbil.language.left_out import FITTED, MEASURED, outlier_table
from jaxbil.language.model.block import Edit
from jaxbil.language.text.tokens import spellings
from jaxbil.tensor.metric import MetricPairs

_CONTRAST_ROWS = 10
_CONTRASTS_DESCRIBED = 3
_STRONGEST = 8

_SEARCHED = 4  # times as many tokens as an edit reads may be searched for more active ones, which is much cheaper


def describe_layer(
    measured: Measurements,
    request: Request,
    weights_fingerprint: str,
    progress: bool,
    attribution: AttributionRecord | None = None,
) -> CircuitAnalysis:
    found = measured.evidence
    site, tally = found.site, found.tally
    assert tally.contexts_out is not None
    for prompt in request.settings.inputs_at:  # which were read before the limits were known
        prompts.refuse_outlying(site, prompt)

    contrast = _contrast(site, request.settings)
    leading = _leading(measured, request, contrast)
    bar = tqdm(leading["feature"].tolist(), "Circuits", unit="feature", delay=2, disable=not progress)
    circuits = [_circuit(found, feature, request) for feature in bar]
    leading["share"] = [circuit.share for circuit in circuits]
    leading["chance_share"] = [circuit.chance_share for circuit in circuits]
    if found.profiles is not None and found.sample is not None and site.inputs is not None:
        covered_by = DriverFinder(site, found.sample).covered_by
        leading["covered"] = [covered_by(one.feature, one.inputs["input"].to_numpy()) for one in circuits]
    of_pairs = _edits(measured, circuits, request.settings.ablations)
    ablations, next_tokens = _ablations(measured, circuits, of_pairs, progress)
    extremes, carriers = (None, None) if found.views is None else readings(found)
    used_tokens = _used_tokens(tally)

    def stacked(part: Callable[[Circuit], pd.DataFrame | None]) -> pd.DataFrame:
        tables = [pd.DataFrame(part(circuit)).assign(feature=circuit.feature) for circuit in circuits]
        return pd.concat(tables, ignore_index=True)

    return CircuitAnalysis(
        site=np.array([weights_fingerprint, str(site.layer), *site.outputs.fingerprints().values()]),
        values=np.asarray(found.eigenpairs.spectrum.values),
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
        extremes=extremes,
        profiles=found.profiles,
        token_count=np.array(tally.tokens[0]),
        random_directions=measured.random_directions,
        outliers=_outliers(site, tally),
        positions=_positions(site),
        carriers=carriers,
        templates=None if attribution is None else _templates(site, attribution, of_pairs),
    )


def _positions(site: Site) -> pd.DataFrame | None:
    if (positions := site.positions).kind == ALL:
        return None
    features = range(site.form.n_outputs)
    table = pd.DataFrame({"feature": features, "kind": map(positions.kind_of, features)})
    return table.assign(least_log_p=pd.Series(positions.floors, dtype=float))


def _outliers(site: Site, tally: TallyState) -> pd.DataFrame:
    found = {
        MEASURED: tally.outliers,
        FITTED: site.mlp.approximation.outliers if isinstance(site.mlp, FittedForm) else None,
    }
    return outlier_table(site.lm.tokenizer, {text: one for text, one in found.items() if one is not None})


def _contrast(site: Site, settings: CircuitSettings) -> pd.DataFrame | None:
    if not settings.prompts:
        return None
    contrast = prompts.contrast(site, settings.prompts, settings.against, "out")
    return contrast[contrast["difference"] > 0].head(_CONTRAST_ROWS)


def _leading(measured: Measurements, request: Request, contrast: pd.DataFrame | None) -> pd.DataFrame:
    """The features to describe, with the `reason`: those asked for, then the searches' finds in turn."""
    features = measured.features
    chosen = list(request.features)
    if isinstance(measured.evidence.site.outputs, Directions):  # of which every one was asked for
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
    circuits = [known.get(feature) or _circuit(measured.evidence, feature, request) for feature in features]
    rows = [(circuit.feature, circuit.share, circuit.chance_share) for circuit in circuits]
    return pd.DataFrame(rows, columns=["feature", "share", "chance_share"])


def _circuit(found: Evidence, feature: int, request: Request) -> Circuit:
    return circuit_on_text(found.site, feature, found.eigenpairs, found.tally, USUAL_INPUTS, request.directions)


def _used_tokens(tally: TallyState) -> np.ndarray:
    """Those in any context, ascending from `NO_TOKEN`."""
    sides = [contexts.tokens.ravel() for contexts in (tally.contexts_out, tally.contexts_in) if contexts is not None]
    return np.unique(np.concatenate([[NO_TOKEN], *sides]))


def _renumbered(contexts: Contexts, used_tokens: np.ndarray) -> TopContexts:
    return TopContexts(np.searchsorted(used_tokens, contexts.tokens).astype(np.int32), contexts.values)


def _edits(measured: Measurements, circuits: list[Circuit], count: int) -> dict[int, list[Edit]]:
    """For the first `count` features that can be edited: the removal of two pairs, and then its controls.

    A direction's pairs are those of its best view.
    """
    found = measured.evidence
    site = found.site
    is_active = measured.features["count"] > 0
    editable = (one.feature for one in circuits if is_active[one.feature] and edits.can_edit(site, one.feature))
    by_feature = {}
    for feature in itertools.islice(editable, count):
        pairs: int | MetricPairs = 2
        if found.views is not None:
            pairs = found.views.pairs(feature, views_in_order(measured.features.iloc[feature])[0], 2)
        by_feature[feature] = edits.scaling_pairs(site, feature, pairs, 0.0, ablation.CONTROLS)
    return by_feature


def _templates(site: Site, attribution: AttributionRecord, of_pairs: dict[int, list[Edit]]) -> pd.DataFrame | None:
    if (prompts := attribution.checked) is None or not of_pairs:
        return None
    tables = [
        effect_left(site, feature, prompts, its_own).assign(feature=feature) for feature, its_own in of_pairs.items()
    ]
    return pd.concat(tables, ignore_index=True).assign(held_out=bool(attribution.held_out))


def _ablations(
    measured: Measurements, circuits: list[Circuit], of_pairs: dict[int, list[Edit]], progress: bool
) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
    """The effects and the moved tokens of the features that have edits, in matching rows."""
    if not of_pairs:
        return None, None
    site, text = measured.evidence.site, measured.text
    most_tokens = ablation.most_tokens(is_dense=site.outputs.is_dense, has_fit=isinstance(site.mlp, FittedForm))
    spare = _spread(text.documents, _SEARCHED * most_tokens / max(1, measured.row["tokens"]))
    numbers_by_feature: dict[int, list[int]] = {}
    for circuit in circuits:
        if circuit.feature in of_pairs and circuit.samples is not None:
            # The sampled active tokens are in random order, so stopping early favours no part of the text.
            sampled = circuit.samples["document"].tolist()
            has_more = measured.features["count"][circuit.feature] > len(sampled)
            numbers_by_feature[circuit.feature] = list(dict.fromkeys(sampled + spare if has_more else sampled))

    documents = text.pick(set().union(*numbers_by_feature.values()))
    tables = []
    for feature, numbers in numbers_by_feature.items():
        texts = [documents[number] for number in numbers]
        effects = ablation.effects(site, feature, texts, of_pairs[feature], 0.0, progress, most_tokens)
        tables.append(effects.assign(feature=feature))
    ablations, next_tokens = ablation.without_next_tokens(pd.concat(tables, ignore_index=True))
    return ablations, ablations[["feature", "edit"]].join(next_tokens)


def _spread(documents: int, share: float) -> list[int]:
    """The numbers of that share of the documents, in a fixed random order."""
    return np.random.default_rng(0).choice(documents, int(min(share, 1) * documents), replace=False).tolist()
