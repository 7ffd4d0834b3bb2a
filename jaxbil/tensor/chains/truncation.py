"""Narrowing a chain to the leading directions of its bonds."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_count, as_python
from jaxbil.tensor.chains.bonds import Environment, environments
from jaxbil.tensor.chains.centred import Centred
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.chains.degrees import at_balance
from jaxbil.tensor.chains.threads import threads_for
from jaxbil.tensor.chains.whitened import Basis, bases, reading
from jaxbil.tensor.interaction import Interaction


class Directions(NamedTuple):
    """A bond's directions, the most important first. Its centred vector u is about `writers @ (readers @ u)`."""

    readers: np.ndarray
    writers: np.ndarray

    def leading(self, rank: int) -> "Directions":
        if not len(self.readers):  # a bond that no input moves still needs a width
            return Directions(np.zeros((1, len(self.writers))), np.zeros((len(self.writers), 1)))
        return Directions(self.readers[:rank], self.writers[:, :rank])


class Truncator:
    """Decomposes a chain once, and then cuts it to any ranks.

    Each copy of a bond in the tree gets an orthogonal projection. So the squared error is at most the sum, over the
    bonds, of the dropped eigenvalues times the bond's copies.

    Without a covariance, the error is taken as a share of the lowest degree's norm at the balance, which is also the
    highest's. It then bounds the share at every variance: below the balance, no part of the error shrinks more slowly
    than the lowest degree, and above it, none grows faster than the highest.
    """

    def __init__(self, chain: Chain, mean: Any = None, covariance: Any = None) -> None:
        with threads_for(chain):
            self._chain, balance = at_balance(chain, mean, covariance)
            found = bases(self._chain)
            spectra, self._directions = zip(*map(_diagonalised, found, environments(self._chain, found)), strict=True)
        # Without the output at the mean input, which no truncation changes, and which would only flatter the bound.
        squared_norm = spectra[-1].sum() or 1
        if balance is not None:
            balance.require_resolved(squared_norm)
            squared_norm = balance.squared_norm
        copies = 2.0 ** np.arange(len(spectra))[::-1]
        self._costs = [count * values / squared_norm for count, values in zip(copies, spectra, strict=True)]

    def to_ranks(self, ranks: Any) -> Chain:
        ranks = _ranks_by_bond(self._chain.chain, ranks)
        dropped = sum(costs[rank:].sum() for costs, rank in zip(self._costs, ranks, strict=True))
        kept = [directions.leading(rank) for directions, rank in zip(self._directions, ranks, strict=True)]
        with threads_for(self._chain.chain):
            return projected(self._chain, kept, float(np.sqrt(dropped)))

    def to_tolerance(self, tolerance: float) -> Chain:
        """The cheapest dimensions go first, from whichever bond. Each bond keeps one."""
        costs = np.concatenate([costs[1:] for costs in self._costs])
        bonds = np.concatenate([np.full(len(costs[1:]), bond) for bond, costs in enumerate(self._costs)])
        order = np.argsort(costs)
        kept = bonds[order][np.cumsum(costs[order]) > float(tolerance) ** 2]
        return self.to_ranks(1 + np.bincount(kept, minlength=len(self._costs)))


def projected(chain: Centred, bonds: Sequence[Directions], error_bound: float | None = None) -> Chain:
    """The chain with each bond in the coordinates of these directions."""
    layers = []
    for place, above in enumerate(bonds[1:]):
        left, right, out, slope = reading(chain.layer(place), bonds[place].writers)
        layers.append(Interaction(left, right, above.readers @ out, None if slope is None else above.readers @ slope))
    embed = bonds[0].readers @ chain.embed
    return Chain(
        embed,
        layers,
        chain.head @ bonds[-1].writers,
        embed_bias=None if chain.inputs.mean is None else -embed @ chain.inputs.mean,
        head_bias=chain.output if chain.is_affine else None,
        error_bound=error_bound,
    )


def check_request(chain: Chain, ranks: Any, tolerance: Any) -> None:
    if (ranks is None) == (tolerance is None):
        raise InputError("Give either ranks or tolerance, as in truncate(32) or truncate(tolerance=0.01).")
    if ranks is not None:
        _ranks_by_bond(chain, ranks)
    elif not isinstance(as_python(tolerance), numbers.Real) or not 0 <= tolerance < 1:
        raise InputError(f"tolerance must be a number from 0 to below 1, such as 0.01; got {tolerance!r}.")


def _ranks_by_bond(chain: Chain, ranks: Any) -> list[int]:
    bonds = len(chain.widths)
    if not isinstance(ranks, list | tuple) and np.ndim(ranks) == 0:
        return [as_count("ranks", ranks)] * bonds
    if len(ranks) != bonds:
        raise InputError(
            f"ranks must be one number, or {bonds}: for the bond after the embedding, and that after each layer. "
            f"Got {len(ranks)}."
        )
    return [as_count(f"ranks[{bond}]", rank) for bond, rank in enumerate(ranks)]


def _diagonalised(basis: Basis, environment: Environment) -> tuple[np.ndarray, Directions]:
    values, vectors = np.linalg.eigh(environment.varying)
    vectors = vectors[:, ::-1]
    writers = basis.root @ vectors
    # Unit writers keep a bond at its own scale. Whitened, it could overflow float32 on inputs far from unit size.
    lengths = np.linalg.norm(writers, axis=0)
    return np.maximum(values[::-1], 0), Directions(basis.reader(vectors.T) * lengths[:, None], writers / lengths)
