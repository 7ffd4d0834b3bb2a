"""What the explorer says of every feature, from the sample: its activity, eigenvectors, scores, inputs and logits."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from threadpoolctl import threadpool_limits

from jaxbil.language.circuits.circuit import USUAL_INPUTS
from jaxbil.language.circuits.dictionaries import Active
from jaxbil.language.circuits.extremes import EIGENVALUES, EIGENVECTORS, View, Viewer, padded
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.held_out import Scorer
from jaxbil.language.circuits.input_terms import Codes, InputPairs, InputTerms
from jaxbil.language.circuits.outputs import STRONGEST_SHARE
from jaxbil.language.circuits.own_metric import is_centred, own_centre
from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.sample import MOST_FIRINGS, NOTHING, Firings, Halves, TokenSample
from jaxbil.language.circuits.site import Carriers, Quadratic, Site, carriers, quadratics
from jaxbil.language.circuits.stages import SharedStages
from jaxbil.language.circuits.tally import BEFORE, NO_TOKEN
from jaxbil.language.circuits.whitening import InputMoments
from jaxbil.language.model.parts import Head
from jaxbil.language.model.transformer import parts_of
from jaxbil.language.text.tokens import spellings
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.tensor.metric import MetricPairs, eigenpairs_in

T = TypeVar("T")

_ACTIVE_AT_ENDS = 512
QUANTILES = (0.9, 0.75, 0.5, 0.25, 0.1)
BINS = 24
_PER_QUANTILE = 2
_COMMONEST = 8

LISTED_INPUTS = USUAL_INPUTS  # as many as a circuit has, so that their shares compare
LISTED_PAIRS = 30
_TOKENS_FOR_PAIRS = 256

_LISTED_LOGITS = 10
_ROWS = 256

_BLOCK = 512  # features in a stage; stored runs depend on it


class Commonest(NamedTuple):
    """The commonest `tokens`, and the `shares` of the firings that they have."""

    tokens: np.ndarray
    shares: np.ndarray


class Activity(NamedTuple):
    """Where one feature is active, or several along a first axis.

    Attributes:
        histogram: the sampled firings in equal bins over the `span`.
        passages, values: [quantiles, examples], tokens of the sample and the feature's activation on them.
        fires_on, fires_after: the active tokens, and the tokens just before them.
        fires_on_passages: for each of `fires_on`, where it is strongest. Not every stored run has these.
    """

    histogram: np.ndarray
    span: np.ndarray
    passages: np.ndarray
    values: np.ndarray
    fires_on: Commonest
    fires_after: Commonest
    fires_on_passages: np.ndarray | None = None


class Drivers(NamedTuple):
    """What drives one output, or several along a first axis. All are means over the scoring tokens, largest first.

    Attributes:
        inputs, input_terms: the input features, and what each contributes with all of its partners.
        first, second, pair_terms: the pairs, and what each contributes.
        presence: the share of the tokens on which both features of a pair are active.
        rise: how far the output lies above its resting value. All terms and the SAE's error add up to it.
    """

    inputs: np.ndarray
    input_terms: np.ndarray
    first: np.ndarray
    second: np.ndarray
    pair_terms: np.ndarray
    presence: np.ndarray
    rise: np.ndarray
    is_held_out: np.ndarray


class Logits(NamedTuple):
    """What each feature does to the logits directly, as [features, 2, tokens]: the most raised, then the most lowered.

    The `values` are for a unit of activation, less the vocabulary's mean, before the final norm's scale.
    """

    tokens: np.ndarray
    values: np.ndarray


class Profile(NamedTuple):
    """Of one output, or of several along a first axis.

    Attributes:
        weights, own: its eigenvectors from the weights alone, and in its own metric.
        r: the scores on held-out documents, in the order of `HELD_OUT_COLUMNS`.
        halves: how many tokens chose, and how many scored. The second is zero if there were too few to hold any out.
        drivers: None without an input SAE.
        shares: the nonlinear ones, by view and rank as `Scorer` gives them. Not every stored run has these.
        weights_carriers, own_carriers: the neurons behind each view's eigenvectors, if the form is a fit.
    """

    activity: Activity
    weights: View
    own: View
    r: np.ndarray
    halves: np.ndarray
    drivers: Drivers | None
    shares: np.ndarray | None = None
    weights_carriers: Carriers | None = None
    own_carriers: Carriers | None = None


@dataclasses.dataclass(frozen=True)
class InputProfiles:
    """`count` is each input feature's number of active tokens."""

    activity: Activity
    logits: Logits
    count: np.ndarray


@dataclasses.dataclass(frozen=True)
class Profiles:
    """Every feature, as the explorer explains it.

    Attributes:
        logits: those of the outputs.
        own_is_centred: whether the eigenpairs in the own metrics add to a tangent.
        passages, windows: the ascending numbers of the passages that the profiles name, and the tokens of each.
        tokens, words: the ascending tokens that they name, and the spelling of each.
    """

    outputs: Profile
    logits: Logits
    inputs: InputProfiles | None
    own_is_centred: np.ndarray
    passages: np.ndarray
    windows: np.ndarray
    tokens: np.ndarray
    words: np.ndarray

    @classmethod
    def of(
        cls, site: Site, sample: TokenSample, outputs: Profile, logits: Logits, inputs: InputProfiles | None
    ) -> Self:
        """With the passages and the spellings that these name, so that they need neither sample nor tokenizer."""
        activities = [outputs.activity] if inputs is None else [outputs.activity, inputs.activity]
        views = [outputs.weights, outputs.own]
        shown = [one.passages for one in activities] + [view.passages for view in views]
        shown += [one.fires_on_passages for one in activities if one.fires_on_passages is not None]
        passages = _distinct(shown, NOTHING)
        windows = sample.tokens.window[passages]
        named = [windows, logits.tokens, *(view.tokens for view in views)]
        named += [side.tokens for one in activities for side in (one.fires_on, one.fires_after)]
        tokens = _distinct(named if inputs is None else [*named, inputs.logits.tokens], NO_TOKEN)
        words = np.array(spellings(site.lm.tokenizer, tokens), str)
        return cls(outputs, logits, inputs, np.array(is_centred(site)), passages, windows, tokens, words)

    @property
    def spelling(self) -> dict[int, str]:
        return dict(zip(self.tokens.tolist(), self.words.tolist(), strict=True))


class Profiler:
    def __init__(self, site: Site, sample: TokenSample, eigenpairs: Eigenpairs) -> None:
        tokens, spectrum = sample.tokens, eigenpairs.spectrum
        self._site = site
        self._sample = sample
        self._tokens = tokens
        self._quadratic = quadratics(site)
        self._carriers = carriers(site) if isinstance(site.mlp, FittedForm) else None
        self._values, self._vectors = np.asarray(spectrum.values), np.asarray(spectrum.vectors)
        self._weights_centre = np.zeros(site.form.n_inputs) if eigenpairs.refit is None else eigenpairs.refit.centre
        background = sample.background
        self._everywhere = InputMoments.of(tokens.x[background[~tokens.held_out[background]]])
        self._score = Scorer(site, tokens, eigenpairs)
        self._viewer = Viewer(tokens, background, site.input_decoder, sample.input_counts > 0)
        self._drivers = None if site.inputs is None else DriverFinder(site, sample)

    def all_outputs(self, stages: SharedStages) -> Profile:
        features = range(self._site.form.n_outputs)
        blocks = {}
        with stages.bar("Explaining", len(features), "feature") as bar:

            def compute(starts: Sequence[int]) -> list[Profile]:
                return [self.outputs(features[start : start + _BLOCK], bar.update) for start in starts]

            for start, block in stages.in_blocks("scored-profiles", Profile, features[::_BLOCK], compute):
                blocks[start] = block
                bar.update(max(0, sum(len(one.r) for one in blocks.values()) - bar.n))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *map(blocks.get, sorted(blocks)))

    def outputs(self, features: Sequence[int], after_each: Callable[[], object] = lambda: None) -> Profile:
        return _stacked(self._output, features, after_each)

    def all_inputs(self) -> InputProfiles:
        firings = Firings(self._sample, self._tokens.inputs, self._sample.limits.inputs)

        def one(feature: int) -> Activity:
            pairs = self._tokens.inputs.only(firings[feature])
            return activity(pairs, pairs.token, self._tokens.window)

        activities = _stacked(one, range(self._site.input_features))
        return InputProfiles(activities, input_logits(self._site), self._sample.input_counts)

    def _output(self, feature: int) -> Profile:
        tokens = self._tokens
        firings, strong = _firings(self._site, self._sample, feature)
        halves = self._sample.halves(firings)
        quadratic = self._quadratic(feature)

        vectors = self._vectors[feature, :EIGENVALUES]
        weights = MetricPairs(self._values[feature, :EIGENVALUES], vectors, vectors)
        moments = InputMoments.of(tokens.x.take(halves.choosing, 0)).shrunk_towards(self._everywhere)
        centre = own_centre(self._site, moments)
        own = eigenpairs_in(quadratic.matrix, np.linalg.cholesky(moments.about(centre)), EIGENVALUES)

        r, shares = self._score(feature, quadratic, halves, (weights, own), centre, moments)
        neurons = [self._carriers and self._carriers(feature, view.duals[:EIGENVECTORS]) for view in (weights, own)]
        active = tokens.outputs.token[firings]
        return Profile(
            activity=activity(tokens.outputs.only(firings), tokens.outputs.token[strong], tokens.window),
            weights=self._viewer.everywhere(weights, self._weights_centre, active[:_ACTIVE_AT_ENDS]),
            own=self._viewer.where_active(own, centre, active),
            r=r,
            halves=np.array([len(halves.choosing), len(halves.scoring) * halves.is_held_out], np.int32),
            drivers=None if self._drivers is None else self._drivers(quadratic, self._sample.halves(strong)),
            shares=shares,
            weights_carriers=neurons[0],
            own_carriers=neurons[1],
        )


