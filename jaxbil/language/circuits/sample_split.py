"""A feature's sampled tokens, in two halves from different documents."""

from typing import NamedTuple, Self

import numpy as np

from jaxbil.language.circuits.moments import FEWEST_TOKENS


class Split(NamedTuple):
    """Numbers of the sample's tokens, and the real output on them.

    A feature with too few tokens in a half has all of them in both. It is described, but gets no score.
    """

    choosing: np.ndarray
    scoring: np.ndarray
    true_choosing: np.ndarray
    true_scoring: np.ndarray
    is_held_out: bool

    @classmethod
    def of(cls, tokens: np.ndarray, true: np.ndarray, held_out: np.ndarray) -> Self:
        """`held_out` has a flag for each of the `tokens`."""
        if min(held_out.sum(), (~held_out).sum()) < FEWEST_TOKENS:
            return cls(tokens, tokens, true, true, False)
        return cls(tokens[~held_out], tokens[held_out], true[~held_out], true[held_out], True)
