"""A chain made ready to be read: in float64, at inputs of some size, and with every bond measured from its centre.

A bond's centre is its value at the mean input. A layer is then `slope @ u + out @ ((left @ u) * (right @ u))`, with no
constant. So the constant coordinate that carries the biases through the tree is never stored, and never has to be
subtracted from a Gram matrix.
"""

import itertools
import numbers
from collections import defaultdict
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_floats, as_python
from jaxbil.tensor.interaction import Interaction

_ROUNDING = 1e-4  # of a covariance, far above that of a sum in float32
_MOST_DEGREES = 32  # a layer multiplies every two of them
# Of the tree's squared norm. Below this, much of the lowest and highest degrees is lost in a Gram matrix's rounding.
_FAINTEST_END = 1e-8
_LARGEST_BALANCE = 1000  # of a chain that may read inputs of unit size. A new residual net's is 20 to 50
_GIVE_SIZE = "Give the inputs' covariance, or their variance as one number, as in covariance=1."


class ChainLike(Protocol):
    """What is read of a `Chain`. This module cannot import that class, whose `truncate` builds on it."""

    @property
    def embed(self) -> jax.Array: ...
    @property
    def layers(self) -> tuple[Interaction, ...]: ...
    @property
    def head(self) -> jax.Array: ...
    @property
    def embed_bias(self) -> jax.Array | None: ...
    @property
    def head_bias(self) -> jax.Array | None: ...
    @property
    def n_inputs(self) -> int: ...
    def activations(self, x: Any) -> list[jax.Array]: ...


class Layer(NamedTuple):
    """`slope` is the Jacobian at the centre, or None where that is zero."""

    left: np.ndarray
    right: np.ndarray
    out: np.ndarray
    slope: np.ndarray | None


class Inputs(NamedTuple):
    """The distribution of the inputs. None stands for a mean of zero, and a number for a multiple of the identity."""

    mean: np.ndarray | None
    covariance: np.ndarray | float


class Centred:
    """Layers are converted one at a time, on request, since a wide one takes much memory in float64.

    Attributes:
        centres: each bond's value at the mean input.
        output: the chain's output there.
        is_affine: whether the tree has a constant coordinate.
    """

    def __init__(self, chain: ChainLike, inputs: Inputs, name: str = "chain") -> None:
        require_finite(chain, name)
        self.chain = chain
        self.inputs = inputs
        self.embed = _float64(chain.embed)
        self.head = _float64(chain.head)
        terms = [inputs.mean, chain.embed_bias, chain.head_bias, *((f.linear, f.constant) for f in chain.layers)]
        self.is_affine = bool(jax.tree.leaves(terms))

        start = np.zeros(len(self.embed)) if inputs.mean is None else self.embed @ inputs.mean
        self.centres = [_plus(start, chain.embed_bias)]
        for form in chain.layers:
            self.centres.append(_value(form, self.centres[-1]))
        self.output = _plus(self.head @ self.centres[-1], chain.head_bias)

    def layer(self, place: int) -> Layer:
        form = self.chain.layers[place]
        centre = self.centres[place]
        left, right, out = map(_float64, (form.left, form.right, form.out))
        slope = None if form.linear is None else _float64(form.linear)
        if centre.any():
            slope = _plus(out @ ((right @ centre)[:, None] * left + (left @ centre)[:, None] * right), slope)
        return Layer(left, right, out, slope)

    def embedded_gram(self, other: "Centred") -> np.ndarray:
        """The covariance between the first bonds of the two chains."""
        if np.ndim(self.inputs.covariance) == 0:
            return self.inputs.covariance * (self.embed @ other.embed.T)
        return self.embed @ self.inputs.covariance @ other.embed.T


class Balance(NamedTuple):
    """The size of input at which to read a chain, when nobody says how large its inputs are.

    Inputs of variance v weigh the part of the tree that has degree d by v ** d. A fixed v would therefore hide the high
    degrees of a net whose inputs are large numbers. The balanced `variance` gives the lowest and the highest degree
    the same `squared_norm`, and follows the weights into any units.

    It is no estimate of the inputs' size, since it makes even a negligible bias count as much as the products. So it
    serves only to bound an error at every size, and to tell that a chain is not made for inputs of unit size.
    """

    variance: float
    squared_norm: float

    def require_resolved(self, whole_squared_norm: float) -> None:
        if self.squared_norm < _FAINTEST_END * whole_squared_norm:
            raise _size_needed()


def at_unit_size(chain: ChainLike, mean: Any, covariance: Any, name: str = "chain", constant: bool = False) -> Centred:
    """The chain on standardised inputs, or without a covariance on its own, unless their size would hide its products.

    `constant` is as for `_balance_of`.
    """
    centred = Centred(chain, _as_distribution(chain.n_inputs, mean, covariance), name)
    if covariance is None and (balance := _balance_of(centred, constant)) and balance.variance > _LARGEST_BALANCE:
        raise InputError(
            f"On inputs of unit size, the products in `{name}` are negligible beside its lower degrees, so it seems to "
            f"read larger numbers. {_GIVE_SIZE}"
        )
    return centred


