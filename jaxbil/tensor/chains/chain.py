"""A stack of bilinear layers between an embedding and a head."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbil.errors import InputError
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.arrays import as_floats, as_inputs, einsum, pytree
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
        from jaxbil.tensor.chains.truncation import Truncator, check_request  # which builds on this module

        check_request(self, ranks, tolerance)
        truncator = Truncator(self, mean, covariance)
        return truncator.to_ranks(ranks) if tolerance is None else truncator.to_tolerance(tolerance)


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
