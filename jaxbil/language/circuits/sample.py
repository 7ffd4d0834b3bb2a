"""A sample of the text, of bounded size, that holds a uniform sample of every feature's active tokens.

Each token draws a random key. A feature keeps its active tokens of lowest key, and the lowest of all are the
background. So a rare feature keeps all of its tokens, and common features share theirs.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from jaxbil.language.circuits.dictionaries import Active
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.circuits.tally import random_keys, windows
from jaxbil.runtime.resources import release_free_memory

MOST_FIRINGS = 2048  # of one feature
_FEWEST_FIRINGS = 16  # a feature may keep this many, however large that makes the sample
_BACKGROUND = 8192
_MOST_TOKENS = 2**17
_MOST_BYTES = 2**29
_DENSE_TIMES = 32  # as many firings for outputs that have a value on every token, since they all share them

_SLACK = 1.25  # how far the sample outgrows its capacity before it is thinned


NOTHING = -1  # in an empty place of a list of passages or features


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Some tokens of the text, and the features that are active on them.

    Attributes:
        x: [tokens, width], the MLP's input.
        scale: what a norm multiplies the outputs by.
        input_scale, input_shift: as in an `Observation`.
        window: the tokens around each, as in `Contexts`.
        true: for each of the `outputs`, what the real MLP gives. It differs from the activation in a transcoder.
    """

    x: np.ndarray
    scale: np.ndarray
    input_scale: np.ndarray
    input_shift: np.ndarray
    window: np.ndarray
    document: np.ndarray
    key: np.ndarray
    outputs: Active
    true: np.ndarray
    inputs: Active

    STORED_AS: ClassVar = {"key": "lot"}

    def __len__(self) -> int:
        return len(self.key)

    @functools.cached_property
    def held_out(self) -> np.ndarray:
        """Every second document is used only to score what was chosen on the others."""
        return self.document % 2 == 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.x, self.window, self.true, *self.outputs, *self.inputs))

    def only(self, wanted: np.ndarray) -> "Tokens":
        new_number = np.cumsum(wanted, dtype=np.int32) - 1

        def kept(pairs: Active) -> Active:
            return pairs._replace(token=new_number[pairs.token]).only(wanted[pairs.token])

        return Tokens(
            **{name: getattr(self, name)[wanted] for name in _PER_TOKEN},
            outputs=kept(self.outputs),
            true=self.true[wanted[self.outputs.token]],
            inputs=kept(self.inputs),
        )

    @staticmethod
    def joined(parts: Sequence["Tokens"]) -> "Tokens":
        starts = np.cumsum([0, *map(len, parts[:-1])], dtype=np.int32)

        def pairs(side: str) -> Active:
            sides = [getattr(part, side) for part in parts]
            moved = [one._replace(token=one.token + start) for one, start in zip(sides, starts, strict=True)]
            return Active(*map(np.concatenate, zip(*moved, strict=True)))

        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in (*_PER_TOKEN, "true")}
        return Tokens(**arrays, outputs=pairs("outputs"), inputs=pairs("inputs"))


_PER_TOKEN = ("x", "scale", "input_scale", "input_shift", "window", "document", "key")


@dataclasses.dataclass(frozen=True)
class Limits:
    """The sample holds every active token of a feature whose key is at most that feature's limit."""

    outputs: np.ndarray
    inputs: np.ndarray
    background: np.ndarray

    def admit(self, tokens: Tokens) -> np.ndarray:
        wanted = tokens.key <= self.background
        for pairs, limits in ((tokens.outputs, self.outputs), (tokens.inputs, self.inputs)):
            wanted[pairs.token[tokens.key[pairs.token] <= limits[pairs.feature]]] = True
        return wanted


