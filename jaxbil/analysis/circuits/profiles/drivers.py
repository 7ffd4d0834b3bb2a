"""The pairs of input features that contribute most to an output on real text."""

from typing import NamedTuple

import numpy as np

from jaxbil.analysis.circuits.input_terms import Codes, InputTerms, Terms
from jaxbil.analysis.circuits.moments import pearson
from jaxbil.analysis.circuits.profiles.firings import NOTHING, padded
from jaxbil.analysis.circuits.profiles.sample import Tokens
from jaxbil.analysis.circuits.profiles.split import Split
from jaxbil.analysis.circuits.quadratic import Quadratic
from jaxbil.analysis.circuits.site import Site

LISTED = 20
_CHOOSING_TOKENS = 256


class Drivers(NamedTuple):
    """Of one output, or of several along a first axis. The pairs descend in the size of their contribution.

    Attributes:
        first, second: the input features, as in `Terms`.
        contribution: each pair's mean term on the scoring tokens.
        presence: the share of those tokens on which both features are active.
        rise: how far the output's mean lies above its resting value there. All terms and the SAE's error add up to it.
        r: Pearson's r between the output and the sum of the listed terms.
    """

    first: np.ndarray
    second: np.ndarray
    contribution: np.ndarray
    presence: np.ndarray
    rise: np.ndarray
    r: np.ndarray

    @property
    def covered(self) -> np.ndarray:
        return share(self.contribution.sum(-1), self.rise)


class DriverFinder:
    def __init__(self, site: Site, tokens: Tokens) -> None:
        self._terms = InputTerms(site)
        self._tokens = tokens
        self._codes = Codes.of(tokens.inputs, len(tokens))

    def __call__(self, quadratic: Quadratic, split: Split) -> Drivers:
        choosing = split.choosing[:_CHOOSING_TOKENS]
        first, second, table = self._terms(quadratic, *self._on(choosing)).by_pair()
        best = np.argsort(-np.abs(table.sum(0)), kind="stable")[:LISTED]
        terms = self.listed(quadratic, split, (first[best], second[best]))

        count = max(1, len(split.scoring))
        contribution = terms.values.sum(0) / count
        order = np.argsort(-np.abs(contribution), kind="stable")
        predicted = terms.values.sum(1) + terms.resting
        return Drivers(
            first=padded(first[best][order], LISTED, NOTHING, np.int32),
            second=padded(second[best][order], LISTED, NOTHING, np.int32),
            contribution=padded(contribution[order], LISTED, 0, np.float32),
            presence=padded(np.count_nonzero(terms.values, 0)[order] / count, LISTED, 0, np.float32),
            rise=np.asarray(np.sum(split.true_scoring - terms.resting) / count, np.float32),
            r=np.asarray(pearson(split.true_scoring, predicted[:, None])[0] if split.is_held_out else np.nan),
        )

    def listed(self, quadratic: Quadratic, split: Split, pairs: tuple[np.ndarray, np.ndarray]) -> Terms:
        """The terms of these pairs on the scoring tokens."""
        return self._terms.listed(quadratic, *self._on(split.scoring), pairs)

    def _on(self, tokens: np.ndarray) -> tuple[Codes, np.ndarray, np.ndarray]:
        return self._codes.only(tokens), self._tokens.input_scale[tokens], self._tokens.scale[tokens]


def share(contribution: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """NaN for an output that is no higher on its active tokens than at rest."""
    return contribution / np.where(rise > 0, rise, np.nan)
