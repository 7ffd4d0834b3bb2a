"""The upward pass: coordinates for each bond in which the tree below it is orthonormal.

In them, nothing depends on how the net happens to scale or mix a bond, and a direction that no input reaches is gone.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxbil.errors import InputError
from jaxbil.tensor.chains.centred import Centred, Layer

# Of a coordinate's own variance. What is left of it below this is the rounding of a float64 Gram matrix.
_ROUNDING = 1e-14
_LOG_SMALLEST = -200  # of a Gram matrix, which leaves room for its small eigenvalues and for a small head


class Basis(NamedTuple):
    """A bond's Gram matrix is `root @ root.T`. The rows `pivots` of `root` make a lower triangle."""

    root: np.ndarray
    pivots: np.ndarray

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        """The whitened coordinates of vectors that lie in the bond's span."""
        return linalg.solve_triangular(self.root[self.pivots], columns[self.pivots], lower=True, check_finite=False)

    def reader(self, rows: np.ndarray) -> np.ndarray:
        """Rows that read from the bond what these rows read from its whitened coordinates."""
        readers = np.zeros((len(rows), len(self.root)))
        readers[:, self.pivots] = linalg.solve_triangular(self.root[self.pivots], rows.T, lower=True, trans="T").T
        return readers


def bases(chain: Centred) -> list[Basis]:
    """One for each bond."""
    with np.errstate(over="ignore", invalid="ignore"):  # `basis_of` reports it
        found = [basis_of(chain.embedded_gram(chain))]
        for place in range(len(chain.chain.layers)):
            layer = reading(chain.layer(place), found[-1].root)
            found.append(basis_of(next_gram(layer, layer)))
    return found


def whitened_layers(chain: Centred, found: list[Basis]) -> Iterator[Layer]:
    """From the last to the first, each between the whitened coordinates of its two bonds."""
    for place in reversed(range(len(chain.chain.layers))):
        layer = reading(chain.layer(place), found[place].root)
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


def basis_of(gram: np.ndarray) -> Basis:
    """By a pivoted Cholesky factor, taken with a unit diagonal, so that a small coordinate is not lost as rounding."""
    require_in_range(gram)
    sizes = np.sqrt(np.maximum(np.diag(gram), 0))
    scales = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    factor, order, rank, _ = linalg.lapack.dpstrf(gram * scales * scales[:, None], tol=_ROUNDING, lower=True)
    order = order - 1
    root = np.empty((len(gram), rank))
    root[order] = np.tril(factor[:, :rank])
    return Basis(root * sizes[:, None], order[:rank])


def require_in_range(array: np.ndarray) -> None:
    if not np.isfinite(array).all():
        raise _out_of_range("overflow")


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