def _firings(site: Site, sample: TokenSample, feature: int) -> tuple[np.ndarray, np.ndarray]:
    """Those that describe an output, and the strong ones: a dense output counts as active where it is highest."""
    firings = sample.of_output(feature)
    if not site.outputs.is_dense or not len(firings):
        return firings, firings
    firings = firings[: max(MOST_FIRINGS, len(sample.background))]  # the rest serve only to find its extremes
    values = sample.tokens.outputs.value[firings]
    return firings, firings[values >= np.quantile(values, 1 - STRONGEST_SHARE)]


def _stacked(
    describe: Callable[[int], T], features: Sequence[int], after_each: Callable[[], object] = lambda: None
) -> T:
    described = []
    with threadpool_limits(1, "blas"):  # a feature on each core is quicker than all cores on one
        for one in in_threads(describe, features, cpu_cores()):
            described.append(one)
            after_each()
    return jax.tree.map(lambda *parts: np.stack(parts), *described)


def activity(pairs: Active, strong: np.ndarray, windows: np.ndarray) -> Activity:
    """`pairs` are one feature's firings, and its label comes from the `strong` tokens among them."""
    span = np.array([pairs.value.min(initial=0), pairs.value.max(initial=0)], np.float32)
    by_value = np.argsort(pairs.value, kind="stable")
    starts = pairs.value.searchsorted(span[0] + np.ptp(span) * np.arange(BINS) / BINS, sorter=by_value)
    histogram = np.diff(starts, append=len(by_value)).astype(np.int32)

    places = (np.array(QUANTILES)[:, None] * len(by_value)).astype(int) - np.arange(_PER_QUANTILE)
    listed = np.zeros(places.size, bool)
    listed[np.unique(places, return_index=True)[1]] = True  # a rare feature shows each firing once
    listed = listed.reshape(places.shape) & (places >= 0) & (places < len(by_value))
    passages = np.full(places.shape, NOTHING, np.int32)
    values = np.zeros(places.shape, np.float32)
    passages[listed] = pairs.token[by_value[places[listed]]]
    values[listed] = pairs.value[by_value[places[listed]]]

    fires_on = _commonest(windows[strong, BEFORE])
    strongest_first = np.append(pairs.token[by_value[::-1]], np.int32(NOTHING))
    is_match = np.append(windows[strongest_first[:-1], BEFORE], np.int32(NO_TOKEN)) == fires_on.tokens[:, None]
    examples = strongest_first[is_match.argmax(1)].astype(np.int32)
    return Activity(histogram, span, passages, values, fires_on, _commonest(windows[strong, BEFORE - 1]), examples)


