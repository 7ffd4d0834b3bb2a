"""What the bilinear layers of all models share."""

from collections.abc import Callable

from jax import Array

from jaxbil.errors import InputError, NotQuadraticError, suggest
from jaxbil.language.model.parts import ACTIVATIONS
from jaxbil.tensor.interaction import Interaction, product_of_affine

GATES: dict[str, Callable[[Array], Array]] = {name: ACTIVATIONS[name] for name in ("relu", "silu", "gelu")}


def check_gate(gate: str | None) -> None:
    if gate is not None and gate not in GATES:
        raise InputError(f"Unknown gate {gate!r}. {suggest(gate, GATES)}")


def gated(gate: str | None, x: Array) -> Array:
    return x if gate is None else GATES[gate](x)


def layer_interaction(weight: Array, bias: Array | None, out: Array, gate: str | None) -> Interaction:
    """The form of `out @ (left * right)`, where `weight @ x + bias` is left over right."""
    if gate is not None:
        raise NotQuadraticError(
            f"This model has a {gate} gate, so it is not quadratic. Only a model with gate=None has an interaction "
            "or a chain."
        )
    return product_of_affine(weight, bias, out)
