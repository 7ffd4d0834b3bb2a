"""Directions as things to read: the words and the passages that lie farthest out at both ends of each."""

from typing import NamedTuple

import numpy as np

from jaxbil.language.circuits.input_terms import one_a_row
from jaxbil.language.circuits.sample import NOTHING, Tokens
from jaxbil.language.circuits.tally import BEFORE, NO_TOKEN
from jaxbil.tensor.metric import MetricPairs

EIGENVALUES = 16
EIGENVECTORS = 4
DIRECTIONS = EIGENVECTORS + 2  # the two factors of the product follow the eigenvectors
_NEAREST_INPUTS = 3
_PRIOR_TOKENS = 2  # of average input, added to each word so that one odd occurrence does not lead


class Most(NamedTuple):
    """At each end. Many `candidates` are needed for a few passages, since documents that begin alike repeat them.

    A word is listed only if it has as many `occurrences`, and a passage repeats another if that many `last_tokens` do.
    """

    words: int
    passages: int
    candidates: int
    occurrences: int = 1
    last_tokens: int = 4


_IN_THE_EXPLORER = Most(words=6, passages=3, candidates=12)


class View(NamedTuple):
    """The leading eigenvectors of one output, or of several along a first axis.

    From `tokens` on, the axes are [directions, ends, examples].

    Attributes:
        values: the leading eigenvalues, padded with NaN.
        product: the places of the leading positive and negative ones, if both are among the eigenvectors.
        tokens, passages, positions: as in `Extremes`.
        inputs, cosines: the input features whose decoders point most nearly that way.
    """

    values: np.ndarray
    product: np.ndarray
    tokens: np.ndarray
    passages: np.ndarray
    positions: np.ndarray
    inputs: np.ndarray
    cosines: np.ndarray


class Extremes(NamedTuple):
    """Of some signals. Each field is [signals, ends, examples], with the high end first.

    Attributes:
        tokens, means: the words that lie farthest out on average, and how far from the mean of all.
        passages, positions: the tokens of the sample that lie farthest out, and their values.
    """

    tokens: np.ndarray
    means: np.ndarray
    passages: np.ndarray
    positions: np.ndarray


class WordMeans(NamedTuple):
    """Distinct `tokens`, each with its count and its mean row of some values, less that of all.

    The `offsets` are shrunk towards zero, the more the rarer a token is.
    """

    tokens: np.ndarray
    counts: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, tokens: np.ndarray, x: np.ndarray) -> "WordMeans":
        words, word, counts = np.unique(tokens, return_inverse=True, return_counts=True)
        members = one_a_row(np.ones(len(x), x.dtype), word, len(words)).T
        sums = members @ x
        sizes = counts.astype(x.dtype)[:, None]
        return cls(words, counts, (sums - sizes * (sums.sum(0) / max(1, len(x)))) / (sizes + _PRIOR_TOKENS))

    def along(self, readers: np.ndarray) -> "WordMeans":
        return self._replace(offsets=(readers @ self.offsets.T).T)


def extremes(
    positions: np.ndarray, among: np.ndarray, means: WordMeans, windows: np.ndarray, most: Most = _IN_THE_EXPLORER
) -> Extremes:
    """`positions` is [signals, tokens], for the sample's tokens `among`. `means` has a column for each signal."""
    word, offsets = _farthest(means.offsets.T * (means.counts >= most.occurrences), most.words)
    tokens = np.where(_is_outward(offsets), np.append(means.tokens, np.int32(NO_TOKEN))[word], NO_TOKEN)
    offsets *= 1 + _PRIOR_TOKENS / np.append(means.counts, 1)[word]  # as they were measured
    place, found = _farthest(positions, most.candidates)
    passages = np.append(among, np.int32(NOTHING))[place]
    # The first few that do not repeat the last words of an earlier one.
    words = windows[passages, BEFORE + 1 - most.last_tokens : BEFORE + 1]
    repeats = np.tril((words[..., None, :] == words[..., None, :, :]).all(-1), -1).any(-1)
    first = np.argsort(repeats, axis=-1, kind="stable")[..., : most.passages]
    passages = np.take_along_axis(np.where(repeats, NOTHING, passages), first, -1)
    return Extremes(tokens.astype(np.int32), offsets, passages.astype(np.int32), np.take_along_axis(found, first, -1))