def _commonest(tokens: np.ndarray) -> Commonest:
    kinds, counts = np.unique(tokens[tokens != NO_TOKEN], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    shares = counts[order] / max(1, len(tokens))
    return Commonest(padded(kinds[order], _COMMONEST, NO_TOKEN, np.int32), padded(shares, _COMMONEST, 0, np.float32))


class DriverFinder:
    """The input features, and the pairs of them, that contribute most to an output on real text."""

    def __init__(self, site: Site, sample: TokenSample) -> None:
        tokens = sample.tokens
        self._site = site
        self._sample = sample
        self._terms = InputTerms(site)
        self._codes = Codes.of(tokens.inputs, tokens.input_scale, tokens.input_shift, tokens.scale)

    def __call__(self, quadratic: Quadratic, halves: Halves) -> Drivers:
        scoring = self._codes.only(halves.scoring)
        count = max(1, len(halves.scoring))

        inputs = _largest(self._terms.by_input(quadratic, self._codes.only(halves.choosing)), LISTED_INPUTS)
        input_terms = self._terms.of_inputs(quadratic, scoring, inputs) / count
        input_order = np.argsort(-np.abs(input_terms), kind="stable")

        pairs, sums = self._terms.by_pair(quadratic, self._codes.only(halves.choosing[:_TOKENS_FOR_PAIRS]))
        best = _largest(sums, LISTED_PAIRS)
        pairs = InputPairs(pairs.first[best], pairs.second[best])
        terms = self._terms.of_pairs(quadratic, scoring, pairs)
        pair_order = np.argsort(-np.abs(terms.sum(0)), kind="stable")
        terms = terms[:, pair_order]

        return Drivers(
            inputs=padded(inputs[input_order], LISTED_INPUTS, NOTHING, np.int32),
            input_terms=padded(input_terms[input_order], LISTED_INPUTS, 0, np.float32),
            first=padded(pairs.first[pair_order], LISTED_PAIRS, NOTHING, np.int32),
            second=padded(pairs.second[pair_order], LISTED_PAIRS, NOTHING, np.int32),
            pair_terms=padded(terms.sum(0) / count, LISTED_PAIRS, 0, np.float32),
            presence=padded(np.count_nonzero(terms, 0) / count, LISTED_PAIRS, 0, np.float32),
            rise=np.asarray(self._total_rise(quadratic, scoring, halves) / count, np.float32),
            is_held_out=np.asarray(halves.is_held_out),
        )

    def covered_by(self, feature: int, inputs: np.ndarray) -> float:
        """The share that these input features cover, measured as for the listed ones."""
        quadratic = quadratics(self._site)(feature)
        halves = self._sample.halves(_firings(self._site, self._sample, feature)[1])
        scoring = self._codes.only(halves.scoring)
        terms = self._terms.of_inputs(quadratic, scoring, inputs)
        return float(share(terms.sum(), self._total_rise(quadratic, scoring, halves)))

    def _total_rise(self, quadratic: Quadratic, scoring: Codes, halves: Halves) -> np.ndarray:
        return np.sum(halves.true_scoring - self._terms.resting(quadratic, scoring))


def share(contribution: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """NaN for an output that is no higher on its active tokens than at rest."""
    return contribution / np.where(rise > 0, rise, np.nan)


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the largest in size, without zeros, in no order."""
    places = np.flatnonzero(values)
    return places if len(places) <= count else places[np.argpartition(-np.abs(values[places]), count)[:count]]


def output_logits(site: Site) -> Logits:
    rows = site.outputs.decoder
    return _logits(site, rows if site.outputs.point == "mlp-out" else site.block.after_mlp.gained(rows))


def input_logits(site: Site) -> Logits:
    """Of the directions of the residual stream that the input features stand for."""
    assert site.inputs is not None
    rows = site.inputs.sae.weights()["decoder"]
    if site.inputs.reads == "mlp-in":
        gain = site.block.mlp_norm.gained(jnp.ones(rows.shape[1]))
        rows = jnp.where(gain == 0, 0, rows / gain)
    return _logits(site, rows)


def _logits(site: Site, rows: Array) -> Logits:
    head = parts_of(site.lm).head
    vocabulary = min(site.lm.config.n_vocab, len(site.lm.tokenizer))  # further rows are padding
    blocks = [
        jax.device_get(_extremes(head, rows[start : start + _ROWS], vocabulary)) for start in range(0, len(rows), _ROWS)
    ]
    return Logits(*map(np.concatenate, zip(*blocks, strict=True)))


@functools.partial(jax.jit, static_argnames="vocabulary")
def _extremes(head: Head, rows: Array, vocabulary: int) -> tuple[Array, Array]:
    logits = head.unembedding(head.norm.gained(head.norm.centred(rows))) - head.unembedding(jnp.zeros_like(rows[:1]))
    logits = logits[:, :vocabulary] - logits[:, :vocabulary].mean(1, keepdims=True)
    count = min(_LISTED_LOGITS, vocabulary)
    raised, lowered = jax.lax.top_k(logits, count), jax.lax.top_k(-logits, count)
    return jnp.stack([raised[1], lowered[1]], 1), jnp.stack([raised[0], -lowered[0]], 1)


def _distinct(arrays: list[np.ndarray], without: int) -> np.ndarray:
    numbers = functools.reduce(np.union1d, arrays, np.zeros(0, np.int32))
    return numbers[numbers != without]
