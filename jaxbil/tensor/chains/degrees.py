"""The size of input at which to read a chain, when nobody says how large its inputs are.

Inputs of variance v weigh the part of the tree that has degree d by v ** d. A fixed v would therefore hide the high
degrees of a net whose inputs are large numbers. The *balanced* variance weighs the lowest and the highest degree alike,
and follows the weights into any units.

It is no estimate of the inputs' size, since it makes even a negligible bias count as much as the products. So it serves
only to bound an error at every size, and to tell that a chain is not made for inputs of unit size.
"""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from jaxbil.errors import InputError
from jaxbil.tensor.chains.centred import Centred, Inputs, Layer, as_distribution
from jaxbil.tensor.chains.chain import Chain

_MOST_DEGREES = 32  # a layer multiplies every two of them
# Of the tree's squared norm. Below this, much of the lowest and highest degrees is lost in a Gram matrix's rounding.
_FAINTEST_END = 1e-8
_LARGEST_BALANCE = 1000  # of a chain that may read inputs of unit size. A new residual net's is 20 to 50
_GIVE_SIZE = "Give the inputs' covariance, or their variance as one number, as in covariance=1."


class Balance(NamedTuple):
    """At that `variance`, the lowest degree and the highest each have the `squared_norm`."""

    variance: float
    squared_norm: float

    def require_resolved(self, whole_squared_norm: float) -> None:
        if self.squared_norm < _FAINTEST_END * whole_squared_norm:
            raise _size_needed()


def at_unit_size(chain: Chain, mean: Any, covariance: Any, name: str = "chain", constant: bool = False) -> Centred:
    """The chain on standardised inputs, or without a covariance on its own, unless their size would hide its products.

    `constant` is as for `balance_of`.
    """
    centred = Centred(chain, as_distribution(chain.n_inputs, mean, covariance), name)
    if covariance is None and (balance := balance_of(centred, constant)) and balance.variance > _LARGEST_BALANCE:
        raise InputError(
            f"On inputs of unit size, the products in `{name}` are negligible beside its lower degrees, so it seems to "
            f"read larger numbers. {_GIVE_SIZE}"
        )
    return centred


def at_balance(chain: Chain, mean: Any, covariance: Any) -> tuple[Centred, Balance | None]:
    """The chain at the given covariance, or else at its balance."""
    centred = Centred(chain, as_distribution(chain.n_inputs, mean, covariance))
    balance = balance_of(centred) if covariance is None else None
    return centred if balance is None else Centred(chain, Inputs(centred.inputs.mean, balance.variance)), balance


def balance_of(chain: Centred, constant: bool = False) -> Balance | None:
    """None for a tree of one degree, which the inputs' size only multiplies.

    With `constant`, such a tree is balanced against the output at the mean input, unless that is zero.
    """
    if not chain.is_affine:
        return None
    first = chain.layer(0)
    # A start that takes the units out, before the layers raise them to a power beyond float64.
    variance = float(max(np.abs(side @ chain.embed).max() for side in (first.left, first.right)) or 1) ** -2
    with np.errstate(over="ignore", invalid="ignore"):  # `_squared_norms` reports it
        norms = _squared_norms(chain, variance, only_ends=True)
        if not all(norms.values()):
            norms = _squared_norms(chain, variance, only_ends=False)
    norms = {degree: norm for degree, norm in norms.items() if norm}
    if constant and len(norms) == 1 and chain.output.any():
        norms[0] = float(chain.output @ chain.output)
    if len(norms) < 2:
        return None
    lowest, highest = min(norms), max(norms)
    log_factor = (np.log(norms[lowest]) - np.log(norms[highest])) / (highest - lowest)
    return Balance(variance * np.exp(log_factor), np.exp(np.log(norms[lowest]) + lowest * log_factor))


def _squared_norms(chain: Centred, variance: float, only_ends: bool) -> dict[int, float]:
    """Of the tree's part of each degree. `only_ends` follows just the least and greatest that the layers can give."""
    grams = {1: variance * chain.embed @ chain.embed.T}
    for place in range(len(chain.chain.layers)):
        if len(grams) > _MOST_DEGREES:
            raise _size_needed()
        grams = _next_grams(chain.layer(place), grams, only_ends)
        if not only_ends:
            grams = {degree: gram for degree, gram in grams.items() if gram.any()}
    norms = {degree: max(float(np.sum((chain.head @ gram) * chain.head)), 0) for degree, gram in grams.items()}
    if not np.isfinite(list(norms.values())).all():
        raise _size_needed()
    return norms


def _next_grams(layer: Layer, grams: dict[int, np.ndarray], only_ends: bool) -> dict[int, np.ndarray]:
    """`next_gram`, with each degree's part kept apart."""
    left, right, out, slope = layer
    passed = [] if slope is None else list(grams)
    pairs = list(itertools.product(grams, repeat=2))
    if only_ends:
        passed = [min(passed)] if passed else []
        pairs = [(degree, degree) for degree in ({max(grams)} if passed else grams)]

    sides = {}
    for degree in {first for first, _ in pairs}:
        read = left @ grams[degree]
        sides[degree] = (read @ left.T, right @ grams[degree] @ right.T, read @ right.T)
    hidden: dict[int, Any] = defaultdict(float)
    for first, second in pairs:
        hidden[first + second] += sides[first][0] * sides[second][1] + sides[first][2] * sides[second][2].T
    above = {degree: out @ gram @ out.T / 2 for degree, gram in hidden.items()}
    if slope is not None:
        above |= {degree: above.get(degree, 0) + slope @ grams[degree] @ slope.T / 2 for degree in passed}
    return above


def _size_needed() -> InputError:
    return InputError(
        "This chain has too many degrees, or too unequal ones, to weigh them without knowing how large its inputs "
        f"are. {_GIVE_SIZE}"
    )
