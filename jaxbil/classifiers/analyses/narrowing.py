"""The accuracy of a deep classifier when its bonds are narrowed: by their spectra, and by two usual methods."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxbil.classifiers.datasets.dataset import UNIT_VARIANCE, Split
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.chains.centred import Centred, Inputs
from jaxbil.tensor.chains.chain import Chain, Directions, Truncator, projected
from jaxbil.tensor.chains.passes import threads_for


class Narrowing(NamedTuple):
    """Accuracies at each share of the dimensions, by method, and the `error_bound` of the first.

    Attributes:
        bond_spectra: by `Chain.truncate`.
        layer_svd: with each weight matrix cut to its bond's rank by its own SVD. A residual path stays whole.
        activation_pca: by the principal components of each bond. This one needs data.
    """

    bond_spectra: np.ndarray
    layer_svd: np.ndarray
    activation_pca: np.ndarray
    error_bound: np.ndarray


def narrowing(model: BilinearMLP, shares: Sequence[float], sample: np.ndarray, test: Split) -> Narrowing:
    """Every method keeps the same share of every bond. Only PCA sees the `sample` of training inputs."""
    chain = model.chain()
    centred = Centred(chain, Inputs(None, UNIT_VARIANCE))
    x = jax.device_put(test.x)
    rows = []
    with threads_for(chain):
        truncator = Truncator(chain, covariance=UNIT_VARIANCE)
        layer_svd = _LayerSVD(model)
        components = _principal_components(centred, sample)
        for share in shares:
            ranks = ranks_at(share, chain.widths)
            truncated = truncator.to_ranks(ranks)
            unbounded = dataclasses.replace(truncated, error_bound=None)  # so that it shares PCA's compiled program
            by_pca = projected(centred, list(map(Directions.leading, components, ranks)))
            logits = (_logits(unbounded, x), layer_svd.to_ranks(ranks)(x), _logits(by_pca, x))
            rows.append([*(np.mean(np.asarray(each).argmax(-1) == test.y) for each in logits), truncated.error_bound])
    return Narrowing(*np.array(rows).T)


def ranks_at(share: float, widths: Sequence[int]) -> list[int]:
    return [max(1, int(share * width)) for width in widths]


class _LayerSVD:
    """A layer's left and right rows count as one matrix, so that both read the same directions."""

    def __init__(self, model: BilinearMLP) -> None:
        self._model = model
        weights = model.weights()
        layers = len(model.blocks)
        self._bonds = {"embed.weight": 0, "head.weight": layers}
        for layer in range(layers):
            self._bonds.update({f"blocks.{layer}.weight": layer, f"blocks.{layer}.down.weight": layer + 1})
        self._factors = {
            name: np.linalg.svd(weights[name], full_matrices=False) for name in self._bonds if name in weights
        }

    def to_ranks(self, ranks: Sequence[int]) -> BilinearMLP:
        cut = {}
        for name, (outputs, values, inputs) in self._factors.items():
            rank = ranks[self._bonds[name]]
            cut[name] = outputs[:, :rank] * values[:rank] @ inputs[:rank]
        return BilinearMLP.from_weights(self._model.weights() | cut, residual=self._model.residual)


def _principal_components(chain: Centred, sample: np.ndarray) -> list[Directions]:
    bonds = []
    for activations, centre in zip(chain.chain.activations(sample), chain.centres, strict=True):
        deviations = np.asarray(activations) - centre
        components = np.linalg.eigh(deviations.T @ deviations).eigenvectors[:, ::-1]
        bonds.append(Directions(components.T, components))
    return bonds


_logits = jax.jit(Chain.__call__)
