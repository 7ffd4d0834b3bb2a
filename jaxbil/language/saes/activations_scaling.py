"""Activations brought to a mean of 0 and a variance of 1."""

import dataclasses
from typing import Self

import numpy as np

from jaxbil.errors import DataError
from jaxbil.language.saes.task_weights import POINTS

_ROUNDING = 1e-5  # of a token's length: a smaller spread is noise


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Each field has the points as its first axis. Shards are [tokens, points, width]."""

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
        mean = shard.mean(0, dtype=np.float64).astype(np.float32)
        return cls(mean, np.sqrt(np.mean(_lengths(shard - mean) ** 2, 0) / shard.shape[-1]))

    def __call__(self, shard: np.ndarray) -> np.ndarray:
        unit = shard - self.mean
        unit /= self.scale[:, None]
        return unit


def _lengths(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...w,...w->...", x, x, dtype=np.float64))
