"""A fixed number of examples per feature, kept from a stream."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxbil.analysis.circuits.site import Active
from jaxbil.data.tokens import Batch

BEFORE, AFTER = 15, 4  # tokens around a context's peak
_CONTEXTS = 6
_SAMPLES = 100

Payload = dict[str, np.ndarray]


class _Best:
    """Per feature, the entries of highest `score`, best first. An empty place has a score of zero."""

    def __init__(self, features: int, size: int, **blank: np.ndarray) -> None:
        blank["score"] = np.zeros((), np.float32)
        self.arrays = {name: np.broadcast_to(a, (features, size, *a.shape)).copy() for name, a in blank.items()}

    def _offer(self, feature: np.ndarray, score: np.ndarray, payload: Callable[[np.ndarray], Payload]) -> None:
        """`payload` builds the entries at some positions, and is asked only for those that may stay."""
        size = self.arrays["score"].shape[1]
        chosen = np.flatnonzero(score > self.arrays["score"][feature, -1])
        chosen = chosen[np.lexsort((-score[chosen], feature[chosen]))]
        seen, starts, row = np.unique(feature[chosen], return_index=True, return_inverse=True)
        place = np.arange(len(chosen)) - starts[row]
        chosen, row, place = (column[place < size] for column in (chosen, row, place))
        merged = {}
        for name, new in {"score": score[chosen], **payload(chosen)}.items():
            merged[name] = np.concatenate([self.arrays[name][seen], np.zeros_like(self.arrays[name][seen])], 1)
            merged[name][row, size + place] = new
        order = np.argsort(-merged["score"], axis=1, kind="stable")[:, :size]
        for name, both in merged.items():
            self.arrays[name][seen] = both[np.arange(len(seen))[:, None], order]


class Contexts(_Best):
    """Where each feature is most active, once per document: `tokens` (-1 past the text) and their `values`."""

    def __init__(self, features: int) -> None:
        width = BEFORE + 1 + AFTER
        super().__init__(features, _CONTEXTS, tokens=np.full(width, -1, np.int32), values=np.zeros(width, np.float32))

    def add(self, batch: Batch, pairs: Active) -> None:
        length = batch.tokens.shape[1]
        keys = pairs.feature.astype(np.int64) * batch.tokens.size + pairs.token
        order = np.lexsort((-pairs.value, keys // length))
        peaks = order[np.unique(keys[order] // length, return_index=True)[1]]

        def windows(chosen: np.ndarray) -> Payload:
            at, offsets = peaks[chosen, None], np.arange(-BEFORE, AFTER + 1)
            row, column = pairs.token[at] // length, pairs.token[at] % length + offsets
            inside = (column >= 0) & (column < batch.lengths[row])
            found = np.minimum(np.searchsorted(keys, keys[at] + offsets), len(keys) - 1)
            return {
                "tokens": np.where(inside, batch.tokens[row, column.clip(0, length - 1)], -1),
                "values": np.where(inside & (keys[found] == keys[at] + offsets), pairs.value[found], 0),
            }

        self._offer(pairs.feature[peaks], pairs.value[peaks], windows)


class Samples(_Best):
    """A uniform sample of each feature's active tokens: `true`, `predicted` and the `document`'s number."""

    def __init__(self, features: int) -> None:
        zero = np.zeros((), np.float32)
        super().__init__(features, _SAMPLES, true=zero, predicted=zero, document=np.zeros((), np.int64))

    def add(self, batch: Batch, pairs: Active, predicted: np.ndarray) -> None:
        lots = 1 - np.random.default_rng(batch.first_document).random(len(predicted), np.float32)
        documents = batch.first_document + pairs.token // batch.tokens.shape[1]
        columns = {"true": pairs.value, "predicted": predicted, "document": documents}
        self._offer(pairs.feature, lots, lambda chosen: {name: column[chosen] for name, column in columns.items()})


def samples_of(arrays: Payload, index: int) -> pd.DataFrame:
    """One feature's samples, from a tally's arrays."""
    filled = arrays["samples_score"][index] > 0
    return pd.DataFrame({name: arrays[f"samples_{name}"][index, filled] for name in ("true", "predicted", "document")})


def alive_inputs(arrays: Payload) -> np.ndarray | None:
    """The input features that fired. A dead one keeps the decoder it started with, which says nothing of the model."""
    return arrays["contexts_in_score"][:, 0] > 0 if "contexts_in_score" in arrays else None
