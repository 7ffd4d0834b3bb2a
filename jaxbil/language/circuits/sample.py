"""A sample of the text, of bounded size, that holds a uniform sample of every feature's active tokens.

Each token draws a lot. A feature keeps its active tokens of lowest lot, and the lowest of all are the background.
So a rare feature keeps all of its tokens, and common features share theirs.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxbil.language.circuits.dictionaries import Active
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.circuits.tally import lots, windows
from jaxbil.language.text.tokens import Batch
from jaxbil.runtime.resources import release_free_memory

MOST_FIRINGS = 2048  # of one feature
_FEWEST_FIRINGS = 16  # a feature may keep this many, however large that makes the sample
_BACKGROUND = 8192
_MOST_TOKENS = 2**17
_MOST_BYTES = 2**29

_SLACK = 1.25  # how far the sample outgrows its room before it is thinned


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
    lot: np.ndarray
    outputs: Active
    true: np.ndarray
    inputs: Active

    def __len__(self) -> int:
        return len(self.lot)

    @property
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


_PER_TOKEN = ("x", "scale", "input_scale", "input_shift", "window", "document", "lot")


@dataclasses.dataclass(frozen=True)
class Limits:
    """The sample holds every active token of a feature whose lot is at most that feature's limit."""

    outputs: np.ndarray
    inputs: np.ndarray
    background: np.ndarray

    @classmethod
    def of_nothing(cls, outputs: int, inputs: int) -> Self:
        return cls(np.ones(outputs), np.ones(inputs), np.ones(1))

    def admit(self, tokens: Tokens) -> np.ndarray:
        wanted = tokens.lot <= self.background
        for pairs, limits in ((tokens.outputs, self.outputs), (tokens.inputs, self.inputs)):
            wanted[pairs.token[tokens.lot[pairs.token] <= limits[pairs.feature]]] = True
        return wanted


