"""How well a feature's leading eigenpairs predict it on real text."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np
import pandas as pd

from jaxbil.language.circuits.dictionaries import Active, Reading, everywhere
from jaxbil.language.circuits.moments import FEWEST_TOKENS, Moments
from jaxbil.language.circuits.outputs import Directions
from jaxbil.language.circuits.prediction import Predictor
from jaxbil.language.circuits.refit import Refit
from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.circuits.statistics import R_FIT, R_LINEAR, r_column, ranks_in
from jaxbil.language.outliers import Outliers
from jaxbil.language.text.tokens import Batch
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.spectrum import Spectrum

THRESHOLDS = (0.4, 0.5, 0.6, 0.75)
_STATISTICS = ("mean", "median", *(f"above {threshold}" for threshold in THRESHOLDS))
_RESAMPLES = 1000

BEFORE = 15  # tokens before a context's peak
AFTER = 4
NO_TOKEN = -1
_CONTEXTS = 6
_SAMPLES = 100
_OFFSETS = np.arange(-BEFORE, AFTER + 1)

MOST_OUTPUTS = 16
MOST_EIGENVECTORS = 4
FIRST_EIGENVECTOR = 2  # among an output's signals, after its real value and its linear part
ENDS = ("high", "low")
_TOKENS = 10
_END_CONTEXTS = 32  # many, since documents that begin alike give the same ones

Fields = dict[str, np.ndarray]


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


@dataclasses.dataclass(frozen=True)
class Ends:
    """Collected from a stream.

    Attributes:
        centre: [outputs, signals], their means on the first batch. The `contexts` hold distances from it.
        counts, sums: by token of the vocabulary, how often it came, and the sums of the signals on it.
        contexts: by output, then by signal, then by end.
    """

    centre: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    contexts: Contexts

    @classmethod
    def empty(cls, shape: tuple[int, int], vocabulary: int) -> Self:
        contexts = Contexts.empty(shape[0] * shape[1] * len(ENDS), _END_CONTEXTS)
        return cls(np.zeros(shape), np.zeros(vocabulary, np.int64), np.zeros((vocabulary, *shape)), contexts)

    @property
    def mean(self) -> np.ndarray:
        """[outputs, signals], over all tokens."""
        return self.centre + self.sums.sum(0) / max(1, self.counts.sum())

    def add(self, batch: Batch, signals: np.ndarray) -> None:
        counted = batch.counted.ravel()
        if counted.any() and not (self.counts.any() or self.centre.any()):
            self.centre[:] = signals[counted].mean(0)
        distances = signals - self.centre
        tokens = batch.tokens.ravel()[counted]
        np.add.at(self.counts, tokens, 1)
        np.add.at(self.sums, tokens, distances[counted])
        pairs = everywhere(np.stack([distances, -distances], -1).reshape(len(counted), -1), batch)
        self.contexts.add(batch, pairs.only(pairs.value > 0))

    def merge(self, later: Self) -> None:
        """Add what was collected later in the stream, about the same centre."""
        self.counts[:] += later.counts
        self.sums[:] += later.sums
        self.contexts.merge(later.contexts)

    def tokens(self) -> pd.DataFrame:
        """By `feature`, `signal` and `end`: the tokens whose `mean` lies farthest from that of all tokens."""
        common = np.flatnonzero(self.counts >= FEWEST_TOKENS)
        means = self.centre + self.sums[common] / self.counts[common, None, None] - self.mean
        rows = []
        for feature, signal in np.ndindex(self.centre.shape):
            for end, sign in zip(ENDS, (1, -1), strict=True):
                outward = sign * means[:, feature, signal]
                farthest = np.argsort(-outward, kind="stable")[:_TOKENS]
                for place in farthest[outward[farthest] > 0]:
                    rows.append((feature, signal, end, common[place], sign * outward[place]))
        return pd.DataFrame(rows, columns=["feature", "signal", "end", "token", "mean"])


@dataclasses.dataclass(frozen=True)
class TallyState:
    """All that one pass over the text collects. Its size does not grow with the text.

    `tokens` holds one number, the count so far. The contexts and samples are None unless examples were asked for,
    and the `ends` unless the outputs are directions too. A stored tally from before the `outliers` lacks those.
    """

    tokens: np.ndarray
    moments: Moments
    contexts_out: Contexts | None
    contexts_in: Contexts | None
    samples: Samples | None
    ends: Ends | None = None
    outliers: Outliers | None = None

    @property
    def alive_inputs(self) -> np.ndarray | None:
        """The input features that fired. A dead one's decoder was never trained, and says nothing of the model."""
        return None if self.contexts_in is None else self.contexts_in.fired

    def merge(self, later: "TallyState") -> None:
        """Add what was collected on later documents."""
        self.tokens[:] += later.tokens
        for name in ("moments", "contexts_out", "contexts_in", "samples", "ends", "outliers"):
            if (own := getattr(self, name)) is not None:
                own.merge(getattr(later, name))

    def table(self, features: np.ndarray, ranks: tuple[int, ...]) -> pd.DataFrame:
        r = self.moments.correlations()
        correlations = pd.DataFrame(r, columns=[*map(r_column, ranks), R_LINEAR, R_FIT][: r.shape[1]])
        return pd.DataFrame({"feature": features, "count": self.moments.count}).join(correlations)


