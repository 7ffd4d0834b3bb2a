"""A feature's own metric: the moments of the MLP's input on the tokens where that feature is active."""

from typing import NamedTuple, Self

import numpy as np

from jaxbil.analysis.circuits.site import Site

_PRIOR_TOKENS = 20  # the moments of all tokens count as this many, so that a rare feature has a metric too
_FLOOR = 1e-6  # of the mean square, in every direction: a LayerNorm leaves one direction empty


class InputMoments(NamedTuple):
    """Of `count` inputs, in float64."""

    count: float
    mean: np.ndarray
    second: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> Self:
        x = x.astype(np.float64)
        count = max(1, len(x))
        return cls(len(x), x.sum(0) / count, x.T @ x / count)

    def merged(self, other: "InputMoments") -> "InputMoments":
        count = self.count + other.count
        share = other.count / max(1, count)
        mean = (1 - share) * self.mean + share * other.mean
        return InputMoments(count, mean, (1 - share) * self.second + share * other.second)

    def shrunk_towards(self, everywhere: "InputMoments") -> "InputMoments":
        return self.merged(everywhere._replace(count=_PRIOR_TOKENS))

    def about(self, centre: np.ndarray) -> np.ndarray:
        """The second moment of `x - centre`, which is positive definite."""
        shift = self.mean - centre
        metric = self.second - np.outer(self.mean, self.mean) + np.outer(shift, shift)
        return metric + _FLOOR * (self.second.diagonal().mean() or 1) * np.eye(len(metric))


def is_centred(site: Site) -> bool:
    """A pure quadratic form stays pure. Any other needs a linear term anyway, and takes its tangent at the mean."""
    return site.form.linear is not None


def own_centre(site: Site, moments: InputMoments) -> np.ndarray:
    """The input about which the eigenpairs are taken."""
    return moments.mean if is_centred(site) else np.zeros_like(moments.mean)