@dataclasses.dataclass(frozen=True)
class TokenSample:
    """Tokens, and the limits within which they are complete.

    Attributes:
        input_counts: the input features' active tokens in the whole text.
        thinned_to: how many tokens the last thinning left. That exceeds the room if the features are very many.
    """

    tokens: Tokens
    limits: Limits
    input_counts: np.ndarray
    thinned_to: np.ndarray

    @property
    def background(self) -> np.ndarray:
        """The numbers of a uniform sample of all tokens."""
        return np.flatnonzero(self.tokens.lot <= self.limits.background)

    def thinned(self) -> "TokenSample":
        """With as many firings for each feature as there is room for."""
        tokens = self.tokens
        room = room_for([tokens])
        by_lot = np.argsort(tokens.lot)
        sides = [(pairs, _places_by_lot(pairs, by_lot)) for pairs in (tokens.outputs, tokens.inputs)]

        # A token is needed once features keep more firings than its best place among theirs.
        best_place = np.full(len(tokens), MOST_FIRINGS)
        for pairs, places in sides:
            np.minimum.at(best_place, pairs.token, places)
        background = by_lot[: min(_BACKGROUND, room // 4)]
        best_place[background] = 0
        firings = MOST_FIRINGS if len(tokens) <= room else max(_FEWEST_FIRINGS, np.sort(best_place)[room])

        limits = Limits(*(limit.copy() for limit in vars(self.limits).values()))
        for limit, (pairs, places) in zip((limits.outputs, limits.inputs), sides, strict=True):
            last = pairs.only(places == firings - 1)
            limit[last.feature] = np.minimum(limit[last.feature], tokens.lot[last.token])
        if len(background) < len(tokens):
            np.minimum(limits.background, tokens.lot[background[-1]], out=limits.background)
        kept = tokens.only(limits.admit(tokens))
        return TokenSample(kept, limits, self.input_counts, np.array(len(kept)))


def room_for(parts: Sequence[Tokens]) -> int:
    """How many tokens like these the sample may hold."""
    tokens = max(1, sum(map(len, parts)))
    return min(_MOST_TOKENS, _MOST_BYTES * tokens // max(1, sum(part.nbytes for part in parts)))


def by_feature_and_lot(pairs: Active, by_lot: np.ndarray) -> np.ndarray:
    """The order of the pairs. `by_lot` is that of the tokens."""
    rank = np.argsort(by_lot)
    return np.argsort(pairs.feature.astype(np.int64) * len(rank) + rank[pairs.token])


def _places_by_lot(pairs: Active, by_lot: np.ndarray) -> np.ndarray:
    """For each pair, how many tokens of its feature have a lower lot."""
    order = by_feature_and_lot(pairs, by_lot)
    counts = np.bincount(pairs.feature)
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order)) - (np.cumsum(counts) - counts).repeat(counts)
    return places


class Sampler:
    """Adds batches of text to a sample. A `saved` one may be continued."""

    def __init__(self, site: Site, saved: TokenSample | None = None) -> None:
        self._site = site
        inputs = site.input_features
        self._parts = [] if saved is None else [saved.tokens]
        self._limits = Limits.of_nothing(site.form.n_outputs, inputs) if saved is None else saved.limits
        self._input_counts = np.zeros(inputs, np.int64) if saved is None else saved.input_counts
        self._thinned_to = 0 if saved is None else int(saved.thinned_to)
        self._is_part = False

    @property
    def state(self) -> TokenSample:
        if len(self._parts) > 1:
            # Batches, and then the parts, leave holes that are too small for a copy of the whole sample.
            release_free_memory()
            self._parts = [Tokens.joined(self._parts)]
            release_free_memory()
        return TokenSample(self._parts[0], self._limits, self._input_counts, np.array(self._thinned_to))

    def add(self, batch: Batch, seen: Observation) -> None:
        tokens = tokens_of(self._site, seen)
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
        if not self._is_part and sum(map(len, self._parts)) > _SLACK * max(room_for(self._parts), self._thinned_to):
            thinned = self.state.thinned()
            self._parts = [thinned.tokens]
            self._limits = thinned.limits
            self._thinned_to = len(thinned.tokens)
            release_free_memory()


def tokens_of(site: Site, seen: Observation) -> Tokens:
    """The counted tokens of a batch."""
    batch = seen.batch
    rows, length = batch.tokens.shape
    documents = batch.first_document + np.arange(rows)
    return Tokens(
        x=np.asarray(seen.reading["mlp-in"]),
        scale=site.scale(seen.reading)[:, 0],
        input_scale=seen.input_scale,
        input_shift=seen.input_shift,
        window=windows(batch, np.arange(batch.tokens.size)),
        document=documents.repeat(length),
        lot=lots(batch),
        outputs=seen.outputs._replace(feature=seen.outputs.feature.astype(np.int32)),
        true=site.outputs.true_values(seen.reading, seen.outputs),
        inputs=seen.inputs,
    ).only(batch.counted.ravel())


class Split(NamedTuple):
    """Numbers of the sample's tokens, and the real output on them.

    A feature with too few tokens in a half has all of them in both. It is described, but gets no score.
    """

    choosing: np.ndarray
    scoring: np.ndarray
    true_choosing: np.ndarray
    true_scoring: np.ndarray
    is_held_out: bool

    @classmethod
    def of(cls, tokens: np.ndarray, true: np.ndarray, held_out: np.ndarray) -> Self:
        """`held_out` has a flag for each of the `tokens`."""
        if min(held_out.sum(), (~held_out).sum()) < FEWEST_TOKENS:
            return cls(tokens, tokens, true, true, False)
        return cls(tokens[~held_out], tokens[held_out], true[~held_out], true[held_out], True)


NOTHING = -1  # in an empty place of a list of passages or features


def padded(values: np.ndarray, length: int, fill: float, dtype: type) -> np.ndarray:
    """The first values, and `fill` where they run out."""
    result: np.ndarray = np.full((length, *values.shape[1:]), fill, dtype)
    result[: len(values)] = values[:length]
    return result
