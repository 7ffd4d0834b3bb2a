"""The matrix products of a training step, in the form that the device multiplies fastest.

The step is traced as it is written, and its products are then replaced. That reaches a task's own `x @ w` too, and the
products of the gradient, whose layout no code chooses.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxbil.runtime.backends import Backend
from jaxbil.tensor.arrays import MIXED, in_a_branch, training_precision

Product = Callable[..., Array]  # takes the operands of a `dot_general`, and its options by name

_SHORTEST_SIDE = 32  # below which a product is bound by memory, and splitting its operands only adds to that


def loss_and_gradient(loss: Callable[..., Array], mixed: bool, backend: Backend) -> Callable[..., tuple[Array, Any]]:
    """`jax.value_and_grad(loss)`, in bfloat16 if `mixed` and if the device has that."""
    mixed = mixed and backend.has_bfloat16

    def step(*arguments: Any) -> tuple[Array, Any]:
        with training_precision(mixed):
            return jax.value_and_grad(loss)(*arguments)

    if mixed and backend.is_host:
        return _with_products(step, _from_bfloat16_arrays)
    if not mixed and backend.training_algorithm:
        return _with_products(step, functools.partial(_by_algorithm, backend.training_algorithm))
    return step


def _from_bfloat16_arrays(
    left: Array, right: Array, *, dimension_numbers: Any, precision: Any, **options: Any
) -> Array:
    """XLA's CPU compiler ignores an algorithm. Its bfloat16 kernels need two arrays of that type.

    In jax 0.10 the sum must also run along the left one's last axis, or both are widened again.
    """
    if precision != MIXED:  # the task has asked for another
        return lax.dot_general(left, right, dimension_numbers, precision, **options)
    summed, batch = dimension_numbers
    orders = [
        (*its_batch, *(axis for axis in range(array.ndim) if axis not in (*its_batch, *its_sum)), *its_sum)
        for array, its_sum, its_batch in zip((left, right), summed, batch, strict=True)
    ]
    left_fits, right_fits = (list(order) == sorted(order) for order in orders)
    if right_fits and not left_fits:  # as in a gradient, whose next step transposes the result back
        swapped = _from_bfloat16_arrays(right, left, dimension_numbers=(summed[::-1], batch[::-1]), precision=MIXED)
        of_right = range(len(batch[1]), right.ndim - len(summed[1]))
        return jnp.moveaxis(swapped, of_right, range(-len(of_right), 0))
    axes = (range(left.ndim - len(summed[0]), left.ndim), summed[1]), (range(len(batch[0])), batch[1])
    product = functools.partial(
        lax.dot_general, dimension_numbers=axes, precision="default", preferred_element_type=jnp.float32
    )
    # XLA would otherwise fold the transposes before and after it into the product.
    return in_a_branch(product, left.transpose(orders[0]).astype(jnp.bfloat16), right.astype(jnp.bfloat16))


def _by_algorithm(algorithm: str, left: Array, right: Array, *, precision: Any, **options: Any) -> Array:
    (summed, _), (batch, _) = options["dimension_numbers"]
    depth, count = (math.prod(left.shape[axis] for axis in axes) for axes in (summed, batch))
    is_large = min(left.size, right.size) >= _SHORTEST_SIDE * depth * count and depth >= _SHORTEST_SIDE
    is_full = precision == (lax.Precision.HIGHEST,) * 2
    return lax.dot_general(left, right, precision=algorithm if is_large and is_full else precision, **options)


def _with_products(function: Callable[..., Any], product: Product) -> Callable[..., Any]:
    def replaced(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_replaced(traced, product))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return replaced


def _replaced(program: Any, product: Product) -> Any:
    """A jaxpr with `product` for each float32 `dot_general`, also within its loops and calls."""
    if not isinstance(program, core.Jaxpr | core.ClosedJaxpr):
        return program
    if not isinstance(program, core.Jaxpr):
        return program.replace(jaxpr=_replaced(program.jaxpr, product))

    def replace(equation: Any) -> Any:
        variables = (*equation.invars, *equation.outvars)
        if equation.primitive is lax.dot_general_p and all(each.aval.dtype == jnp.float32 for each in variables):
            call = jax.jit(functools.partial(product, **equation.params))
            [new] = jax.make_jaxpr(call)(*(operand.aval for operand in equation.invars)).eqns
            return new.replace(invars=equation.invars, outvars=equation.outvars)
        inner = {
            name: tuple(_replaced(each, product) for each in value) if name == "branches" else _replaced(value, product)
            for name, value in equation.params.items()
        }
        return equation.replace(params=inner)

    return program.replace(eqns=[replace(equation) for equation in program.eqns])
