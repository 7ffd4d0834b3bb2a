"""Pearson correlations for many features, from a stream."""

import dataclasses
from typing import Self

import numpy as np

FEWEST_TOKENS = 5


@dataclasses.dataclass(frozen=True)
class Moments:
    """Per feature, centred sums for a true value and several predictions of it, merged as by Chan et al.

    Raw sums of squares would lose a feature whose mean is large beside its spread.
    All but `count` are [features, 1 + predictions], with the true value first.
    """

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    cross: np.ndarray

    @classmethod
    def empty(cls, features: int, predictions: int) -> Self:
        shape = (features, 1 + predictions)
        return cls(np.zeros(features, np.int64), np.zeros(shape), np.zeros(shape), np.zeros(shape))

    def add(self, feature: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> None:
        """`feature` is sorted, and `predicted` is [pairs, predictions]."""
        if not len(feature):
            return
        starts = np.flatnonzero(np.diff(feature, prepend=-1))
        seen, counts = feature[starts], np.diff(starts, append=len(feature))
        values = np.column_stack([true, predicted]).astype(np.float64)
        mean = np.add.reduceat(values, starts) / counts[:, None]
        values -= mean.repeat(counts, 0)
        squares = np.add.reduceat(values**2, starts)
        cross = np.add.reduceat(values * values[:, :1], starts)
        self._join(seen, Moments(counts, mean, squares, cross))

    def merge(self, other: "Moments") -> None:
        """Add all that `other` has seen of the same features."""
        seen = np.flatnonzero(other.count)
        self._join(seen, Moments(*(array[seen] for array in vars(other).values())))

    def _join(self, seen: np.ndarray, new: "Moments") -> None:
        """`new` has a row for each feature in `seen`."""
        shift = new.mean - self.mean[seen]
        new_share = (new.count / (self.count[seen] + new.count))[:, None]
        between = shift * new_share * self.count[seen, None]
        self.squares[seen] += new.squares + between * shift
        self.cross[seen] += new.cross + between * shift[:, :1]
        self.mean[seen] += shift * new_share
        self.count[seen] += new.count

    def correlations(self) -> np.ndarray:
        """[features, predictions]. NaN with too few tokens, or where a side varies only by float32's rounding."""
        count = self.count[:, None]
        varies = self.squares > 1e-11 * count * self.mean**2
        spread = np.sqrt(np.where(varies & (count >= FEWEST_TOKENS), self.squares, np.nan))
        return np.clip(self.cross / spread / spread[:, :1], -1, 1)[:, 1:]

    def unexplained(self) -> np.ndarray:
        """Per prediction: its squared error over all pairs, as a share of the variance within features."""
        offsets = self.count[:, None] * (self.mean - self.mean[:, :1]) ** 2
        errors = (self.squares + self.squares[:, :1] - 2 * self.cross + offsets).sum(0)[1:]
        return errors / (self.squares[:, 0].sum() or np.nan)


def pearson(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The r of one feature with each column of `predicted`."""
    moments = Moments.empty(1, predicted.shape[1])
    moments.add(np.zeros(len(true), int), true, predicted)
    return moments.correlations()[0]
