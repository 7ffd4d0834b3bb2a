"""A fixed number of examples per feature, kept from a stream."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np
import pandas as pd

from jaxbil.language.circuits.dictionaries_active import Active
from jaxbil.language.text.tokens import Batch

BEFORE = 15  # tokens before a context's peak
AFTER = 4
NO_TOKEN = -1
_CONTEXTS = 6
_SAMPLES = 100
_OFFSETS = np.arange(-BEFORE, AFTER + 1)

Fields = dict[str, np.ndarray]


def windows(batch: Batch, places: np.ndarray) -> np.ndarray:
    """[places, tokens]: the tokens around those places of the flattened batch, with `NO_TOKEN` past the text."""
    length = batch.tokens.shape[1]
    row = places[:, None] // length
    column = places[:, None] % length + _OFFSETS
    lengths = np.pad(batch.lengths, (0, len(batch.tokens) - batch.documents))
    inside = (column >= 0) & (column < lengths[row])
    return np.where(inside, batch.tokens[row, column.clip(0, length - 1)], NO_TOKEN)


def lots(batch: Batch) -> np.ndarray:
    """A random number in [0, 1) for each place of the flattened batch. Its document seeds it, and not its batch."""
    rows, length = batch.tokens.shape
    return np.concatenate([np.random.default_rng(batch.first_document + row).random(length) for row in range(rows)])


@dataclasses.dataclass(frozen=True)
class _Best:
    """Per feature, the entries of highest `score`, best first. An empty place has a score of zero.

    Every field is [features, places, ...].
    """

    score: np.ndarray

    def _offer(self, feature: np.ndarray, score: np.ndarray, entries_at: Callable[[np.ndarray], Fields]) -> None:
        """`entries_at` builds the other fields at some positions, and is asked only for those that may stay."""
        places = self.score.shape[1]
        chosen = np.flatnonzero(score > self.score[feature, -1])
        chosen = chosen[np.lexsort((-score[chosen], feature[chosen]))]
        seen, starts, row = np.unique(feature[chosen], return_index=True, return_inverse=True)
        place = np.arange(len(chosen)) - starts[row]
        fits = place < places
        chosen = chosen[fits]

        old_and_new = {}
        for name, new in {"score": score[chosen], **entries_at(chosen)}.items():
            old = getattr(self, name)[seen]
            old_and_new[name] = np.concatenate([old, np.zeros_like(old)], 1)
            old_and_new[name][row[fits], places + place[fits]] = new
        self._keep_best(seen, old_and_new)

    def merge(self, later: Self) -> None:
        """Add the entries from later in the stream."""
        seen = np.flatnonzero(later.score[:, 0] > self.score[:, -1])
        both = {name: np.concatenate([old[seen], getattr(later, name)[seen]], 1) for name, old in vars(self).items()}
        self._keep_best(seen, both)

    def _keep_best(self, seen: np.ndarray, old_and_new: Fields) -> None:
        """Of equal scores, the earlier stays."""
        best = np.argsort(-old_and_new["score"], axis=1, kind="stable")[:, : self.score.shape[1]]
        for name, entries in old_and_new.items():
            getattr(self, name)[seen] = entries[np.arange(len(seen))[:, None], best]


@dataclasses.dataclass(frozen=True)
class Contexts(_Best):
    """Where each feature is most active, once per document: `tokens` (`NO_TOKEN` past the text) and their `values`."""

    tokens: np.ndarray
    values: np.ndarray

    @classmethod
    def empty(cls, features: int, places: int = _CONTEXTS) -> Self:
        shape = (features, places, BEFORE + 1 + AFTER)
        return cls(
            score=np.zeros(shape[:2], np.float32),
            tokens=np.full(shape, NO_TOKEN, np.int32),
            values=np.zeros(shape, np.float32),
        )

    @property
    def fired(self) -> np.ndarray:
        return self.score[:, 0] > 0

    def add(self, batch: Batch, pairs: Active) -> None:
        length = batch.tokens.shape[1]
        keys = pairs.feature.astype(np.int64) * batch.tokens.size + pairs.token
        feature_and_row = keys // length
        order = np.lexsort((-pairs.value, feature_and_row))
        peaks = order[np.unique(feature_and_row[order], return_index=True)[1]]

        def contexts(chosen: np.ndarray) -> Fields:
            tokens = windows(batch, pairs.token[peaks[chosen]])
            wanted = keys[peaks[chosen], None] + _OFFSETS
            found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
            is_active = (tokens != NO_TOKEN) & (keys[found] == wanted)
            return {"tokens": tokens, "values": np.where(is_active, pairs.value[found], 0)}

        self._offer(pairs.feature[peaks], pairs.value[peaks], contexts)


@dataclasses.dataclass(frozen=True)
class Samples(_Best):
    """A uniform sample of each feature's active tokens: `true`, `predicted` and the `document`'s number."""

    true: np.ndarray
    predicted: np.ndarray
    document: np.ndarray

    @classmethod
    def empty(cls, features: int) -> Self:
        shape = (features, _SAMPLES)
        return cls(
            score=np.zeros(shape, np.float32),
            true=np.zeros(shape, np.float32),
            predicted=np.zeros(shape, np.float32),
            document=np.zeros(shape, np.int64),
        )

    def add(self, batch: Batch, pairs: Active, predicted: np.ndarray) -> None:
        scores = (1 - lots(batch)[pairs.token]).astype(np.float32)
        documents = batch.first_document + pairs.token // batch.tokens.shape[1]

        def entries_at(chosen: np.ndarray) -> Fields:
            return {"true": pairs.value[chosen], "predicted": predicted[chosen], "document": documents[chosen]}

        self._offer(pairs.feature, scores, entries_at)

    def table(self, index: int) -> pd.DataFrame:
        """The samples of one feature."""
        filled = (index, self.score[index] > 0)
        return pd.DataFrame(
            {"true": self.true[filled], "predicted": self.predicted[filled], "document": self.document[filled]}
        )
