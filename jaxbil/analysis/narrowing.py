"""The accuracy of a deep classifier when its bonds are narrowed: by their spectra, and by two usual methods."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxbil.data.dataset import Split
from jaxbil.tensor.chains.centred import Centred, Inputs
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.chains.threads import threads_for
from jaxbil.tensor.chains.truncation import Directions, Truncator, projected


class Narrowing(NamedTuple):
    """Accuracies at each share of the dimensions, by method, and the `error_bound` of the first.

    Attributes:
        bond_spectra: by `Chain.truncate`.
        layer_svd: by the SVD of the matrices on either side of each bond, which ignores the rest of the net.
        activation_pca: by the principal components of each bond. This one needs data.
    """

    bond_spectra: np.ndarray
    layer_svd: np.ndarray
    activation_pca: np.ndarray
    error_bound: np.ndarray


def narrowing(chain: Chain, shares: Sequence[float], sample: np.ndarray, test: Split) -> Narrowing:
    """Every method keeps the same share of every bond. Only PCA sees the `sample` of training inputs."""
    truncator = Truncator(chain)
    centred = Centred(chain, Inputs(None, None))
    with threads_for(chain):
        baselines = (layer_svd(centred), activation_pca(centred, sample))
    x = jax.device_put(test.x)
    rows = []
    for share in shares:
        ranks = ranks_at(share, chain.widths)
        truncated = truncator.to_ranks(ranks)
        unbounded = dataclasses.replace(truncated, error_bound=None)  # so that all three share a compiled program
        others = [projected(centred, list(map(Directions.leading, bonds, ranks))) for bonds in baselines]
        accuracies = [np.mean(np.asarray(_predictions(narrow, x)) == test.y) for narrow in (unbounded, *others)]
        rows.append([*accuracies, truncated.error_bound])
    return Narrowing(*np.array(rows).T)


@jax.jit
def _predictions(chain: Chain, x: jax.Array) -> jax.Array:
    return chain(x).argmax(-1)


def ranks_at(share: float, widths: Sequence[int]) -> list[int]:
    return [max(1, int(share * width)) for width in widths]


def layer_svd(chain: Centred) -> list[Directions]:
    """For each bond, the SVD of the product of all that reads it with all that writes it."""
    bonds = []
    writer = chain.embed
    for place in range(len(chain.chain.layers)):
        layer = chain.layer(place)
        slopes = [] if layer.slope is None else [layer.slope]
        bonds.append(_between(np.vstack([layer.left, layer.right, *slopes]), writer))
        writer = np.hstack([layer.out, *slopes])
    return [*bonds, _between(chain.head, writer)]


def activation_pca(chain: Centred, sample: np.ndarray) -> list[Directions]:
    bonds = []
    for activations, centre in zip(chain.chain.activations(sample), chain.centres, strict=True):
        moves = np.asarray(activations) - centre
        components = np.linalg.eigh(moves.T @ moves).eigenvectors[:, ::-1]
        bonds.append(Directions(components.T, components))
    return bonds


def _between(reader: np.ndarray, writer: np.ndarray) -> Directions:
    """The oblique projections that make `reader @ writer` its own best approximation at each rank."""
    outputs, values, inputs = np.linalg.svd(reader @ writer, full_matrices=False)
    rank = np.sum(values > 1e-10 * values[0])
    writers = writer @ inputs[:rank].T
    lengths = np.linalg.norm(writers, axis=0)
    return Directions((outputs[:, :rank] * lengths / values[:rank]).T @ reader, writers / lengths)
