"""How alike whole classifiers are that differ only in their seed."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbil.tensor.chains.centred import Centred, Inputs
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.chains.passes import threads_for
from jaxbil.tensor.chains.similarity import cosine, expected_product, tree_product

_MOST_OTHERS = 8


class SeedSimilarity(NamedTuple):
    """For each model, its mean cosine with the others. In the `control`, one of each pair reads shuffled inputs."""

    similarity: np.ndarray
    control: np.ndarray


def seed_similarity(chains: Sequence[Chain], sample: np.ndarray) -> SeedSimilarity:
    """The cosine of the functions for one layer, and of the trees for more, at the sample's mean and covariance.

    It leaves out the mean logit, and the logits at the mean input.
    Each model meets its neighbours in the list, so that the work does not grow as the square of the seeds.
    A lone model gets NaN.
    """
    if len(chains) < 2:
        return SeedSimilarity(np.full(1, np.nan), np.full(1, np.nan))
    with threads_for(*chains):
        return _with_neighbours(list(map(less_mean_logit, chains)), sample)


def less_mean_logit(chain: Chain) -> Chain:
    """The mean logit changes no prediction, and would make unlike classifiers look alike."""
    head_bias = None if chain.head_bias is None else chain.head_bias - chain.head_bias.mean()
    return dataclasses.replace(chain, head=chain.head - chain.head.mean(0), head_bias=head_bias)


def _with_neighbours(chains: Sequence[Chain], sample: np.ndarray) -> SeedSimilarity:
    product = expected_product if len(chains[0].layers) == 1 else tree_product
    mean = sample.mean(0, dtype=np.float64)
    # A root of the covariance, which is much the smaller of the two for large images.
    root = np.transpose(np.linalg.qr((sample - mean) / np.sqrt(len(sample)), mode="r"))
    shuffle = _derangement(len(mean))

    def with_square(chain: Chain, order: np.ndarray | slice) -> tuple[Centred, float]:
        model = _on_standard_inputs(chain, mean[order], root[order])
        return model, product(model, model)

    plain = [with_square(chain, slice(None)) for chain in chains]
    shuffled = [with_square(chain, shuffle) for chain in chains]
    cosines: list[list[list[float]]] = [[] for _ in chains]
    for a, b in _neighbours(len(chains)):
        model, square = plain[a]
        both = [cosine(product(model, other), square, its_square) for other, its_square in (plain[b], shuffled[b])]
        cosines[a].append(both)
        cosines[b].append(both)
    return SeedSimilarity(*np.transpose([np.mean(its_cosines, 0) for its_cosines in cosines]))


def _neighbours(count: int) -> list[list[int]]:
    """The pairs that lie near one another on a ring."""
    steps = itertools.product(range(count), range(1, 1 + _MOST_OTHERS // 2))
    pairs = {frozenset((first, (first + step) % count)) for first, step in steps}
    return sorted(sorted(pair) for pair in pairs if len(pair) == 2)


def _derangement(count: int) -> np.ndarray:
    """A fixed shuffle that moves every input, as a plain one of a few columns may not."""
    cycle = np.random.default_rng(0).permutation(count)
    return np.roll(cycle, 1)[np.argsort(cycle)]


def _on_standard_inputs(chain: Chain, mean: np.ndarray, root: np.ndarray) -> Centred:
    embed = np.asarray(chain.embed, np.float64)
    bias = embed @ mean + (0 if chain.embed_bias is None else chain.embed_bias)
    model = Centred(dataclasses.replace(chain, embed=embed @ root, embed_bias=bias), Inputs(None, 1.0))
    model.output[:] = 0  # on MNIST, these few numbers would be half of a deep net's squared norm
    return model
