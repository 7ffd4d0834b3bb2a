"""An output, on each token, as a sum over the active input features and their pairs."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxbil.language.circuits.dictionaries import Active, resting_input
from jaxbil.language.circuits.site import Quadratic, Site

ALONE = -1  # as the second of a pair: the first feature's term with the SAE's bias and with the linear part
_MOST_ACTIVE = 64  # input features on one token; the pairs of weaker ones are not listed


class Codes(NamedTuple):
    """Some tokens, as the input SAE describes them.

    Attributes:
        features: [tokens, slots], each token's input features in ascending order.
        sizes: their activations, times what a norm multiplies them by. An empty slot holds zero.
        rest: [tokens, 3], the factors of the parts of the `resting_input`.
        scale: what a norm multiplies the output by.
    """

    features: np.ndarray
    sizes: np.ndarray
    rest: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(
        cls,
        pairs: Active,
        input_scale: np.ndarray,
        input_shift: np.ndarray,
        scale: np.ndarray,
        most: int = _MOST_ACTIVE,
    ) -> "Codes":
        """With the `most` strongest features of each token."""
        counts = np.bincount(pairs.token, minlength=len(scale))
        slots = min(most, counts.max(initial=1))
        all_fit = slots == counts.max(initial=1)
        pairs = pairs.only(np.lexsort((pairs.token,) if all_fit else (-pairs.value, pairs.token)))
        slot = np.arange(len(pairs.token)) - (np.cumsum(counts) - counts).repeat(counts)
        fits = slot < slots
        features = np.zeros((len(scale), slots), np.int32)
        values = np.zeros((len(scale), slots), np.float32)
        features[pairs.token[fits], slot[fits]] = pairs.feature[fits]
        values[pairs.token[fits], slot[fits]] = pairs.value[fits]
        order = np.argsort(features, axis=1)
        sizes = np.take_along_axis(values, order, 1) * input_scale[:, None]
        rest = np.column_stack([input_scale, input_shift, np.ones_like(input_scale)])
        return cls(np.take_along_axis(features, order, 1), sizes, rest, scale)

    def only(self, tokens: np.ndarray) -> "Codes":
        return Codes(*(array.take(tokens, 0) for array in self))

    def matrix(self, inputs: int) -> sparse.csr_array:
        """The sizes as [tokens, inputs]."""
        tokens, slots = self.features.shape
        starts = np.arange(tokens + 1, dtype=np.int32) * slots
        return sparse.csr_array((self.sizes.ravel(), self.features.ravel(), starts), shape=(tokens, inputs))


def one_a_row(values: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    """A matrix with a row for each of the `values`."""
    starts = np.arange(values.size + 1, dtype=np.int32)
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), shape=(values.size, width))


class InputPairs(NamedTuple):
    """Of input features, with `first <= second` unless the second is `ALONE`."""

    first: np.ndarray
    second: np.ndarray


class InputTerms:
    """For a site with an input SAE. The work grows with the tokens, and not with the size of the dictionary.

    On the input that the SAE rebuilds, the output is its `resting` value plus the terms of all pairs.
    """

    def __init__(self, site: Site) -> None:
        assert site.inputs is not None
        self._decoder = site.input_decoder
        self._rest = resting_input(site.inputs, site.block)

    def resting(self, quadratic: Quadratic, codes: Codes) -> np.ndarray:
        """[tokens]: the output if no input feature were active."""
        square = self._rest @ quadratic.matrix @ self._rest.T
        unscaled = np.sum((codes.rest @ square + self._rest @ quadratic.linear) * codes.rest, 1) + quadratic.constant
        return quadratic.output(unscaled, codes.scale)

    def total(self, quadratic: Quadratic, codes: Codes) -> np.ndarray:
        """[tokens]: the sum of all pairs' terms."""
        moved = codes.matrix(len(self._decoder)) @ self._decoder
        return codes.scale * np.vecdot(moved @ quadratic.matrix + codes.rest @ self._slopes_at_rest(quadratic), moved)

    def all_pairs(self, quadratic: Quadratic, codes: Codes) -> tuple[InputPairs, np.ndarray]:
        """Each token's pairs and their terms, as [tokens, pairs]. A pair with an empty slot has a term of zero."""
        decoder, _, codes_of_used = self._among_used(codes)
        mapped = (decoder @ quadratic.matrix).take(codes_of_used.features, 0)
        rows = decoder.take(codes_of_used.features, 0)
        sizes = codes.sizes
        one, other = np.triu_indices(sizes.shape[1])
        products = (mapped @ rows.mT).reshape(len(rows), sizes.shape[1] ** 2).take(one * sizes.shape[1] + other, 1)
        interactions = products * (1 + (one != other)).astype(sizes.dtype)
        alone = np.vecdot(rows, (codes.rest @ self._slopes_at_rest(quadratic))[:, None])
        terms = np.hstack([sizes.take(one, 1) * sizes.take(other, 1) * interactions, sizes * alone])
        terms *= codes.scale[:, None]

        first = np.hstack([codes.features.take(one, 1), codes.features])
        second = np.hstack([codes.features.take(other, 1), np.full_like(codes.features, ALONE)])
        return InputPairs(first, second), terms

    def by_pair(self, quadratic: Quadratic, codes: Codes) -> tuple[InputPairs, np.ndarray]:
        """The pairs that occur, each with its terms summed over the tokens."""
        pairs, terms = self.all_pairs(quadratic, codes)
        kinds = len(self._decoder) - ALONE
        # A product adds up the repeats of a pair without sorting them.
        firsts = one_a_row(np.ones_like(terms), pairs.first, kinds)
        sums = (firsts.T @ one_a_row(terms, pairs.second - ALONE, kinds)).tocoo()
        return InputPairs(sums.row, sums.col + ALONE), sums.data

    def of_pairs(self, quadratic: Quadratic, codes: Codes, pairs: InputPairs) -> np.ndarray:
        """[tokens, pairs]: the terms of these pairs."""
        sizes = codes.matrix(len(self._decoder))[:, np.concatenate([pairs.first, pairs.second.clip(0)])].toarray()
        first_sizes, second_sizes = np.hsplit(sizes, 2)
        rows = self._decoder[pairs.first]
        interactions = np.sum((rows @ quadratic.matrix) * self._decoder[pairs.second], 1)
        interactions *= 1 + (pairs.first != pairs.second)
        alone = codes.rest @ (self._slopes_at_rest(quadratic) @ rows.T)
        return codes.scale[:, None] * first_sizes * np.where(pairs.second == ALONE, alone, second_sizes * interactions)

    def by_input(self, quadratic: Quadratic, codes: Codes) -> np.ndarray:
        """[inputs]: each input feature's terms, summed over the tokens. Two features share their pair's term evenly."""
        decoder, used, codes = self._among_used(codes)
        sizes = codes.matrix(len(used))
        partners = (sizes @ decoder) @ quadratic.matrix + codes.rest @ self._slopes_at_rest(quadratic)
        sums = np.zeros(len(self._decoder), partners.dtype)
        sums[used] = np.vecdot(sizes.T @ (codes.scale[:, None] * partners), decoder)
        return sums

    def of_inputs(self, quadratic: Quadratic, codes: Codes, inputs: np.ndarray) -> np.ndarray:
        """`by_input` for a few inputs, which is quicker."""
        sizes = codes.matrix(len(self._decoder))
        weights = codes.scale[:, None] * sizes[:, inputs].toarray()
        together = weights.T @ sizes  # [these inputs, all inputs]
        used = together.any(0)
        partners = together[:, used] @ self._decoder[used] @ quadratic.matrix
        slopes = weights.T @ codes.rest @ self._slopes_at_rest(quadratic)
        return np.vecdot(partners + slopes, self._decoder[inputs])

    def _among_used(self, codes: Codes) -> tuple[np.ndarray, np.ndarray, Codes]:
        """The decoder and the numbers of the features that occur, and the codes with places among those."""
        is_used = np.zeros(len(self._decoder), bool)
        is_used.put(codes.features, True)
        places = np.cumsum(is_used, dtype=np.int32) - 1
        return self._decoder[is_used], np.flatnonzero(is_used), codes._replace(features=places.take(codes.features))

    def _slopes_at_rest(self, quadratic: Quadratic) -> np.ndarray:
        """[3, width]: a token's `rest` times these is the output's gradient at its resting input."""
        slopes = 2 * self._rest @ quadratic.matrix
        slopes[-1] += quadratic.linear  # whose factor is always 1
        return slopes
