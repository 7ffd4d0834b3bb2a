"""What the pass over the text counts for every feature: its correlations, and a few examples."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Self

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
_POINTS = 100
_OFFSETS = np.arange(-BEFORE, AFTER + 1)


def windows(batch: Rows, places: np.ndarray) -> np.ndarray:
    """[places, tokens]: the tokens around those places of the flattened batch, with `NO_TOKEN` past the document."""
    around = places[:, None] + _OFFSETS
    clipped = around.clip(0, batch.tokens.size - 1)
    documents = batch.documents.ravel()
    inside = (around == clipped) & (documents[clipped] == documents[places, None])
    return np.where(inside, batch.tokens.ravel()[clipped], NO_TOKEN)


def random_keys(batch: Rows) -> np.ndarray:
    """A number in [0, 1) for each place of the flattened batch. Its document seeds it, and not its batch."""
    span = batch.span
    keys = np.stack([np.random.default_rng(number).random(batch.tokens.shape[1]) for number in span])
    return keys[(batch.documents - span.start).clip(0), batch.positions].ravel()


_Fields = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Best:
    """For each feature, the entries of highest `score`, best first. An empty place has a score of zero.

    Every field is [features, places, ...].
    """

    score: np.ndarray

    def merge(self, later: Self) -> None:
        seen = np.flatnonzero(later.score[:, 0] > self.score[:, -1])
        both = {name: np.concatenate([old[seen], getattr(later, name)[seen]], 1) for name, old in vars(self).items()}
        self._keep_best(seen, both)

    def _offer(self, feature: np.ndarray, score: np.ndarray, entries_at: Callable[[np.ndarray], _Fields]) -> None:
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

    def _keep_best(self, seen: np.ndarray, old_and_new: _Fields) -> None:
        """Of equal scores, the earlier stays."""
        best = np.argsort(-old_and_new["score"], axis=1, kind="stable")[:, : self.score.shape[1]]
        for name, entries in old_and_new.items():
            getattr(self, name)[seen] = entries[np.arange(len(seen))[:, None], best]


@dataclasses.dataclass(frozen=True)
class Contexts(_Best):
    """Where each feature is most active, once for a document: the window's `tokens`, and its `values` on them."""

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
        peaks = _first_highest(pairs.value, feature * batch.span.stop + batch.documents.ravel()[pairs.token])

        def contexts(chosen: np.ndarray) -> _Fields:
            tokens = windows(batch, pairs.token[peaks[chosen]])
            wanted = keys[peaks[chosen], None] + _OFFSETS
            found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
            is_active = (tokens != NO_TOKEN) & (keys[found] == wanted)
            return {"tokens": tokens, "values": np.where(is_active, pairs.value[found], 0)}

        self._offer(pairs.feature[peaks], pairs.value[peaks], contexts)


def _first_highest(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group in ascending order, the first place of its highest value. A group's places are consecutive.

    >>> _first_highest(np.array([1, 3, 3, -2, 5, 4]), np.array([7, 7, 7, 2, 4, 4])).tolist()
    [3, 4, 1]
    """
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    highest = np.maximum.reduceat(values, starts).repeat(np.diff(starts, append=len(values)))
    places = np.flatnonzero(values == highest)
    return places[np.unique(groups[places], return_index=True)[1]]


@dataclasses.dataclass(frozen=True)
class Points(_Best):
    """Each feature's active tokens of lowest random key: their `true` value, `predicted` at rank 2, and `document`.

    The explorer's sample draws by the same keys, but holds the MLP's input too. With a large SAE it must then thin a
    rare feature to fewer documents than an ablation needs.
    """

    true: np.ndarray
    predicted: np.ndarray
    document: np.ndarray

    @classmethod
    def empty(cls, features: int) -> Self:
        score, true, predicted = (np.zeros((features, _POINTS), np.float32) for _ in range(3))
        return cls(score, true, predicted, np.zeros((features, _POINTS), np.int64))

    def add(self, batch: Rows, pairs: Active, predicted: np.ndarray) -> None:
        def entries_at(chosen: np.ndarray) -> _Fields:
            documents = batch.documents.ravel()[pairs.token[chosen]]
            return {"true": pairs.value[chosen], "predicted": predicted[chosen], "document": documents}

        self._offer(pairs.feature, (1 - random_keys(batch)[pairs.token]).astype(np.float32), entries_at)

    def table(self, index: int) -> pd.DataFrame:
        filled = self.score[index] > 0
        return pd.DataFrame({name: getattr(self, name)[index, filled] for name in ("true", "predicted", "document")})


@dataclasses.dataclass(frozen=True)
class TallyState:
    """Its size does not grow with the text.

    `tokens` holds one number, the count so far. A stored tally from before the `outliers` lacks those.
    """

    tokens: np.ndarray
    moments: Moments
    contexts_out: Contexts | None
    contexts_in: Contexts | None
    points: Points | None
    outliers: Outliers | None = None

    STORED_AS: ClassVar = {"points": "samples"}

    @property
    def alive_inputs(self) -> np.ndarray | None:
        """The input features that fired. A dead one's decoder was never trained, and says nothing of the model."""
        return None if self.contexts_in is None else self.contexts_in.fired

    def correlations(self, eigenpairs: Eigenpairs) -> pd.DataFrame:
        r = pd.DataFrame(self.moments.correlations(), columns=eigenpairs.columns)
        return pd.DataFrame({"feature": eigenpairs.features, "count": self.moments.count}).join(r)


class Tally:
    """A `Collector` for the features that have these `eigenpairs`, with contexts and points if `examples` is set."""

    kind = TallyState

    def __init__(self, site: Site, eigenpairs: Eigenpairs, examples: bool) -> None:
        self._site = site
        self._eigenpairs = eigenpairs
        self._has_examples = examples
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
        predicted = self._predict(seen.reading, pairs)
        state.moments.add(pairs.feature, true, predicted)
        if state.points is not None:
            state.points.add(batch, pairs._replace(value=true), predicted[:, self._eigenpairs.ranks.index(2)])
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
        for name in ("moments", "contexts_out", "contexts_in", "points", "outliers"):
            if (whole := getattr(self.state, name)) is not None:
                whole.merge(getattr(part, name))

    @functools.cached_property
    def _predict(self) -> Predictor:
        """Not made for a pass that is over, since it puts all eigenvectors on the devices."""
        return Predictor(self._site, self._eigenpairs)

    def _empty(self) -> TallyState:
        site, count = self._site, len(self._eigenpairs.features)
        with_inputs = self._has_examples and site.inputs is not None
        return TallyState(
            tokens=np.zeros(1, np.int64),
            moments=Moments.empty(count, len(self._eigenpairs.columns)),
            contexts_out=Contexts.empty(count) if self._has_examples else None,
            contexts_in=Contexts.empty(site.input_features) if with_inputs else None,
            points=Points.empty(count) if self._has_examples else None,
            outliers=Outliers.none_yet(site.limits, site.lm.config.n_vocab),
        )
