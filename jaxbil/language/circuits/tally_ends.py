"""Which tokens and contexts lie at both ends of a direction's output, its linear part and its eigenvectors."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd

from jaxbil.language.circuits.dictionaries import Reading
from jaxbil.language.circuits.dictionaries_active import everywhere
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.tally_examples import Contexts
from jaxbil.language.text.tokens import Batch
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.spectrum import Spectrum

MOST_OUTPUTS = 16
MOST_EIGENVECTORS = 4
FIRST_EIGENVECTOR = 2  # among an output's signals, after its real value and its linear part
ENDS = ("high", "low")
_TOKENS = 10
_CONTEXTS = 32  # many, since documents that begin alike give the same ones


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
        contexts = Contexts.empty(shape[0] * shape[1] * len(ENDS), _CONTEXTS)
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