class Tally:
    """Adds batches of text to its `state`, which a saved one may replace.

    `spectrum` has an output for each of `features`, which ascend. A site with a fit needs its `refit`.
    `examples` adds contexts and samples.
    """

    def __init__(
        self,
        site: Site,
        spectrum: Spectrum,
        ranks: tuple[int, ...],
        features: np.ndarray,
        examples: bool,
        refit: Refit | None = None,
    ) -> None:
        self.site = site
        self.ranks = ranks
        self.features = features
        self._examples = examples
        with_ends = examples and isinstance(site.outputs, Directions) and site.fit is not None
        self._signals = Signals(site, spectrum, features) if with_ends else None
        self.state = self._empty()
        self._predict = Predictor(site, spectrum, ranks, features, refit)
        self._places = np.full(site.form.n_outputs, -1)
        self._places[features] = np.arange(len(features))

    def _empty(self) -> TallyState:
        site = self.site
        count = len(self.features)
        with_inputs = self._examples and site.inputs is not None
        return TallyState(
            tokens=np.zeros(1, np.int64),
            moments=Moments.empty(count, len(self.ranks) + (0 if site.fit is None else len((R_LINEAR, R_FIT)))),
            contexts_out=Contexts.empty(count) if self._examples else None,
            contexts_in=Contexts.empty(site.input_features) if with_inputs else None,
            samples=Samples.empty(count) if self._examples else None,
            ends=None if self._signals is None else Ends.empty(self._signals.shape, site.lm.config.n_vocab),
            outliers=Outliers.none_yet(site.limits, site.lm.config.n_vocab),
        )

    def add(self, batch: Batch, seen: Observation | None = None) -> None:
        site = self.site
        state = self.state
        seen = seen or Observation(site, batch)
        assert state.outliers is not None
        state.outliers.note(batch.tokens, batch.counted, seen.batch.counted)
        batch = seen.batch
        reading = seen.reading
        pairs = seen.outputs.only(self._places[seen.outputs.feature] >= 0)
        true = site.outputs.true_values(reading, pairs)
        pairs = pairs._replace(feature=self._places[pairs.feature])
        predicted = self._predict(reading, pairs)
        state.moments.add(pairs.feature, true, predicted)
        state.tokens[0] += batch.counted.sum()
        if state.samples is not None:
            state.samples.add(batch, pairs._replace(value=true), predicted[:, self.ranks.index(2)])
        if state.contexts_out is not None:
            state.contexts_out.add(batch, pairs)
        if state.contexts_in is not None:
            state.contexts_in.add(batch, seen.inputs)
        if state.ends is not None and self._signals is not None:
            state.ends.add(batch, self._signals(reading))

    def brief(self) -> np.ndarray | None:
        """The centre of the ends, which every part must share. It is None until a first batch has set it."""
        if (ends := self.state.ends) is None:
            return np.zeros(0)
        return ends.centre if ends.centre.any() else None

    def begin_part(self, brief: np.ndarray) -> None:
        self.state = self._empty()
        if self.state.ends is not None:
            self.state.ends.centre[:] = brief

    def part(self) -> TallyState:
        return self.state

    def merge(self, part: TallyState) -> None:
        self.state.merge(part)

    def table(self) -> pd.DataFrame:
        return self.state.table(self.features, self.ranks)


def threshold_table(features: pd.DataFrame) -> pd.DataFrame:
    """Per rank and statistic of r: its `value`, and a 95% bootstrap interval over the `features` that have an r.

    With a fit, the same statistic follows for the linear baseline and for the whole fit.
    """
    baselines = {
        name: _statistics(features[name].dropna().to_numpy()) for name in (R_LINEAR, R_FIT) if name in features
    }
    tables = []
    for rank in ranks_in(features):
        r = features[r_column(rank)].dropna().to_numpy()
        rng = np.random.default_rng(0)
        resampled = [_statistics(rng.choice(r, len(r))) for _ in range(_RESAMPLES)]
        low, high = np.quantile(resampled, [0.025, 0.975], 0)
        about = {"rank": rank, "features": len(r), "statistic": _STATISTICS}
        tables.append(pd.DataFrame({**about, "value": _statistics(r), "low": low, "high": high, **baselines}))
    return pd.concat(tables, ignore_index=True)


def _statistics(r: np.ndarray) -> list[float]:
    if not len(r):
        return [np.nan] * len(_STATISTICS)
    shares = [float(np.mean(r > threshold)) for threshold in THRESHOLDS]
    return [float(r.mean()), float(np.median(r)), *shares]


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


class Signals:
    """For each of the first `features`: its real value, its linear part, and the input along its eigenvectors."""

    def __init__(self, site: Site, spectrum: Spectrum, features: np.ndarray) -> None:
        assert site.fit is not None
        self._site = site
        self._features = features[:MOST_OUTPUTS]
        self._linear = einsum("oj,ji->oi", site.raw_readout[self._features], site.fit.linear.weight)
        self._constant = einsum("oj,j->o", site.raw_readout[self._features], site.fit.linear.constant)
        self._vectors = spectrum.vectors[:MOST_OUTPUTS, :MOST_EIGENVECTORS]
        self.shape = (len(self._linear), FIRST_EIGENVECTOR + self._vectors.shape[1])

    def __call__(self, reading: Reading) -> np.ndarray:
        """[tokens, outputs, signals]."""
        x = reading["mlp-in"]
        real = self._site.outputs.values(reading)[:, self._features]
        linear = (einsum("ti,oi->to", x, self._linear) + self._constant) * self._site.scale(reading)
        return np.dstack([real, linear, einsum("ti,oki->tok", x, self._vectors)])
