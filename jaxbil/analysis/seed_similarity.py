"""How alike whole classifiers are that differ only in their seed."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbil.tensor.chains.centred import Centred, Inputs
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.chains.similarity import cosine, expected_products, tree_products
from jaxbil.tensor.chains.threads import threads_for

_MOST_OTHERS = 8


class SeedSimilarity(NamedTuple):
    """For each model, its mean cosine with the others. In the `control`, each class meets the other classes instead."""

    similarity: np.ndarray
    control: np.ndarray


def seed_similarity(chains: Sequence[Chain], sample: np.ndarray) -> SeedSimilarity:
    """The cosine of the functions for one layer, and of the trees for more, at the sample's mean and covariance.

    Each model meets the next few, so that the work does not grow as the square of the seeds. A lone model gets NaN.
    """
    if len(chains) < 2:
        return SeedSimilarity(np.full(1, np.nan), np.full(1, np.nan))
    with threads_for(*chains):
        return _with_the_next_few(chains, sample)


def _with_the_next_few(chains: Sequence[Chain], sample: np.ndarray) -> SeedSimilarity:
    products = expected_products if len(chains[0].layers) == 1 else tree_products
    mean = sample.mean(0, dtype=np.float64)
    # A root of the covariance, which is much the smaller of the two for large images.
    root = np.transpose(np.linalg.qr((sample - mean) / np.sqrt(len(sample)), mode="r"))
    models = [_on_standard_inputs(chain, mean, root) for chain in chains]
    squares = [np.trace(products(model, model)) for model in models]

    nearby = itertools.product(range(len(models)), range(1, 1 + _MOST_OTHERS // 2))
    pairs = {frozenset((first, (first + step) % len(models))) for first, step in nearby}
    cosines: list[list[tuple[float, float]]] = [[] for _ in models]
    for a, b in sorted(sorted(pair) for pair in pairs if len(pair) == 2):
        by_class = products(models[a], models[b])
        matched = np.trace(by_class)
        mismatched = (by_class.sum() - matched) / (len(by_class) - 1)
        both = (cosine(matched, squares[a], squares[b]), cosine(mismatched, squares[a], squares[b]))
        cosines[a].append(both)
        cosines[b].append(both)
    return SeedSimilarity(*np.transpose([np.mean(its_cosines, 0) for its_cosines in cosines]))


def _on_standard_inputs(chain: Chain, mean: np.ndarray, root: np.ndarray) -> Centred:
    embed = np.asarray(chain.embed, np.float64)
    bias = embed @ mean + (0 if chain.embed_bias is None else chain.embed_bias)
    standard = Chain(embed @ root, chain.layers, chain.head, embed_bias=bias, head_bias=chain.head_bias)
    return Centred(standard, Inputs(None, None))
