"""A feature's leading eigenvectors as things to read: what lies at both ends of each."""

from typing import NamedTuple

import numpy as np

from jaxbil.language.circuits.input_terms import one_a_row
from jaxbil.language.circuits.sample import NOTHING, Tokens, padded
from jaxbil.language.circuits.tally import BEFORE, NO_TOKEN
from jaxbil.tensor.metric import MetricPairs

EIGENVALUES = 16
EIGENVECTORS = 4
DIRECTIONS = EIGENVECTORS + 2  # the two factors of the product follow the eigenvectors
_TOKENS = 6
_PASSAGES = 3
_CANDIDATES = 12  # for the passages, since documents that begin alike give the same ones
_INPUTS = 3
_PRIOR_TOKENS = 2  # of average input, added to each kind of token so that one odd occurrence does not lead


class View(NamedTuple):
    """Of one output, or of several along a first axis. From `tokens` on, the axes are [directions, ends, examples].

    Attributes:
        values: the leading eigenvalues, padded with NaN.
        product: the places of the leading positive and negative ones, if both are among the eigenvectors.
        tokens: the kinds of token that lie farthest out on average.
        passages, positions: the tokens of the sample that lie farthest out, and how far along the direction.
        inputs, cosines: the input features whose decoders point most nearly that way.
    """

    values: np.ndarray
    product: np.ndarray
    tokens: np.ndarray
    passages: np.ndarray
    positions: np.ndarray
    inputs: np.ndarray
    cosines: np.ndarray


class Kinds(NamedTuple):
    """Kinds of token, each with its mean input less that of all."""

    tokens: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, tokens: np.ndarray, x: np.ndarray) -> "Kinds":
        kinds, kind, counts = np.unique(tokens, return_inverse=True, return_counts=True)
        members = one_a_row(np.ones(len(x), x.dtype), kind, len(kinds)).T
        sums = members @ x
        counts = counts.astype(x.dtype)[:, None]
        return cls(kinds, (sums - counts * (sums.sum(0) / max(1, len(x)))) / (counts + _PRIOR_TOKENS))


class Viewer:
    """`decoder` holds the input features as directions of the MLP's input, and only the `alive` ones are named."""

    def __init__(self, tokens: Tokens, background: np.ndarray, decoder: np.ndarray, alive: np.ndarray) -> None:
        self._tokens = tokens
        self._background = background
        self._background_columns = np.ascontiguousarray(tokens.x[background].T)
        self._kinds = Kinds.of(tokens.window[:, BEFORE], tokens.x)
        self._alive = np.flatnonzero(alive)
        self._units = _unit(decoder[self._alive])

    def everywhere(self, pairs: MetricPairs, centre: np.ndarray, active: np.ndarray) -> View:
        """Over the background, and over the `active` tokens too: those of a rare feature are not in it."""
        readers = _with_factors(pairs.values, pairs.vectors)
        positions = np.hstack([readers @ self._background_columns, readers @ self._tokens.x.take(active, 0).T])
        return self._view(pairs, centre, positions, np.concatenate([self._background, active]), self._kinds)

    def where_active(self, pairs: MetricPairs, centre: np.ndarray, active: np.ndarray) -> View:
        x = self._tokens.x.take(active, 0)
        positions = _with_factors(pairs.values, pairs.vectors) @ x.T
        return self._view(pairs, centre, positions, active, Kinds.of(self._tokens.window[active, BEFORE], x))

    def _view(
        self, pairs: MetricPairs, centre: np.ndarray, positions: np.ndarray, among: np.ndarray, kinds: Kinds
    ) -> View:
        readers = _with_factors(pairs.values, pairs.vectors)
        exists = np.any(readers[:, None, None], axis=-1)
        positions -= (readers @ centre)[:, None].astype(positions.dtype)

        kind, offsets = _farthest(readers @ kinds.offsets.T, _TOKENS)
        tokens = np.where(_is_outward(offsets), np.append(kinds.tokens, NO_TOKEN)[kind], NO_TOKEN)

        place, found = _farthest(positions, _CANDIDATES)
        passages = np.where(exists, np.append(among, NOTHING)[place], NOTHING)
        passages, found = self._distinct(passages, found)

        nearest, cosines = _farthest(_unit(_with_factors(pairs.values, pairs.duals)) @ self._units.T, _INPUTS)
        inputs = np.where(_is_outward(cosines), np.append(self._alive, NOTHING)[nearest], NOTHING)
        return View(
            values=padded(pairs.values, EIGENVALUES, np.nan, np.float32),
            product=_opposite_pair(pairs.values),
            tokens=tokens.astype(np.int32),
            passages=passages.astype(np.int32),
            positions=found,
            inputs=inputs.astype(np.int32),
            cosines=cosines,
        )

    def _distinct(self, passages: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first few that do not repeat the last words of an earlier one."""
        words = self._tokens.window[passages, BEFORE - 3 : BEFORE + 1]
        repeats = np.tril((words[..., None, :] == words[..., None, :, :]).all(-1), -1).any(-1)
        first = np.argsort(repeats, axis=-1, kind="stable")[..., :_PASSAGES]
        passages = np.where(repeats, NOTHING, passages)
        return np.take_along_axis(passages, first, -1), np.take_along_axis(positions, first, -1)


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
