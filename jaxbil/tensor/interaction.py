"""The one object that every bilinear layer reduces to."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_floats, as_inputs, einsum, pytree


@pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Interaction:
    """The function `out @ ((left @ x) * (right @ x)) + linear @ x + constant`, kept factored.

    Spectra, ranks and similarity describe the quadratic part; `homogeneous` folds the rest in.

    >>> product = Interaction(left=[[1, 0]], right=[[0, 1]], out=[[1]])
    >>> product([3, 4]).tolist()
    [12.0]
    >>> product.matrices().tolist()
    [[[0.0, 0.5], [0.5, 0.0]]]
    """

    left: Float[Array, "hidden inputs"]
    right: Float[Array, "hidden inputs"]
    out: Float[Array, "outputs hidden"]
    linear: Float[Array, "outputs inputs"] | None
    constant: Float[Array, " outputs"] | None

    def __init__(self, left: Any, right: Any, out: Any, linear: Any = None, constant: Any = None) -> None:
        left = as_floats("left", left, hidden=None, inputs=None)
        hidden, inputs = left.shape
        right = as_floats("right", right, hidden=hidden, inputs=inputs)
        out = as_floats("out", out, outputs=None, hidden=hidden)
        if linear is not None:
            linear = as_floats("linear", linear, outputs=len(out), inputs=inputs)
        if constant is not None:
            constant = as_floats("constant", constant, outputs=len(out))
        vars(self).update(left=left, right=right, out=out, linear=linear, constant=constant)

    @property
    def n_inputs(self) -> int:
        return self.left.shape[-1]

    @property
    def n_hidden(self) -> int:
        return self.left.shape[-2]

    @property
    def n_outputs(self) -> int:
        return self.out.shape[-2]

    def __repr__(self) -> str:
        return f"Interaction(inputs={self.n_inputs}, hidden={self.n_hidden}, outputs={self.n_outputs})"

    def __call__(self, x: Any) -> Float[Array, "... outputs"]:
        x = as_inputs(x, self.n_inputs)
        hidden = einsum("hi,...i->...h", self.left, x) * einsum("hi,...i->...h", self.right, x)
        return plus_affine(einsum("oh,...h->...o", self.out, hidden), x, self.linear, self.constant)

    def matrices(self) -> Float[Array, "outputs inputs inputs"]:
        """Each output's symmetric matrix Q, whose `x @ Q @ x` is the quadratic part."""
        return symmetric_matrices(self.left.T, self.right, self.out)

    def select(self, outputs: Any) -> "Interaction":
        """Some of the outputs: an index, a list of indices, a slice or a mask."""
        try:
            rows = np.atleast_1d(np.arange(self.n_outputs)[outputs])
        except (IndexError, TypeError) as error:
            raise InputError(f"Select among outputs 0 to {self.n_outputs - 1}; got {outputs!r}.") from error
        out, linear, constant = jax.tree.map(lambda a: a[rows], (self.out, self.linear, self.constant))
        return Interaction(self.left, self.right, out, linear, constant)

    def compose(self, *, before: Any = None, after: Any = None) -> "Interaction":
        """The function `after @ self(before @ x)`.

        `before` is [inputs, new inputs], such as an embedding or an SAE's decoder.
        `after` is [new outputs, outputs], such as a class head or an SAE's encoder.
        """
        left, right, out, linear, constant = self.left, self.right, self.out, self.linear, self.constant
        if before is not None:
            before = as_floats("before", before, inputs=self.n_inputs, new_inputs=None)
            left, right, linear = jax.tree.map(lambda a: einsum("ai,ij->aj", a, before), (left, right, linear))
        if after is not None:
            after = as_floats("after", after, new_outputs=None, outputs=self.n_outputs)
            out, linear, constant = jax.tree.map(lambda a: einsum("po,o...->p...", after, a), (out, linear, constant))
        return Interaction(left, right, out, linear, constant)

    def homogeneous(self) -> "Interaction":
        """The same function as a pure quadratic form of `[*x, 1]`.

        Its spectrum depends on the units of x, since the new coordinate stays 1 when x is rescaled.
        """
        outputs, inputs = self.n_outputs, self.n_inputs
        linear = jnp.zeros((outputs, inputs), self.out.dtype) if self.linear is None else self.linear
        constant = jnp.zeros(outputs, self.out.dtype) if self.constant is None else self.constant
        # One more hidden unit per coordinate, which multiplies it by the constant one.
        coordinates = jnp.eye(inputs + 1, dtype=self.left.dtype)
        ones = jnp.tile(coordinates[-1], (inputs + 1, 1))
        left, right = (jnp.pad(side, ((0, 0), (0, 1))) for side in (self.left, self.right))
        return Interaction(
            jnp.vstack([left, coordinates]),
            jnp.vstack([right, ones]),
            jnp.column_stack([self.out, linear, constant]),
        )


def product_of_affine(weight: Array, bias: Array | None, out: Array) -> Interaction:
    """The form of `out @ (left * right)`, where `weight @ x + bias` is left over right."""
    left, right = jnp.split(weight, 2)
    if bias is None:
        return Interaction(left, right, out)
    left_bias, right_bias = jnp.split(as_floats("bias", bias), 2)
    linear = einsum("oh,hi->oi", out, right_bias[:, None] * left + left_bias[:, None] * right)
    return Interaction(left, right, out, linear, einsum("oh,h->o", out, left_bias * right_bias))


def plus_affine(y: Array, x: Array, linear: Array | None, constant: Array | None) -> Array:
    y = y if linear is None else y + einsum("oi,...i->...o", linear, x)
    return y if constant is None else y + constant


@jax.jit
def symmetric_matrices(
    columns: Float[Array, "inputs hidden"],
    right: Float[Array, "hidden inputs"],
    out: Float[Array, "outputs hidden"],
) -> Float[Array, "outputs inputs inputs"]:
    """`columns` is `left` transposed."""

    def one(weights: Array) -> Array:
        matrix = einsum("ih,hj->ij", columns * weights, right)
        return matrix / 2 + matrix.T / 2

    # One output at a time: all at once would hold an [outputs, hidden, inputs] product.
    return jax.lax.map(one, out)
