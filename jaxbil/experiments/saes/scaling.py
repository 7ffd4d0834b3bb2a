"""Activations brought to a mean of 0 and a variance of 1, in a way that a few huge tokens cannot upset."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Self

import numpy as np

from jaxbil.errors import DataError
from jaxbil.experiments.saes.weights import POINTS

_log = logging.getLogger(__name__)

_FARTHEST = 10  # times the median distance from the median token
_ROUNDING = 1e-5  # of a token's length: a smaller spread is noise


@dataclasses.dataclass(frozen=True)
class Scaling:
    """A token beyond `radius` of the `median` is first pulled in to that distance, so that it cannot rule the loss.

    Each field has the points as its first axis. Shards are [tokens, points, width].
    """

    median: np.ndarray
    radius: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, shard: np.ndarray) -> Self:
        median = np.median(shard, 0)
        spread = np.median(_lengths(shard - median), 0)
        for point, is_constant in zip(POINTS, spread <= _ROUNDING * _lengths(median), strict=True):
            if is_constant:
                raise DataError(
                    f"{point} is the same on most tokens, so an SAE has nothing to learn. "
                    "Give more varied text, or choose another layer."
                )
        radius = _FARTHEST * spread
        pulled = _pulled_in(shard, median, radius)
        mean = pulled.mean(0, dtype=np.float64).astype(np.float32)
        pulled -= mean
        return cls(median, radius, mean, np.sqrt(np.mean(_lengths(pulled) ** 2, 0) / shard.shape[-1]))

    def __call__(self, shard: np.ndarray) -> np.ndarray:
        unit = _pulled_in(shard, self.median, self.radius)
        unit -= self.mean
        unit /= self.scale[:, None]
        return unit

    def warn_of_huge_tokens(self, shards: Iterable[np.ndarray]) -> None:
        """They would rule any error that is measured over the whole text, though they do not rule the training."""
        huge_tokens = np.zeros(len(POINTS), int)
        huge_variance = np.zeros(len(POINTS))
        variance = np.zeros(len(POINTS))
        for shard in shards:
            distances = _lengths(shard - self.median)
            is_huge = distances > self.radius
            huge_tokens += is_huge.sum(0)
            huge_variance += np.sum(distances**2 * is_huge, 0)
            variance += np.sum(distances**2, 0)
        for point, count, share in zip(POINTS, huge_tokens, huge_variance / variance, strict=True):
            if share > 0.1:
                _log.warning(
                    f"{count:,} huge tokens hold {share:.0%} of the variance of {point}. Its SAE trains on them "
                    f"shrunk to {_FARTHEST} times the usual size, and may rebuild them badly. "
                    "If they matter, choose another layer or other text."
                )


def _pulled_in(shard: np.ndarray, median: np.ndarray, radius: np.ndarray) -> np.ndarray:
    offsets = shard - median
    offsets *= (radius / np.maximum(_lengths(offsets), radius))[..., None]
    offsets += median
    return offsets


def _lengths(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...w,...w->...", x, x, dtype=np.float64))
