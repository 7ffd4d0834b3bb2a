"""A stack of bilinear layers, the spectra of its bonds, and its truncation to their leading directions."""

import dataclasses
import inspect
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbil.errors import InputError
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.arrays import as_count, as_floats, as_inputs, as_python, einsum, pytree
from jaxbil.tensor.chains.centred import Centred, at_balance, at_unit_size
from jaxbil.tensor.chains.passes import Basis, Environment, bases, environments, reading, threads_for
from jaxbil.tensor.interaction import Interaction


@pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Chain:
    """The function `head @ layers[-1](... layers[0](embed @ x + embed_bias)) + head_bias`.

    Each layer is an `Interaction`, whose `linear` and `constant` hold its biases and its residual path.
    The vector after the embedding, and that after each layer, is a *bond*.

    >>> square = Interaction([[1]], [[1]], [[1]])
    >>> chain = Chain([[1, 1]], [square, square], [[1]])
    >>> chain([1, 2]).tolist()
    [81.0]

    Attributes:
        error_bound: after `truncate`, the most that its tree can differ from that of the chain that it was cut from,
            as a share of that tree's norm: at the covariance that was given, or else for inputs of any size.
            Otherwise None.
    """

    embed: Float[Array, "width inputs"]
    layers: tuple[Interaction, ...]
    head: Float[Array, "outputs last_width"]
    embed_bias: Float[Array, " width"] | None
    head_bias: Float[Array, " outputs"] | None
    error_bound: float | None

    def __init__(
        self,
        embed: Any,
        layers: Sequence[Interaction],
        head: Any,
        *,
        embed_bias: Any = None,
        head_bias: Any = None,
        error_bound: float | None = None,
    ) -> None:
        embed = as_floats("embed", embed, width=None, inputs=None)
        _check_layers(layers, len(embed))
        head = as_floats("head", head, outputs=None, width=layers[-1].n_outputs)
        if embed_bias is not None:
            embed_bias = as_floats("embed_bias", embed_bias, width=len(embed))
        if head_bias is not None:
            head_bias = as_floats("head_bias", head_bias, outputs=len(head))
        vars(self).update(embed=embed, layers=tuple(layers), head=head)
        vars(self).update(embed_bias=embed_bias, head_bias=head_bias, error_bound=error_bound)

    @property
    def n_inputs(self) -> int:
        return self.embed.shape[-1]

    @property
    def n_outputs(self) -> int:
        return self.head.shape[-2]

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the bonds: after the embedding, and after each layer."""
        return (self.embed.shape[-2], *(layer.n_outputs for layer in self.layers))

    def __repr__(self) -> str:
        return f"Chain(inputs={self.n_inputs}, widths={self.widths}, outputs={self.n_outputs})"

    def __call__(self, x: Any) -> Float[Array, "... outputs"]:
        return _affine(self.head, self.head_bias, self.activations(x)[-1])

    def activations(self, x: Any) -> list[Array]:
        """The vector at each bond."""
        bonds = [_affine(self.embed, self.embed_bias, as_inputs(x, self.n_inputs))]
        for layer in self.layers:
            bonds.append(layer(bonds[-1]))
        return bonds

    def truncate(
        self,
        ranks: int | Sequence[int] | None = None,
        *,
        tolerance: float | None = None,
        mean: Any = None,
        covariance: Any = None,
    ) -> "Chain":
        """A narrower chain, which keeps the leading directions of each bond. Give `ranks` or `tolerance`.

        Its `error_bound` concerns the tree's coefficients, and not a loss. Its output at `mean` stays as it is.

        Args:
            ranks: the most dimensions to keep, for all bonds or for each. Directions that hold nothing are not kept.
            tolerance: drop as many dimensions as leave `error_bound` at or under this.
            mean, covariance: of the inputs, as for `bond_spectra`.
        """
        if (ranks is None) == (tolerance is None):
            raise InputError("Give either ranks or tolerance, as in truncate(32) or truncate(tolerance=0.01).")
        if tolerance is None:
            ranks = _ranks_by_bond(self, ranks)  # a mistake is refused before the work
            return Truncator(self, mean, covariance).to_ranks(ranks)
        if not isinstance(as_python(tolerance), numbers.Real) or not 0 <= tolerance < 1:
            raise InputError(f"tolerance must be a number from 0 to below 1, such as 0.01; got {tolerance!r}.")
        return Truncator(self, mean, covariance).to_tolerance(tolerance)


def as_chain(model: Any, name: str = "model") -> Chain:
    """A chain as it is, a form as a chain of one layer, or the `chain()` or `interaction()` of a model."""
    if inspect.ismethod(getattr(model, "chain", None)):
        model = model.chain()
    elif hasattr(model, "interaction"):
        model = model.interaction()
    if isinstance(model, Interaction):
        return _of_form(model)
    if not isinstance(model, Chain):
        raise InputError(f"{name} must be a Chain, an Interaction or a bilinear model; got {type(model).__name__}.")
    if model.embed.ndim != 2:
        raise InputError(f"{name} holds several chains, stacked. Pass one at a time.")
    return model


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
        self._chain = chain
        with threads_for(chain):
            self._centred, balance = at_balance(chain, mean, covariance)
            found = bases(self._centred)
            spectra, self._directions = zip(*map(_diagonalised, found, environments(self._centred, found)), strict=True)
        # Without the output at the mean input, which no truncation changes, and which would only flatter the bound.
        squared_norm = spectra[-1].sum() or 1
        if balance is not None:
            balance.require_resolved(squared_norm)
            squared_norm = balance.squared_norm
        copies = 2.0 ** np.arange(len(spectra))[::-1]
        self._costs = [count * values / squared_norm for count, values in zip(copies, spectra, strict=True)]

    def to_ranks(self, ranks: Any) -> Chain:
        ranks = _ranks_by_bond(self._chain, ranks)
        dropped = sum(costs[rank:].sum() for costs, rank in zip(self._costs, ranks, strict=True))
        kept = [directions.leading(rank) for directions, rank in zip(self._directions, ranks, strict=True)]
        with threads_for(self._chain):
            return projected(self._centred, kept, float(np.sqrt(dropped)))

    def to_tolerance(self, tolerance: float) -> Chain:
        """The cheapest dimensions go first, from whichever bond. Each bond keeps one."""
        costs = np.concatenate([costs[1:] for costs in self._costs])
        bonds = np.concatenate([np.full(len(costs[1:]), bond) for bond, costs in enumerate(self._costs)])
        order = np.argsort(costs)
        kept = bonds[order][np.cumsum(costs[order]) > float(tolerance) ** 2]
        return self.to_ranks(1 + np.bincount(kept, minlength=len(self._costs)))


def projected(centred: Centred, bonds: Sequence[Directions], error_bound: float | None = None) -> Chain:
    """The chain with each bond in the coordinates of these directions."""
    layers = []
    for place, above in enumerate(bonds[1:]):
        left, right, out, slope = reading(centred.layer(place), bonds[place].writers)
        layers.append(Interaction(left, right, above.readers @ out, None if slope is None else above.readers @ slope))
    embed = bonds[0].readers @ centred.embed
    return Chain(
        embed,
        layers,
        centred.head @ bonds[-1].writers,
        embed_bias=None if centred.inputs.mean is None else -embed @ centred.inputs.mean,
        head_bias=centred.output if centred.is_affine else None,
        error_bound=error_bound,
    )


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


def _of_form(form: Interaction) -> Chain:
    require_memory(12 * form.n_inputs**2, f"A chain of {form.n_inputs:,} inputs", "Compose it with fewer inputs.")
    embed = jnp.eye(form.n_inputs)
    if form.n_outputs <= form.n_hidden + form.n_inputs:
        return Chain(embed, [form], jnp.eye(form.n_outputs))
    # An identity head would be vast. The bond holds the hidden units and the input instead, and the head reads them.
    hidden, passed = jnp.split(jnp.eye(form.n_hidden + form.n_inputs), [form.n_hidden], axis=1)
    layer = Interaction(form.left, form.right, hidden, None if form.linear is None else passed)
    linear = jnp.zeros((form.n_outputs, form.n_inputs)) if form.linear is None else form.linear
    return Chain(embed, [layer], jnp.hstack([form.out, linear]), head_bias=form.constant)


def _check_layers(layers: Any, width: int) -> None:
    if not isinstance(layers, list | tuple) or not layers:
        raise InputError(f"layers must be a list of one or more Interactions, as in [form]; got {layers!r:.80}.")
    source = "embed"
    for place, layer in enumerate(layers):
        if not isinstance(layer, Interaction):
            raise InputError(f"layers[{place}] is a {type(layer).__name__}. Pass Interaction(left, right, out).")
        if layer.n_inputs != width:
            raise InputError(
                f"layers[{place}] reads {layer.n_inputs} numbers, but {source} gives {width}. "
                "List the layers from the input on, with each matrix as [out, in]."
            )
        source = f"layers[{place}]"
        width = layer.n_outputs


def _affine(weight: Array, bias: Array | None, x: Array) -> Array:
    product = einsum("oi,...i->...o", weight, x)
    return product if bias is None else product + bias
