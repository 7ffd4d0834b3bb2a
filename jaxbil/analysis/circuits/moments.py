"""Pearson correlations for many features, from a stream."""

import numpy as np

FEWEST_TOKENS = 5


class Moments:
    """Per feature, centred sums for a true value and several predictions of it, merged as by Chan et al.

    Raw sums of squares would lose a feature whose mean is large beside its spread.
    """

    def __init__(self, features: int, predictions: int) -> None:
        self.count = np.zeros(features, np.int64)
        self.mean, self.squares, self.cross = np.zeros((3, features, 1 + predictions))

    def add(self, feature: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> None:
        """`feature` is sorted, and `predicted` is [pairs, predictions]."""
        seen, starts, counts = np.unique(feature, return_index=True, return_counts=True)
        if not len(seen):
            return
        values = np.column_stack([true, predicted]).astype(np.float64)
        mean = np.add.reduceat(values, starts) / counts[:, None]
        values -= mean.repeat(counts, 0)
        step, share = mean - self.mean[seen], (counts / (self.count[seen] + counts))[:, None]
        between = step * share * self.count[seen, None]
        self.squares[seen] += np.add.reduceat(values**2, starts) + between * step
        self.cross[seen] += np.add.reduceat(values * values[:, :1], starts) + between * step[:, :1]
        self.mean[seen] += step * share
        self.count[seen] += counts

    def correlations(self) -> np.ndarray:
        """[features, predictions]. NaN with too few tokens, or where a side varies only by float32's rounding."""
        varies = (self.squares > 1e-11 * self.count[:, None] * self.mean**2) & (self.count[:, None] >= FEWEST_TOKENS)
        spread = np.sqrt(np.where(varies, self.squares, np.nan))
        return np.clip(self.cross / spread / spread[:, :1], -1, 1)[:, 1:]

    def unexplained(self) -> np.ndarray:
        """Per prediction: its squared error over all pairs, as a share of the variance within features."""
        offsets = self.count[:, None] * (self.mean - self.mean[:, :1]) ** 2
        errors = (self.squares + self.squares[:, :1] - 2 * self.cross + offsets).sum(0)[1:]
        return errors / (self.squares[:, 0].sum() or np.nan)
