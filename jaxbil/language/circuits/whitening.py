"""The moments of the MLP's input, and the basis in which it varies alike in every direction."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array
from scipy import linalg

from jaxbil.runtime import devices
from jaxbil.tensor.arrays import einsum

_PRIOR_TOKENS = 20  # the moments of all tokens count as this many, so that a rare feature has a metric too
_FLOOR = 1e-6  # of the mean square, in every direction: a LayerNorm leaves one direction empty


class InputMoments(NamedTuple):
    """Of the input on that many `tokens`, in float64."""

    tokens: float
    mean: np.ndarray
    second: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> Self:
        x = x.astype(np.float64)
        count = max(1, len(x))
        return cls(len(x), x.sum(0) / count, x.T @ x / count)

    def merged(self, other: "InputMoments") -> "InputMoments":
        count = self.tokens + other.tokens
        share = other.tokens / max(1, count)
        mean = (1 - share) * self.mean + share * other.mean
        return InputMoments(count, mean, (1 - share) * self.second + share * other.second)

    def shrunk_towards(self, everywhere: "InputMoments") -> "InputMoments":
        return self.merged(everywhere._replace(tokens=_PRIOR_TOKENS))

    def about(self, centre: np.ndarray) -> np.ndarray:
        """The second moment of `x - centre`, which is positive definite."""
        shift = self.mean - centre
        metric = self.second - np.outer(self.mean, self.mean) + np.outer(shift, shift)
        return metric + _FLOOR * (self.second.diagonal().mean() or 1) * np.eye(len(metric))


class Whitening:
    """The inputs `x` as `white`, with mean zero and unit covariance: `x = mean + root @ white`."""

    def __init__(self, x: np.ndarray) -> None:
        moments = InputMoments.of(x)
        self.root = np.linalg.cholesky(moments.about(moments.mean))
        self._inverse = linalg.solve_triangular(self.root, np.eye(len(self.root)), lower=True)
        self.white = devices.split((x - moments.mean.astype(x.dtype)) @ self._inverse.T.astype(x.dtype))

    def rows(self, vectors: np.ndarray) -> np.ndarray:
        """Those that read from `white` what the `vectors` read from x."""
        return (vectors @ self.root).astype(self.white.dtype)

    def terms(self, vectors: np.ndarray) -> tuple[Array, np.ndarray, np.ndarray]:
        """The terms of these pairs, [pairs, tokens], with their slopes and means as in `Views`."""
        terms, slopes, means = square_terms(self.rows(vectors), self.white)
        return terms, np.asarray(slopes) @ self._inverse, np.asarray(means)


@jax.jit
def square_terms(rows: Array, white: Array) -> tuple[Array, Array, Array]:
    """Each row's square less its best linear map, with that map's slopes and means."""
    squares = einsum("ki,ti->kt", rows, white) ** 2
    means = squares.mean(1)
    slopes = einsum("kt,ti->ki", squares - means[:, None], white) / len(white)
    return squares - means[:, None] - einsum("ki,ti->kt", slopes, white), slopes, means
