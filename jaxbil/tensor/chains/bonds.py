"""The downward pass: how much each direction of a bond matters to the outputs."""

from typing import Any, NamedTuple

import numpy as np

from jaxbil.tensor.chains.centred import Centred, Layer
from jaxbil.tensor.chains.chain import Chain, as_chain
from jaxbil.tensor.chains.degrees import at_unit_size
from jaxbil.tensor.chains.threads import threads_for
from jaxbil.tensor.chains.whitened import Basis, bases, require_in_range, whitened_layers


class Environment(NamedTuple):
    """The Gram matrix of all the tree but one copy of a bond's subtree, in the bond's whitened coordinates.

    `varying` is its block for those coordinates, `constant` its entry for the constant one, and `mixed` lies between.
    """

    varying: np.ndarray
    mixed: np.ndarray
    constant: float

    def whole(self) -> np.ndarray:
        return np.block([[self.varying, self.mixed[:, None]], [self.mixed, self.constant]])


def bond_spectra(chain: Chain, *, constant: bool = True, mean: Any = None, covariance: Any = None) -> list[np.ndarray]:
    """Descending eigenvalues, in float64, for each bond: after the embedding, and after each layer.

    They are the squared singular values of the chain's tree, cut at that bond. They do not depend on the bond's
    coordinates. A bond has one for each dimension, and one more if the chain has a bias or a residual path, for the
    constant coordinate that carries those.

    Args:
        constant: whether to count that coordinate, which often dominates. `truncate` always keeps it, and goes by
            the spectra without it.
        mean, covariance: of the inputs. The tree is taken in the coordinates that standardise such inputs. With a
            mean, it has a constant coordinate. One number as `covariance` is the variance of independent inputs.
            The default is 1, which is refused for a chain that seems to read far larger numbers.

    >>> from jaxbil import Interaction
    >>> product = Interaction([[1, 0, 0]], [[0, 1, 0]], [[2]])
    >>> [values.round(9).tolist() for values in bond_spectra(Chain(np.eye(3), [product], [[1]]))]
    [[1.0, 1.0, 0.0], [2.0]]
    """
    chain = as_chain(chain, "chain")
    with threads_for(chain):
        centred = at_unit_size(chain, mean, covariance, constant=constant)
        found = environments(centred, bases(centred))
        with_constant = constant and centred.is_affine
        spectra = []
        for width, environment in zip(chain.widths, found, strict=True):
            values = np.linalg.eigvalsh(environment.whole() if with_constant else environment.varying)
            spectra.append(np.pad(np.maximum(values[::-1], 0), (0, width + with_constant - len(values))))
    return spectra


def environments(chain: Centred, found: list[Basis]) -> list[Environment]:
    """One for each bond, from the first."""
    with np.errstate(over="ignore", invalid="ignore"):  # reported below
        head = chain.head @ found[-1].root
        downward = [Environment(head.T @ head, chain.output @ head, float(chain.output @ chain.output))]
        for layer in whitened_layers(chain, found):
            downward.append(_below(layer, downward[-1]))
    require_in_range(downward[-1].whole())
    return downward[::-1]


def _below(layer: Layer, above: Environment) -> Environment:
    """The layer's other branch is summed over: its whitened coordinates, and its constant one."""
    left, right, out, slope = layer
    weighted_out = above.varying @ out
    hidden = out.T @ weighted_out
    crossed = left.T @ ((hidden * (right @ left.T)) @ right)
    varying = left.T @ ((hidden * (right @ right.T)) @ left)
    varying += right.T @ ((hidden * (left @ left.T)) @ right)
    varying += crossed + crossed.T
    if slope is None:
        return Environment(varying / 4, np.zeros(len(varying)), above.constant)

    linear = slope.T @ (above.varying @ slope)
    overlaps = weighted_out.T @ slope
    mixed = left.T @ np.sum(overlaps * right, 1) + right.T @ np.sum(overlaps * left, 1)
    return Environment(
        (varying + linear) / 4, mixed / 4 + above.mixed @ slope / 2, above.constant + np.trace(linear) / 4
    )