class Firings:
    """For each feature of one side, a uniform sample of its active tokens, in random order."""

    def __init__(self, sample: "TokenSample", pairs: Active, limits: np.ndarray) -> None:
        keys = sample.tokens.key
        uniform = np.flatnonzero(keys[pairs.token] <= np.maximum(limits, sample.limits.background)[pairs.feature])
        self._order = uniform[_by_feature_and_key(pairs.only(uniform), np.argsort(keys))]
        self._starts = np.searchsorted(pairs.feature[self._order], np.arange(len(limits) + 1))

    def __getitem__(self, feature: int) -> np.ndarray:
        """Its places among the pairs."""
        return self._order[self._starts[feature] : self._starts[feature + 1]]


class Halves(NamedTuple):
    """A feature's sampled tokens in two halves from different documents: their numbers, and the real output on them.

    A feature with too few tokens in a half has all of them in both. It is described, but gets no score.
    """

    choosing: np.ndarray
    scoring: np.ndarray
    true_choosing: np.ndarray
    true_scoring: np.ndarray
    is_held_out: bool


@dataclasses.dataclass(frozen=True)
class TokenSample:
    """Tokens, and the limits within which they are complete.

    Attributes:
        input_counts: the input features' active tokens in the whole text.
        thinned_to: how many tokens the last thinning left. That exceeds the capacity if the features are very many.
    """

    tokens: Tokens
    limits: Limits
    input_counts: np.ndarray
    thinned_to: np.ndarray

    @functools.cached_property
    def background(self) -> np.ndarray:
        """The numbers of a uniform sample of all tokens."""
        return np.flatnonzero(self.tokens.key <= self.limits.background)

    def of_output(self, feature: int) -> np.ndarray:
        """The places among `tokens.outputs` of a uniform sample of its active tokens, in random order."""
        return self._output_firings[feature]

    def halves(self, firings: np.ndarray) -> Halves:
        tokens, true = self.tokens.outputs.token[firings], self.tokens.true[firings]
        held_out = self.tokens.held_out[tokens]
        if min(held_out.sum(), (~held_out).sum()) < FEWEST_TOKENS:
            return Halves(tokens, tokens, true, true, False)
        return Halves(tokens[~held_out], tokens[held_out], true[~held_out], true[held_out], True)

    @functools.cached_property
    def _output_firings(self) -> Firings:
        return Firings(self, self.tokens.outputs, self.limits.outputs)

    def thinned(self, dense: bool = False) -> "TokenSample":
        """With as many firings for each feature as the capacity allows. `dense` outputs share theirs, and get more."""
        tokens = self.tokens
        capacity = _capacity([tokens])
        by_key = np.argsort(tokens.key)
        sides = [
            (pairs, _places_by_key(pairs, by_key), times)
            for pairs, times in ((tokens.outputs, _DENSE_TIMES if dense else 1), (tokens.inputs, 1))
        ]

        # A token is needed once features keep more firings than its best place among theirs.
        best_place = np.full(len(tokens), MOST_FIRINGS)
        for pairs, places, times in sides:
            np.minimum.at(best_place, pairs.token, places // times)
        background = by_key[: min(_BACKGROUND, capacity // 4)]
        best_place[background] = 0
        firings = MOST_FIRINGS if len(tokens) <= capacity else max(_FEWEST_FIRINGS, np.sort(best_place)[capacity])

        limits = Limits(*(limit.copy() for limit in vars(self.limits).values()))
        for limit, (pairs, places, times) in zip((limits.outputs, limits.inputs), sides, strict=True):
            last = pairs.only(places == firings * times - 1)
            limit[last.feature] = np.minimum(limit[last.feature], tokens.key[last.token])
        if len(background) < len(tokens):
            np.minimum(limits.background, tokens.key[background[-1]], out=limits.background)
        kept = tokens.only(limits.admit(tokens))
        return TokenSample(kept, limits, self.input_counts, np.array(len(kept)))


def _capacity(parts: Sequence[Tokens]) -> int:
    """How many tokens like these the sample may hold."""
    tokens = max(1, sum(map(len, parts)))
    return min(_MOST_TOKENS, _MOST_BYTES * tokens // max(1, sum(part.nbytes for part in parts)))


def _by_feature_and_key(pairs: Active, by_key: np.ndarray) -> np.ndarray:
    """The order of the pairs. `by_key` is that of the tokens."""
    rank = np.argsort(by_key)
    return np.argsort(pairs.feature.astype(np.int64) * len(rank) + rank[pairs.token])


def _places_by_key(pairs: Active, by_key: np.ndarray) -> np.ndarray:
    """For each pair, how many tokens of its feature have a lower key."""
    order = _by_feature_and_key(pairs, by_key)
    counts = np.bincount(pairs.feature)
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order)) - (np.cumsum(counts) - counts).repeat(counts)
    return places


class Sampler:
    """The `Collector` of a sample."""

    kind = TokenSample

    def __init__(self, site: Site) -> None:
        self._site = site
        self._parts: list[Tokens] = []
        self._limits = Limits(np.ones(site.form.n_outputs), np.ones(site.input_features), np.ones(1))
        self._input_counts = np.zeros(site.input_features, np.int64)
        self._thinned_to = 0
        self._is_part = False

    def resume(self, saved: TokenSample) -> None:
        self._parts = [saved.tokens]
        self._limits = saved.limits
        self._input_counts = saved.input_counts
        self._thinned_to = int(saved.thinned_to)

    def result(self) -> TokenSample:
        return self.state.thinned(self._site.outputs.is_dense)

    @property
    def state(self) -> TokenSample:
        if len(self._parts) > 1:
            # Batches, and then the parts, leave holes that are too small for a copy of the whole sample.
            release_free_memory()
            self._parts = [Tokens.joined(self._parts)]
            release_free_memory()
        return TokenSample(self._parts[0], self._limits, self._input_counts, np.array(self._thinned_to))

    def add(self, seen: Observation) -> None:
        tokens = _tokens_of(self._site, seen)
        self._input_counts += np.bincount(tokens.inputs.feature, minlength=len(self._input_counts))
        self._admit(tokens)

    def brief(self) -> Limits:
        """Limits only fall, so a part that is collected within these holds all that the sample will admit."""
        return self._limits

    def begin_part(self, brief: Limits) -> None:
        self._parts = []
        self._limits = brief
        self._input_counts = np.zeros_like(self._input_counts)
        self._is_part = True

    def part(self) -> tuple[list[Tokens], np.ndarray]:
        return self._parts, self._input_counts

    def merge(self, part: tuple[list[Tokens], np.ndarray]) -> None:
        """Batch by batch, so that the sample is thinned just when one host would thin it."""
        batches, input_counts = part
        self._input_counts += input_counts
        for tokens in batches:
            self._admit(tokens)

    def _admit(self, tokens: Tokens) -> None:
        self._parts.append(tokens.only(self._limits.admit(tokens)))
        if not self._is_part and sum(map(len, self._parts)) > _SLACK * max(_capacity(self._parts), self._thinned_to):
            thinned = self.result()
            self._parts = [thinned.tokens]
            self._limits = thinned.limits
            self._thinned_to = len(thinned.tokens)
            release_free_memory()


def _tokens_of(site: Site, seen: Observation) -> Tokens:
    """The counted tokens of a batch."""
    batch = seen.batch
    return Tokens(
        x=np.asarray(seen.reading["mlp-in"]),
        scale=site.scale(seen.reading)[:, 0],
        input_scale=seen.input_scale,
        input_shift=seen.input_shift,
        window=windows(batch, np.arange(batch.tokens.size)),
        document=batch.documents.ravel(),
        key=random_keys(batch),
        outputs=seen.outputs._replace(feature=seen.outputs.feature.astype(np.int32)),
        true=site.outputs.true_values(seen.reading, seen.outputs),
        inputs=seen.inputs,
    ).only(seen.counted.ravel())
