"""What the bilinear layers of all models share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxbil.errors import InputError, NotQuadraticError, suggest
from jaxbil.tensor.arrays import as_floats, einsum
from jaxbil.tensor.interaction import Interaction

GATES: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
}


def check_gate(gate: str | None) -> None:
    if gate is not None and gate not in GATES:
        raise InputError(f"Unknown gate {gate!r}. {suggest(gate, GATES)}")


def gated(gate: str | None, x: Array) -> Array:
    return x if gate is None else GATES[gate](x)


def layer_interaction(weight: Array, bias: Array | None, out: Array, gate: str | None) -> Interaction:
    """The form of `out @ (left * right)`, where `weight @ x + bias` is left over right."""
    if gate is not None:
        raise NotQuadraticError(
            f"This model has a {gate} gate, so it is not quadratic. Only a model with gate=None has an interaction."
        )
    left, right = jnp.split(weight, 2)
    if bias is None:
        return Interaction(left, right, out)
    left_bias, right_bias = jnp.split(as_floats("bias", bias), 2)
    linear = einsum("oh,hi->oi", out, right_bias[:, None] * left + left_bias[:, None] * right)
    return Interaction(left, right, out, linear, einsum("oh,h->o", out, left_bias * right_bias))
