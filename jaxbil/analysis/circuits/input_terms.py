"""An output, on each token, as a sum over the active input features and their pairs."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxbil.analysis.circuits.active import Active
from jaxbil.analysis.circuits.dictionaries import resting_input
from jaxbil.analysis.circuits.quadratic import Quadratic
from jaxbil.analysis.circuits.site import Site

ALONE = -1  # as the second of a pair: the first feature's term with the SAE's bias and with the linear part
_MOST_ACTIVE = 64  # input features on one token; the pairs of weaker ones are not listed


class Codes(NamedTuple):
    """[tokens, slots]: each token's input `features` in ascending order, and their `values`. Empty slots hold zero."""

    features: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, pairs: Active, tokens: int) -> "Codes":
        pairs = pairs.only(np.lexsort((-pairs.value, pairs.token)))
        slot = np.arange(len(pairs.token)) - np.searchsorted(pairs.token, pairs.token)
        slots = min(_MOST_ACTIVE, slot.max(initial=0) + 1)
        fits = slot < slots
        features = np.zeros((tokens, slots), np.int32)
        values = np.zeros((tokens, slots), np.float32)
        features[pairs.token[fits], slot[fits]] = pairs.feature[fits]
        values[pairs.token[fits], slot[fits]] = pairs.value[fits]
        order = np.argsort(features, axis=1)
        return cls(np.take_along_axis(features, order, 1), np.take_along_axis(values, order, 1))

    def only(self, tokens: np.ndarray) -> "Codes":
        return Codes(self.features[tokens], self.values[tokens])


class Terms(NamedTuple):
    """`values` [tokens, terms] belong to the input features `first` and `second`, where `first <= second`.

    `resting` [tokens] is the output when no input feature is active. All add up to the output on the rebuilt input.
    """

    first: np.ndarray
    second: np.ndarray
    values: np.ndarray
    resting: np.ndarray

    def by_pair(self) -> tuple[np.ndarray, np.ndarray, sparse.csc_array]:
        """The distinct pairs as first and second features, and their terms as [tokens, pairs]."""
        token, term = np.nonzero(self.values)
        keys = (self.first[token, term].astype(np.int64) << 32) + (self.second[token, term] - ALONE)
        keys, pair = np.unique(keys, return_inverse=True)
        table = sparse.csc_array((self.values[token, term], (token, pair)), shape=(len(self.values), len(keys)))
        return keys >> 32, (keys & 0xFFFFFFFF) + ALONE, table


class InputTerms:
    """For a site with an input SAE."""

    def __init__(self, site: Site) -> None:
        assert site.inputs is not None
        self.decoder = site.input_decoder
        self._bias, self._shift = resting_input(site.inputs, site.block)

    def __call__(self, quadratic: Quadratic, codes: Codes, input_scale: np.ndarray, scale: np.ndarray) -> Terms:
        """The work grows with the tokens and the slots, and not with the size of the dictionary."""
        used, place = np.unique(codes.features, return_inverse=True)
        mapped = (self.decoder[used] @ quadratic.matrix)[place.reshape(codes.features.shape)]
        rows = self.decoder[codes.features]
        sizes = codes.values * input_scale[:, None]
        rest = self._rest(input_scale)

        one, other = np.triu_indices(sizes.shape[1])
        interactions = (mapped @ rows.mT)[:, one, other]
        pairs = sizes[:, one] * sizes[:, other] * interactions * np.where(one == other, 1, 2).astype(sizes.dtype)
        singles = sizes * (rows @ quadratic.gradient(rest)[..., None])[..., 0]
        return Terms(
            first=np.hstack([codes.features[:, one], codes.features]),
            second=np.hstack([codes.features[:, other], np.full_like(codes.features, ALONE)]),
            values=scale[:, None] * np.hstack([pairs, singles]),
            resting=quadratic.output(quadratic(rest), scale),
        )

    def listed(
        self,
        quadratic: Quadratic,
        codes: Codes,
        input_scale: np.ndarray,
        scale: np.ndarray,
        pairs: tuple[np.ndarray, np.ndarray],
    ) -> Terms:
        """The terms of these pairs alone."""
        first, second = pairs
        alone = second == ALONE
        rest = self._rest(input_scale)

        def sizes(features: np.ndarray) -> np.ndarray:
            is_it = codes.features[:, None] == features[:, None]
            return np.einsum("tps,ts->tp", is_it, codes.values) * input_scale[:, None]

        rows = self.decoder[first]
        interactions = np.sum((rows @ quadratic.matrix) * self.decoder[second], 1) * np.where(first == second, 1, 2)
        partners = np.where(alone, quadratic.gradient(rest) @ rows.T, sizes(second) * interactions)
        values = scale[:, None] * sizes(first) * partners
        shaped = (np.broadcast_to(side, values.shape) for side in pairs)
        return Terms(next(shaped), next(shaped), values, quadratic.output(quadratic(rest), scale))

    def _rest(self, input_scale: np.ndarray) -> np.ndarray:
        """[tokens, width]: the MLP's input without any input feature."""
        return input_scale[:, None] * self._bias + self._shift
