"""The two passes over a chain's tree.

The upward pass finds whitened coordinates for each bond, in which the tree below it is orthonormal. In them, nothing
depends on how the net happens to scale or mix a bond, and a direction that no input reaches is gone. The downward pass
finds how much each of those directions matters to the outputs.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy  # which loads the slow `scipy.linalg` on first use, so that a mere model does not wait for it
from threadpoolctl import ThreadpoolController

from jaxbil.errors import InputError
from jaxbil.tensor.chains.centred import Centred, ChainLike, Layer

# Of a coordinate's own variance. What is left of it below this is the rounding of a float64 Gram matrix.
_ROUNDING = 1e-14
_LOG_SMALLEST = -200  # of a Gram matrix, which leaves room for its small eigenvalues and for a small head
_WIDEST_ON_ONE_THREAD = 512


class Basis(NamedTuple):
    """A bond's Gram matrix is `root @ root.T`. The rows `pivots` of `root` make a lower triangle."""

    root: np.ndarray
    pivots: np.ndarray

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        """The whitened coordinates of vectors that lie in the bond's span."""
        return scipy.linalg.solve_triangular(
            self.root[self.pivots], columns[self.pivots], lower=True, check_finite=False
        )

    def reader(self, rows: np.ndarray) -> np.ndarray:
        """Rows that read from the bond what these rows read from its whitened coordinates."""
        readers = np.zeros((len(rows), len(self.root)))
        readers[:, self.pivots] = scipy.linalg.solve_triangular(self.root[self.pivots], rows.T, lower=True, trans="T").T
        return readers


class Environment(NamedTuple):
    """The Gram matrix of all the tree but one copy of a bond's subtree, in the bond's whitened coordinates.

    `varying` is its block for those coordinates, `constant` its entry for the constant one, and `mixed` lies between.
    """

    varying: np.ndarray
    mixed: np.ndarray
    constant: float

    def whole(self) -> np.ndarray:
        return np.block([[self.varying, self.mixed[:, None]], [self.mixed, self.constant]])


def bases(centred: Centred) -> list[Basis]:
    """The upward pass: one for each bond, from the first."""
    with np.errstate(over="ignore", invalid="ignore"):  # `_basis_of` reports it
        found = [_basis_of(centred.embedded_gram(centred))]
        for place in range(len(centred.chain.layers)):
            layer = reading(centred.layer(place), found[-1].root)
            found.append(_basis_of(next_gram(layer, layer)))
    return found


def environments(centred: Centred, found: list[Basis]) -> list[Environment]:
    """The downward pass: one for each bond, from the first. `found` are the `bases`."""
    with np.errstate(over="ignore", invalid="ignore"):  # reported below
        head = centred.head @ found[-1].root
        downward = [Environment(head.T @ head, centred.output @ head, float(centred.output @ centred.output))]
        for layer in whitened_layers(centred, found):
            downward.append(_environment_below(layer, downward[-1]))
    require_in_range(downward[-1].whole())
    return downward[::-1]


def whitened_layers(centred: Centred, found: list[Basis]) -> Iterator[Layer]:
    """From the last to the first, each between the whitened coordinates of its two bonds."""
    for place in reversed(range(len(centred.chain.layers))):
        layer = reading(centred.layer(place), found[place].root)
        above = found[place + 1]
        yield layer._replace(
            out=above.whiten(layer.out), slope=None if layer.slope is None else above.whiten(layer.slope)
        )


def reading(layer: Layer, columns: np.ndarray) -> Layer:
    """The layer as a function of z, where its input is `columns @ z`."""
    slope = None if layer.slope is None else layer.slope @ columns
    return Layer(layer.left @ columns, layer.right @ columns, layer.out, slope)


def next_gram(a: Layer, b: Layer) -> np.ndarray:
    """The inner products of the subtrees above two layers, both of which read the same orthonormal subtrees.

    The linear term is half in either branch, which halves its squared norm.
    """
    if -np.inf < _log_size(a, b) < _LOG_SMALLEST:
        raise _out_of_range("underflow")
    gram = a.out @ hidden_gram(a, b) @ b.out.T
    if a.slope is not None and b.slope is not None:
        gram += (a.slope / 2) @ b.slope.T
    return gram


def hidden_gram(a: Layer, b: Layer) -> np.ndarray:
    """`tr(A_i @ B_j)` for the symmetric matrices of all hidden units i of `a` and j of `b`."""
    hidden = a.left @ b.left.T
    hidden *= a.right @ b.right.T
    crossed = a.left @ b.right.T
    hidden += crossed * (crossed.T if a is b else a.right @ b.left.T)
    hidden /= 2
    return hidden


def threads_for(*chains: ChainLike) -> contextlib.AbstractContextManager:
    """Limits BLAS to one thread for narrow chains, where more would mostly wait for one another."""
    widest = max(max(layer.n_hidden, layer.n_inputs) for chain in chains for layer in chain.layers)
    return _controller().limit(limits=1 if widest <= _WIDEST_ON_ONE_THREAD else None, user_api="blas")


def require_in_range(array: np.ndarray) -> None:
    if not np.isfinite(array).all():
        raise _out_of_range("overflow")


def _basis_of(gram: np.ndarray) -> Basis:
    """By a pivoted Cholesky factor, taken with a unit diagonal, so that a small coordinate is not lost as rounding."""
    require_in_range(gram)
    sizes = np.sqrt(np.maximum(np.diag(gram), 0))
    scales = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    factor, order, rank, _ = scipy.linalg.lapack.dpstrf(gram * scales * scales[:, None], tol=_ROUNDING, lower=True)
    order = order - 1
    root = np.empty((len(gram), rank))
    root[order] = np.tril(factor[:, :rank])
    return Basis(root * sizes[:, None], order[:rank])


def _environment_below(layer: Layer, above: Environment) -> Environment:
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


def _log_size(a: Layer, b: Layer) -> float:
    """About the largest entry of their `next_gram`, as a power of ten, which cannot itself underflow."""

    def of_product(*factors: np.ndarray) -> float:
        with np.errstate(divide="ignore"):
            return sum(np.log10(max(factor.max(initial=0), -factor.min(initial=0))) for factor in factors)

    quadratic = of_product(a.left, a.right, a.out, b.left, b.right, b.out)
    return quadratic if a.slope is None or b.slope is None else max(quadratic, of_product(a.slope, b.slope))


def _out_of_range(how: str) -> InputError:
    return InputError(
        f"The chain's coefficients {how} float64, since each layer squares their size. If its inputs are far from "
        "unit size, give their covariance. Otherwise rescale its embedding."
    )


@functools.cache
def _controller() -> ThreadpoolController:
    """Making one scans every loaded library, and it controls only those."""
    scipy.linalg.get_blas_funcs("gemm")  # loads SciPy's BLAS
    return ThreadpoolController()