class Viewer:
    """`decoder` holds the input features as directions of the MLP's input, and only the `alive` ones are named."""

    def __init__(self, tokens: Tokens, background: np.ndarray, decoder: np.ndarray, alive: np.ndarray) -> None:
        self._tokens = tokens
        self._background = background
        self._background_columns = np.ascontiguousarray(tokens.x[background].T)
        self._means = WordMeans.of(tokens.window[:, BEFORE], tokens.x)
        self._alive = np.flatnonzero(alive)
        self._units = _unit(decoder[self._alive])

    def everywhere(self, pairs: MetricPairs, centre: np.ndarray, active: np.ndarray) -> View:
        """Over the background, and over the `active` tokens too: those of a rare feature are not in it."""
        readers = _with_factors(pairs.values, pairs.vectors)
        positions = np.hstack([readers @ self._background_columns, readers @ self._tokens.x.take(active, 0).T])
        among = np.concatenate([self._background, active])
        return self._view(pairs, readers, centre, positions, among, self._means)

    def where_active(self, pairs: MetricPairs, centre: np.ndarray, active: np.ndarray) -> View:
        readers = _with_factors(pairs.values, pairs.vectors)
        x = self._tokens.x.take(active, 0)
        means = WordMeans.of(self._tokens.window[active, BEFORE], x)
        return self._view(pairs, readers, centre, readers @ x.T, active, means)

    def _view(
        self,
        pairs: MetricPairs,
        readers: np.ndarray,
        centre: np.ndarray,
        positions: np.ndarray,
        among: np.ndarray,
        means: WordMeans,
    ) -> View:
        positions -= (readers @ centre)[:, None].astype(positions.dtype)
        found = extremes(positions, among, means.along(readers), self._tokens.window)
        exists = np.any(readers[:, None, None], axis=-1)
        nearest, cosines = _farthest(_unit(_with_factors(pairs.values, pairs.duals)) @ self._units.T, _NEAREST_INPUTS)
        inputs = np.where(_is_outward(cosines), np.append(self._alive, NOTHING)[nearest], NOTHING)
        return View(
            values=padded(pairs.values, EIGENVALUES, np.nan, np.float32),
            product=_opposite_pair(pairs.values),
            tokens=found.tokens,
            passages=np.where(exists, found.passages, NOTHING),
            positions=found.positions,
            inputs=inputs.astype(np.int32),
            cosines=cosines,
        )


def _opposite_pair(values: np.ndarray) -> np.ndarray:
    leading = values[:EIGENVECTORS]
    if not leading.max(initial=0) > 0 > leading.min(initial=0):
        return np.full(2, NOTHING, np.int32)
    return np.array([leading.argmax(), leading.argmin()], np.int32)


def _with_factors(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[directions, width], with zeros for those that do not exist.

    For λ > 0 > μ, `λ (v·x)² + μ (w·x)²` is `(a·x) (b·x)`, where a and b are `√λ v ± √-μ w`.
    """
    directions = padded(rows[:EIGENVECTORS], DIRECTIONS, 0, np.float32)
    if NOTHING not in (pair := _opposite_pair(values)):
        positive, negative = np.sqrt(np.abs(values[pair, None])) * rows[pair]
        directions[EIGENVECTORS:] = positive + negative, positive - negative
    return directions


def _farthest(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """[rows, ends, count]: the places of each row's highest and lowest scores, and those scores."""
    some = min(count, scores.shape[1])
    places = np.full((len(scores), 2, count), NOTHING)
    found = np.zeros(places.shape, np.float32)
    if some:
        best = _highest(np.concatenate([scores, -scores], 1).reshape(2 * len(scores), -1), some)
        places[..., :some] = best = best.reshape(len(scores), 2, some)
        found[..., :some] = scores[np.arange(len(scores))[:, None, None], best]
    return places, found


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """[rows, count]: the places of each row's highest scores, highest first."""
    # Few scores reach the lowest of `count` stretches' peaks, and sorting those is quicker than a partition.
    stretches = scores[:, : scores.shape[1] // count * count].reshape(len(scores), count, -1)
    floors = stretches.max(2).min(1, keepdims=True)
    candidates = np.flatnonzero(scores >= floors)
    rows, places = np.divmod(candidates, scores.shape[1])
    order = np.lexsort((-scores.take(candidates), rows))
    return places[order][np.searchsorted(rows, np.arange(len(scores)))[:, None] + np.arange(count)]


def _is_outward(scores: np.ndarray) -> np.ndarray:
    return scores * np.array([[1], [-1]]) > 0


def _unit(rows: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def padded(values: np.ndarray, length: int, fill: float, dtype: type) -> np.ndarray:
    """The first values, and `fill` where they run out."""
    result: np.ndarray = np.full((length, *values.shape[1:]), fill, dtype)
    result[: len(values)] = values[:length]
    return result
