"""The input features, and the pairs of them, that contribute most to an output on real text."""

from typing import NamedTuple

import numpy as np

from jaxbil.language.circuits.input_terms import Codes, InputTerms, Pairs
from jaxbil.language.circuits.profiles_firings import NOTHING, padded
from jaxbil.language.circuits.sample import Tokens
from jaxbil.language.circuits.sample_split import Split
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.site_quadratic import Quadratic

INPUTS = 15
PAIRS = 30
_TOKENS_FOR_PAIRS = 256


class Drivers(NamedTuple):
    """Of one output, or of several along a first axis. All are means over the scoring tokens, largest first.

    Attributes:
        inputs, input_terms: the input features, and what each contributes with all of its partners.
        first, second, pair_terms: the pairs, and what each contributes.
        presence: the share of the tokens on which both features of a pair are active.
        rise: how far the output lies above its resting value. All terms and the SAE's error add up to it.
    """

    inputs: np.ndarray
    input_terms: np.ndarray
    first: np.ndarray
    second: np.ndarray
    pair_terms: np.ndarray
    presence: np.ndarray
    rise: np.ndarray
    is_held_out: np.ndarray


class DriverFinder:
    def __init__(self, site: Site, tokens: Tokens) -> None:
        self._terms = InputTerms(site)
        self._codes = Codes.of(tokens.inputs, tokens.input_scale, tokens.input_shift, tokens.scale)

    def __call__(self, quadratic: Quadratic, split: Split) -> Drivers:
        scoring = self._codes.only(split.scoring)
        count = max(1, len(split.scoring))

        inputs = _largest(self._terms.by_input(quadratic, self._codes.only(split.choosing)), INPUTS)
        input_terms = self._terms.of_inputs(quadratic, scoring, inputs) / count
        input_order = np.argsort(-np.abs(input_terms), kind="stable")

        pairs, sums = self._terms.by_pair(quadratic, self._codes.only(split.choosing[:_TOKENS_FOR_PAIRS]))
        best = _largest(sums, PAIRS)
        pairs = Pairs(pairs.first[best], pairs.second[best])
        terms = self._terms.of_pairs(quadratic, scoring, pairs)
        pair_order = np.argsort(-np.abs(terms.sum(0)), kind="stable")
        terms = terms[:, pair_order]

        return Drivers(
            inputs=padded(inputs[input_order], INPUTS, NOTHING, np.int32),
            input_terms=padded(input_terms[input_order], INPUTS, 0, np.float32),
            first=padded(pairs.first[pair_order], PAIRS, NOTHING, np.int32),
            second=padded(pairs.second[pair_order], PAIRS, NOTHING, np.int32),
            pair_terms=padded(terms.sum(0) / count, PAIRS, 0, np.float32),
            presence=padded(np.count_nonzero(terms, 0) / count, PAIRS, 0, np.float32),
            rise=np.asarray(self._total_rise(quadratic, scoring, split) / count, np.float32),
            is_held_out=np.asarray(split.is_held_out),
        )

    def covered_by(self, quadratic: Quadratic, split: Split, inputs: np.ndarray) -> float:
        scoring = self._codes.only(split.scoring)
        terms = self._terms.of_inputs(quadratic, scoring, inputs)
        return float(share(terms.sum(), self._total_rise(quadratic, scoring, split)))

    def _total_rise(self, quadratic: Quadratic, scoring: Codes, split: Split) -> np.ndarray:
        return np.sum(split.true_scoring - self._terms.resting(quadratic, scoring))


def share(contribution: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """NaN for an output that is no higher on its active tokens than at rest."""
    return contribution / np.where(rise > 0, rise, np.nan)


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the largest in size, without zeros, in no order."""
    places = np.flatnonzero(values)
    return places if len(places) <= count else places[np.argpartition(-np.abs(values[places]), count)[:count]]
