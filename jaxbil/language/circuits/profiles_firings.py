"""A feature's active tokens: its histogram, its contexts by quantile, and the tokens that it usually fires on."""

from typing import NamedTuple

import numpy as np

from jaxbil.language.circuits.dictionaries_active import Active
from jaxbil.language.circuits.sample import Sample, by_feature_and_lot
from jaxbil.language.circuits.tally_examples import BEFORE, NO_TOKEN

NOTHING = -1  # in an empty place of a list of passages or features
QUANTILES = (0.9, 0.75, 0.5, 0.25, 0.1)
BINS = 24
_PER_QUANTILE = 2
_TOKENS = 8


class Firings:
    """For each feature of one side, a uniform sample of its active tokens, in random order."""

    def __init__(self, sample: Sample, pairs: Active, limits: np.ndarray) -> None:
        lots = sample.tokens.lot
        uniform = np.flatnonzero(lots[pairs.token] <= np.maximum(limits, sample.limits.background)[pairs.feature])
        self._order = uniform[by_feature_and_lot(pairs.only(uniform), np.argsort(lots))]
        self._starts = np.searchsorted(pairs.feature[self._order], np.arange(len(limits) + 1))

    def __getitem__(self, feature: int) -> np.ndarray:
        """Its places among the pairs."""
        return self._order[self._starts[feature] : self._starts[feature + 1]]


class Commonest(NamedTuple):
    """The commonest `tokens`, and the `shares` of the firings that they have."""

    tokens: np.ndarray
    shares: np.ndarray


class Activity(NamedTuple):
    """Of one feature, or of several along a first axis.

    Attributes:
        histogram: the sampled firings in equal bins over the `span`.
        passages, values: [quantiles, examples], tokens of the sample and the feature's activation on them.
        fires_on, fires_after: the active tokens, and the tokens just before them.
    """

    histogram: np.ndarray
    span: np.ndarray
    passages: np.ndarray
    values: np.ndarray
    fires_on: Commonest
    fires_after: Commonest


def activity(pairs: Active, strong: np.ndarray, windows: np.ndarray) -> Activity:
    """`pairs` are one feature's firings, and its label comes from the `strong` tokens among them."""
    span = np.array([pairs.value.min(initial=0), pairs.value.max(initial=0)], np.float32)
    histogram = np.histogram(pairs.value, BINS, (span[0], span[1]))[0].astype(np.int32)

    by_value = np.argsort(pairs.value, kind="stable")
    places = (np.array(QUANTILES)[:, None] * len(by_value)).astype(int) - np.arange(_PER_QUANTILE)
    shown = np.zeros(places.size, bool)
    shown[np.unique(places, return_index=True)[1]] = True  # a rare feature shows each firing once
    shown = shown.reshape(places.shape) & (places >= 0) & (places < len(by_value))
    passages = np.full(places.shape, NOTHING, np.int32)
    values = np.zeros(places.shape, np.float32)
    passages[shown] = pairs.token[by_value[places[shown]]]
    values[shown] = pairs.value[by_value[places[shown]]]

    fires_on = _commonest(windows[strong, BEFORE])
    return Activity(histogram, span, passages, values, fires_on, _commonest(windows[strong, BEFORE - 1]))


def padded(values: np.ndarray, length: int, fill: float, dtype: type) -> np.ndarray:
    """The first values, and `fill` where they run out."""
    result: np.ndarray = np.full((length, *values.shape[1:]), fill, dtype)
    result[: len(values)] = values[:length]
    return result


def _commonest(tokens: np.ndarray) -> Commonest:
    kinds, counts = np.unique(tokens[tokens != NO_TOKEN], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    shares = counts[order] / max(1, len(tokens))
    return Commonest(padded(kinds[order], _TOKENS, NO_TOKEN, np.int32), padded(shares, _TOKENS, 0, np.float32))
