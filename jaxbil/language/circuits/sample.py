"""A sample of the text, of bounded size, that holds a uniform sample of every feature's active tokens.

Each token draws a lot. A feature keeps its active tokens of lowest lot, and the lowest of all are the background.
So a rare feature keeps all of its tokens, and common features share theirs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxbil.language.circuits.dictionaries_active import Active

MOST_FIRINGS = 2048  # of one feature
_FEWEST_FIRINGS = 16  # a feature may keep this many, however large that makes the sample
_BACKGROUND = 8192
_MOST_TOKENS = 2**17
_MOST_BYTES = 2**29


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
class Sample:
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

    def thinned(self) -> "Sample":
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
        return Sample(kept, limits, self.input_counts, np.array(len(kept)))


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
