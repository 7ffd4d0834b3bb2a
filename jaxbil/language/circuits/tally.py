"""What the pass over the text counts for every feature: its correlations, and where it is most active."""

import dataclasses
import functools
from typing import Self

import numpy as np
import pandas as pd

from jaxbil.language.circuits.dictionaries import Active
from jaxbil.language.circuits.moments import Moments
from jaxbil.language.circuits.prediction import Eigenpairs, Predictor
from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.outliers import Outliers
from jaxbil.language.text.tokens import Rows

BEFORE = 15  # tokens before a context's peak
AFTER = 4
NO_TOKEN = -1
_CONTEXTS = 6
_OFFSETS = np.arange(-BEFORE, AFTER + 1)


def windows(batch: Rows, places: np.ndarray) -> np.ndarray:
    """[places, tokens]: the tokens around those places of the flattened batch, with `NO_TOKEN` past the document."""
    around = places[:, None] + _OFFSETS
    clipped = around.clip(0, batch.tokens.size - 1)
    documents = batch.documents.ravel()
    inside = (around == clipped) & (documents[clipped] == documents[places, None])
    return np.where(inside, batch.tokens.ravel()[clipped], NO_TOKEN)


@dataclasses.dataclass(frozen=True)
class Contexts:
    """Where each feature is most active, once for a document, and best first. Fields are [features, contexts, ...].

    Attributes:
        score: the activation at the peak, which is zero in an empty place.
        tokens, values: the window around the peak, and the feature's activations there.
    """

    score: np.ndarray
    tokens: np.ndarray
    values: np.ndarray

    @classmethod
    def empty(cls, features: int) -> Self:
        shape = (features, _CONTEXTS, len(_OFFSETS))
        return cls(np.zeros(shape[:2], np.float32), np.full(shape, NO_TOKEN, np.int32), np.zeros(shape, np.float32))

    @property
    def fired(self) -> np.ndarray:
        return self.score[:, 0] > 0

    def add(self, batch: Rows, pairs: Active) -> None:
        feature = pairs.feature.astype(np.int64)
        keys = feature * batch.tokens.size + pairs.token
        feature_and_document = feature * batch.span.stop + batch.documents.ravel()[pairs.token]
        order = np.lexsort((-pairs.value, feature_and_document))
        peaks = order[np.unique(feature_and_document[order], return_index=True)[1]]

        # Windows are built only for the peaks that may stay.
        peaks = peaks[pairs.value[peaks] > self.score[feature[peaks], -1]]
        peaks = peaks[np.lexsort((-pairs.value[peaks], feature[peaks]))]
        seen, starts, row = np.unique(feature[peaks], return_index=True, return_inverse=True)
        place = np.arange(len(peaks)) - starts[row]
        peaks, row, place = (array[place < _CONTEXTS] for array in (peaks, row, place))

        tokens = windows(batch, pairs.token[peaks])
        wanted = keys[peaks, None] + _OFFSETS
        found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        new = Contexts.empty(len(seen))
        new.score[row, place] = pairs.value[peaks]
        new.tokens[row, place] = tokens
        new.values[row, place] = np.where((tokens != NO_TOKEN) & (keys[found] == wanted), pairs.value[found], 0)
        self._keep_best(seen, new)

    def merge(self, later: "Contexts") -> None:
        seen = np.flatnonzero(later.score[:, 0] > self.score[:, -1])
        self._keep_best(seen, Contexts(*(array[seen] for array in vars(later).values())))

    def _keep_best(self, seen: np.ndarray, new: "Contexts") -> None:
        """`new` has a row for each feature in `seen`. Of equal scores, the earlier stays."""
        best = np.argsort(-np.hstack([self.score[seen], new.score]), axis=1, kind="stable")[:, :_CONTEXTS]
        for own, added in zip(vars(self).values(), vars(new).values(), strict=True):
            own[seen] = np.concatenate([own[seen], added], 1)[np.arange(len(seen))[:, None], best]


@dataclasses.dataclass(frozen=True)
class TallyState:
    """Its size does not grow with the text.

    `tokens` holds one number, the count so far. A stored tally from before the `outliers` lacks those.
    """

    tokens: np.ndarray
    moments: Moments
    contexts_out: Contexts | None
    contexts_in: Contexts | None
    outliers: Outliers | None = None

    @property
    def alive_inputs(self) -> np.ndarray | None:
        """The input features that fired. A dead one's decoder was never trained, and says nothing of the model."""
        return None if self.contexts_in is None else self.contexts_in.fired

    def correlations(self, eigenpairs: Eigenpairs) -> pd.DataFrame:
        r = pd.DataFrame(self.moments.correlations(), columns=eigenpairs.columns)
        return pd.DataFrame({"feature": eigenpairs.features, "count": self.moments.count}).join(r)


class Tally:
    """A `Collector` for the features that have these `eigenpairs`, with their `contexts` if those are wanted."""

    kind = TallyState

    def __init__(self, site: Site, eigenpairs: Eigenpairs, contexts: bool) -> None:
        self._site = site
        self._eigenpairs = eigenpairs
        self._has_contexts = contexts
        self._places = np.full(site.form.n_outputs, -1)
        self._places[eigenpairs.features] = np.arange(len(eigenpairs.features))
        self.state = self._empty()

    def resume(self, saved: TallyState) -> None:
        """One without outliers is of a text that has been found to have none."""
        self.state = dataclasses.replace(saved, outliers=saved.outliers or self.state.outliers)

    def add(self, seen: Observation) -> None:
        state, batch = self.state, seen.batch
        assert state.outliers is not None
        state.outliers.note(batch.tokens, batch.counted, seen.counted)
        state.tokens[0] += seen.counted.sum()
        pairs = seen.outputs.only(self._places[seen.outputs.feature] >= 0)
        true = self._site.outputs.true_values(seen.reading, pairs)
        pairs = pairs._replace(feature=self._places[pairs.feature])
        state.moments.add(pairs.feature, true, self._predict(seen.reading, pairs))
        if state.contexts_out is not None:
            state.contexts_out.add(batch, pairs)
        if state.contexts_in is not None:
            state.contexts_in.add(batch, seen.inputs)

    def result(self) -> TallyState:
        return self.state

    def brief(self) -> None:
        return None

    def begin_part(self, brief: None) -> None:
        self.state = self._empty()

    def part(self) -> TallyState:
        return self.state

    def merge(self, part: TallyState) -> None:
        self.state.tokens[:] += part.tokens
        for name in ("moments", "contexts_out", "contexts_in", "outliers"):
            if (own := getattr(self.state, name)) is not None:
                own.merge(getattr(part, name))

    @functools.cached_property
    def _predict(self) -> Predictor:
        """Not made for a pass that is over, since it puts all eigenvectors on the devices."""
        return Predictor(self._site, self._eigenpairs)

    def _empty(self) -> TallyState:
        site, count = self._site, len(self._eigenpairs.features)
        with_inputs = self._has_contexts and site.inputs is not None
        return TallyState(
            tokens=np.zeros(1, np.int64),
            moments=Moments.empty(count, len(self._eigenpairs.columns)),
            contexts_out=Contexts.empty(count) if self._has_contexts else None,
            contexts_in=Contexts.empty(site.input_features) if with_inputs else None,
            outliers=Outliers.none_yet(site.limits, site.lm.config.n_vocab),
        )
