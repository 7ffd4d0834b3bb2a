"""How alike two sets of eigenpairs are, and the whole models of several seeds."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbil.errors import InputError
from jaxbil.runtime.resources import cpu_cores, in_threads, require_memory
from jaxbil.tensor.arrays import as_floats, einsum
from jaxbil.tensor.chains.centred import Centred, Inputs
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.chains.passes import threads_for
from jaxbil.tensor.chains.similarity import OneLayer, cosine, expected_product, tree_product
from jaxbil.tensor.spectrum import Spectrum, require_spectrum

_PERMUTATIONS = 100_000
_MOST_OTHERS = 8  # the seeds with which each model is compared


def eigenvector_similarity(a: Spectrum, b: Spectrum) -> np.ndarray:
    """[outputs, k]: |cos| between the eigenvectors of equal output and rank. It is the plain cosine in any metric."""
    _require_comparable(a, b)
    if a.values.shape != b.values.shape:
        raise InputError(f"{a} and {b} need the same outputs and k. Truncate them alike.")
    return np.abs(np.asarray(einsum("oki,oki->ok", _unit_vectors(a), _unit_vectors(b))))


def spectrum_similarity(a: Spectrum, b: Spectrum) -> np.ndarray:
    """[outputs_a, outputs_b]: `sum(value_i * value_j * cos_ij ** 2)` over the norms of the two sets of values.

    With orthonormal vectors this is the Quadratic Form Similarity of the truncated forms, which spectra in a metric
    also give. With the pixel pictures from `mapped_back` it is what the reproduction study published, which is
    not bounded by 1.
    """
    _require_comparable(a, b)
    first, second = (np.asarray(spectrum.values, np.float64) for spectrum in (a, b))
    require_memory(20 * first.size * second.size, f"Comparing {a} with {b}", "Truncate them, or take fewer outputs.")
    overlaps = np.asarray(einsum("aiw,bjw->aibj", a.vectors, b.vectors), np.float64)
    inner = np.einsum("ai,aibj,bj->ab", first, overlaps**2, second)
    norms = np.outer(_norms(a), _norms(b))
    return inner / np.where(norms > 0, norms, np.nan)


def permutation_test(similarities: Any, pairs: Sequence[tuple[int, int]]) -> float:
    """The chance that the rows in `pairs`, matched with other columns at random, are as similar on average.

    >>> round(permutation_test([[0.9, 0.1], [0.2, 0.8]], [(0, 0), (1, 1)]), 1)
    0.5
    """
    matrix = np.asarray(as_floats("similarities", similarities, rows=None, columns=None), np.float64)
    inside = all(row in range(len(matrix)) and column in range(matrix.shape[1]) for row, column in pairs)
    if not (inside and 0 < len(pairs) == len({column for _, column in pairs})):
        raise InputError(f"pairs must be (row, column) within {list(matrix.shape)}, with no column twice; got {pairs}.")
    rows, columns = np.transpose(pairs)
    if not np.isfinite(matrix[rows]).all():
        return np.nan
    require_memory(16 * _PERMUTATIONS * matrix.shape[1], f"Permuting {matrix.shape[1]:,} columns", "Pass fewer.")
    drawn = np.random.default_rng(0).random((_PERMUTATIONS, matrix.shape[1])).argsort(1)[:, : len(rows)]
    as_high = np.sum(matrix[rows, drawn].mean(1) >= matrix[rows, columns].mean() - 1e-12)
    return float((1 + as_high) / (1 + _PERMUTATIONS))


def _unit_vectors(spectrum: Spectrum) -> np.ndarray:
    vectors = np.asarray(spectrum.vectors)
    return vectors if spectrum.duals is None else vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _norms(spectrum: Spectrum) -> np.ndarray:
    values = np.asarray(spectrum.values, np.float64)
    if spectrum.duals is None:
        return np.linalg.norm(values, axis=1)
    # The vectors overlap, so every two of them add to the truncated matrix's norm.
    vectors = np.asarray(spectrum.vectors, np.float64)
    return np.sqrt(np.einsum("oi,oij,oj->o", values, (vectors @ vectors.swapaxes(1, 2)) ** 2, values))


def _require_comparable(a: Spectrum, b: Spectrum) -> None:
    require_spectrum(a)
    require_spectrum(b)
    if a.vectors.shape[-1] != b.vectors.shape[-1]:
        raise InputError(f"{a} and {b} are over different inputs. Compare them in the input basis.")


def model_cosines(chains: Mapping[int, Chain], pairs: Sequence[tuple[int, int]], sample: np.ndarray) -> np.ndarray:
    """[pairs, 2]: how alike two models are, and as a control the same with the second one's inputs shuffled.

    It is the cosine of the functions for one layer, and of the trees for more, at the sample's mean and covariance.
    It leaves out the mean logit, and the logits at the mean input.
    """
    one_layer = len(next(iter(chains.values())).layers) == 1
    product: Callable[[Any, Any], float] = expected_product if one_layer else tree_product

    # Neighbours follow one another, so a few models are enough to hold.
    @functools.lru_cache(4 * _MOST_OTHERS)
    def with_square(index: int, shuffled: bool) -> tuple[Centred | OneLayer, float]:
        order = shuffle if shuffled else slice(None)
        centred = _on_standard_inputs(less_mean_logit(chains[index]), mean[order], root[order])
        model = OneLayer.of(centred) if one_layer else centred
        return model, product(model, model)

    def of_pair(pair: tuple[int, int], shuffled: bool) -> float:
        (model, square), (other, its_square) = with_square(pair[0], False), with_square(pair[1], shuffled)
        return cosine(product(model, other), square, its_square)

    with threads_for(*chains.values()):
        mean = sample.mean(0, dtype=np.float64)
        # A root of the covariance, which is much the smaller of the two for large images.
        root = np.transpose(np.linalg.qr((sample - mean) / np.sqrt(len(sample)), mode="r"))
        shuffle = _derangement(len(mean))
        tasks = itertools.product(pairs, (False, True))
        return np.reshape(list(in_threads(lambda task: of_pair(*task), tasks, cpu_cores())), (-1, 2))


def neighbours(models: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs that lie near one another on a ring, so that the work does not grow as the square of the seeds."""
    steps = itertools.product(range(len(models)), range(1, 1 + _MOST_OTHERS // 2))
    pairs = {frozenset((models[first], models[(first + step) % len(models)])) for first, step in steps}
    return sorted((min(pair), max(pair)) for pair in pairs if len(pair) == 2)


def less_mean_logit(chain: Chain) -> Chain:
    """The mean logit changes no prediction, and would make unlike classifiers look alike. A lone output stays."""
    if chain.n_outputs == 1:
        return chain
    head_bias = None if chain.head_bias is None else chain.head_bias - chain.head_bias.mean()
    return dataclasses.replace(chain, head=chain.head - chain.head.mean(0), head_bias=head_bias)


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