def at_balance(chain: ChainLike, mean: Any, covariance: Any) -> tuple[Centred, Balance | None]:
    """The chain at the given covariance, or else at its balance."""
    centred = Centred(chain, _as_distribution(chain.n_inputs, mean, covariance))
    balance = _balance_of(centred) if covariance is None else None
    return centred if balance is None else Centred(chain, Inputs(centred.inputs.mean, balance.variance)), balance


def require_finite(chain: ChainLike, name: str) -> None:
    for path, leaf in jax.tree_util.tree_leaves_with_path(chain):
        if isinstance(leaf, jax.core.Tracer):
            raise InputError(f"{name} is being traced. Call this outside jit, vmap and grad.")
        if not np.isfinite(np.asarray(leaf)).all():
            raise InputError(f"{name}{jax.tree_util.keystr(path)} holds NaN or infinity. Did its training diverge?")


def _as_distribution(width: int, mean: Any, covariance: Any) -> Inputs:
    """The covariance may be singular, as that of images with a blank border is."""
    if mean is not None:
        mean = _checked("mean", mean, inputs=width)
    if covariance is None:
        return Inputs(mean, 1.0)
    if isinstance(variance := as_python(covariance), numbers.Real):
        if not 0 < float(variance) < np.inf:
            raise InputError(f"As one number, covariance is every input's variance, above zero; got {covariance!r}.")
        return Inputs(mean, float(variance))
    covariance = _checked("covariance", covariance, rows=width, columns=width)
    # Judged with a unit diagonal, so that the inputs' units do not matter.
    sizes = np.sqrt(np.abs(np.diag(covariance)))
    sizes[sizes == 0] = 1
    unit = covariance / np.outer(sizes, sizes)
    values = np.linalg.eigvalsh(unit)
    if np.abs(unit - unit.T).max() > _ROUNDING or values[0] < -_ROUNDING * values[-1]:
        raise InputError(
            "covariance must be symmetric, with no negative eigenvalue. For rows of inputs x, pass np.cov(x.T)."
        )
    return Inputs(mean, (covariance + covariance.T) / 2)


def _checked(name: str, value: Any, **axes: int) -> np.ndarray:
    as_floats(name, value, **axes)
    array = _float64(value)  # from the value itself, which may hold more digits than JAX keeps
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity. Is it taken over no inputs, or over missing values?")
    return array


def _balance_of(centred: Centred, constant: bool = False) -> Balance | None:
    """None for a tree of one degree, which the inputs' size only multiplies.

    With `constant`, such a tree is balanced against the output at the mean input, unless that is zero.
    """
    if not centred.is_affine:
        return None
    first = centred.layer(0)
    # A start that takes the units out, before the layers raise them to a power beyond float64.
    variance = float(max(np.abs(side @ centred.embed).max() for side in (first.left, first.right)) or 1) ** -2
    with np.errstate(over="ignore", invalid="ignore"):  # `_squared_norms` reports it
        norms = _squared_norms(centred, variance, only_ends=True)
        if not all(norms.values()):
            norms = _squared_norms(centred, variance, only_ends=False)
    norms = {degree: norm for degree, norm in norms.items() if norm}
    if constant and len(norms) == 1 and centred.output.any():
        norms[0] = float(centred.output @ centred.output)
    if len(norms) < 2:
        return None
    lowest, highest = min(norms), max(norms)
    log_factor = (np.log(norms[lowest]) - np.log(norms[highest])) / (highest - lowest)
    return Balance(variance * np.exp(log_factor), np.exp(np.log(norms[lowest]) + lowest * log_factor))


def _squared_norms(centred: Centred, variance: float, only_ends: bool) -> dict[int, float]:
    """Of the tree's part of each degree. `only_ends` follows just the least and greatest that the layers can give."""
    grams = {1: variance * centred.embed @ centred.embed.T}
    for place in range(len(centred.chain.layers)):
        if len(grams) > _MOST_DEGREES:
            raise _size_needed()
        grams = _next_grams(centred.layer(place), grams, only_ends)
        if not only_ends:
            grams = {degree: gram for degree, gram in grams.items() if gram.any()}
    norms = {degree: max(float(np.sum((centred.head @ gram) * centred.head)), 0) for degree, gram in grams.items()}
    if not np.isfinite(list(norms.values())).all():
        raise _size_needed()
    return norms


def _next_grams(layer: Layer, grams: dict[int, np.ndarray], only_ends: bool) -> dict[int, np.ndarray]:
    """`passes.next_gram`, with each degree's part kept apart."""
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


def _value(form: Interaction, x: np.ndarray) -> np.ndarray:
    if not x.any():
        return _plus(np.zeros(form.n_outputs), form.constant)
    value = _float64(form.out) @ ((_float64(form.left) @ x) * (_float64(form.right) @ x))
    return _plus(value if form.linear is None else value + _float64(form.linear) @ x, form.constant)


def _plus(array: np.ndarray, term: Any) -> np.ndarray:
    return array if term is None else array + _float64(term)


def _float64(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float64)
