"""Tokens times a weight matrix that is stored in another type, at the speed of one that is not.

XLA's CPU kernels need operands of one type. Left alone, it converts all of a program's matrices first, into scratch
memory that it allocates at each call. glibc maps more than 32 MiB afresh every time, and those page faults cost several
times as much as converting. So on a CPU each matrix is converted when its turn comes, and a large one block by block.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxbil.runtime import backends
from jaxbil.tensor.arrays import einsum, in_a_branch

_BLOCK_NUMBERS = 2**20  # of a matrix, which then stay in cache between their conversion and their product


def times_matrix(x: Array, weight: Array, *, transposed: bool, in_bfloat16: bool) -> Array:
    """[tokens, outputs], in the type of `x`. `weight` is [outputs, inputs], or [inputs, outputs] if `transposed`."""
    subscripts = "ti,io->to" if transposed else "ti,oi->to"
    operands = jnp.bfloat16 if in_bfloat16 else x.dtype

    def product(x: Array, weight: Array) -> Array:
        return einsum(subscripts, x.astype(operands), weight.astype(operands), result=x.dtype)

    if weight.dtype == operands or not _is_one_cpu():
        return product(x, weight)
    return _differentiated_as(product, functools.partial(_in_blocks, product, int(transposed)))(x, weight)


def kept_apart(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, which a CPU neither fuses with the code around it nor starts before all arrays are ready."""
    if not _is_one_cpu():
        return function(*arrays)
    return _differentiated_as(function, functools.partial(in_a_branch, function))(*arrays)


def _is_one_cpu() -> bool:
    """On several devices, loops and branches would get in the way of splitting the arrays."""
    return backends.current().is_host and jax.local_device_count() == 1


def _in_blocks(product: Callable[[Array, Array], Array], axis: int, x: Array, weight: Array) -> Array:
    """`axis` is that of the weight's outputs."""
    outputs = weight.shape[axis]
    size = 64 * math.ceil(_BLOCK_NUMBERS / x.shape[1] / 64)
    if outputs <= 2 * size:  # blocks would cost a copy of the result, and spare little
        return in_a_branch(product, x, weight)

    def add_block(index: Array, y: Array) -> Array:
        # Without the barrier, jax 0.10 widens all of a bfloat16 matrix before the loop.
        matrix, start = lax.optimization_barrier((weight, jnp.minimum(index * size, outputs - size)))
        block = lax.dynamic_slice_in_dim(matrix, start, size, axis)
        return lax.dynamic_update_slice_in_dim(y, product(x, block), start, 1)

    return lax.fori_loop(0, math.ceil(outputs / size), add_block, jnp.zeros((len(x), outputs), x.dtype))


def _differentiated_as(plain: Callable[..., Array], fast: Callable[..., Array]) -> Callable[..., Array]:
    """`fast`, for which a derivative runs `plain`. It would otherwise carry every block's values back."""

    def jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        varied = {place: tangent for place, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}

        def of_varied(values: dict[int, Array]) -> Array:
            return plain(*(values.get(place, primal) for place, primal in enumerate(primals)))

        return jax.jvp(of_varied, ({place: primals[place] for place in varied},), (varied,))

    wrapped = jax.custom_jvp(fast)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped
