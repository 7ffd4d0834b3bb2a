"""The one object that every bilinear layer reduces to."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbil.errors import InputError
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.arrays import as_floats, as_inputs, einsum, pytree


class Readout(NamedTuple):
    """`out` as the product `after @ inner`, for many outputs that are all read from a few."""

    after: Float[Array, "outputs inner"]
    inner: Float[Array, "inner hidden"]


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
    # Not a field: a form's pytree and its `dataclasses.replace` hold the product, however the form was made.
    _readout: ClassVar[Readout | None] = None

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

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A form that keeps `out` factored multiplies it on first use."""
            if name != "out" or self._readout is None:
                raise AttributeError(f"'Interaction' object has no attribute {name!r}", name=name, obj=self)
            with jax.ensure_compile_time_eval():  # so that what is kept is no tracer
                vars(self)["out"] = einsum("po,oh->ph", *self._readout)
            return self.out

    @property
    def n_inputs(self) -> int:
        return self.left.shape[-1]

    @property
    def n_hidden(self) -> int:
        return self.left.shape[-2]

    @property
    def n_outputs(self) -> int:
        return (self.out if self._readout is None else self._readout.after).shape[-2]

    def __repr__(self) -> str:
        return f"Interaction(inputs={self.n_inputs}, hidden={self.n_hidden}, outputs={self.n_outputs})"

    def __call__(self, x: Any) -> Float[Array, "... outputs"]:
        x = as_inputs(x, self.n_inputs)
        hidden = einsum("hi,...i->...h", self.left, x) * einsum("hi,...i->...h", self.right, x)
        return plus_affine(read_out(self, hidden), x, self.linear, self.constant)

    def matrices(self) -> Float[Array, "outputs inputs inputs"]:
        """Each output's symmetric matrix Q, whose `x @ Q @ x` is the quadratic part."""
        needed = self.n_outputs * self.n_inputs**2 * self.left.dtype.itemsize
        require_memory(needed, f"Building the matrices of {self}", "Select outputs first, or call decompose with k.")
        return symmetric_matrices(self.left.T, self.right, self.out)

    def select(self, outputs: Any) -> "Interaction":
        """Some of the outputs: an index, a list of indices, a slice or a mask."""
        try:
            rows = np.atleast_1d(np.arange(self.n_outputs)[outputs])
        except (IndexError, TypeError) as error:
            raise InputError(f"Select among outputs 0 to {self.n_outputs - 1}; got {outputs!r}.") from error
        linear, constant = _rows_of((self.linear, self.constant), rows)
        if self._readout is None or rows.ndim != 1 or not rows.size:
            return Interaction(self.left, self.right, _rows_of(self.out, rows), linear, constant)
        readout = self._readout._replace(after=_rows_of(self._readout.after, rows))
        return _with_out(self.left, self.right, readout, linear, constant)

    def compose(self, *, before: Any = None, after: Any = None) -> "Interaction":
        """The function `after @ self(before @ x)`.

        `before` is [inputs, new inputs], such as an embedding or an SAE's decoder.
        `after` is [new outputs, outputs], such as a class head or an SAE's encoder. If it adds outputs, it is kept
        as a factor of its own: `out` is multiplied only if you read it.
        """
        left, right, linear, constant = self.left, self.right, self.linear, self.constant
        out = _out_as_kept(self)
        if before is not None:
            before = as_floats("before", before, inputs=self.n_inputs, new_inputs=None)
            left, right, linear = jax.tree.map(lambda a: einsum("ai,ij->aj", a, before), (left, right, linear))
        if after is not None:
            after = as_floats("after", after, new_outputs=None, outputs=self.n_outputs)
            linear, constant = jax.tree.map(lambda a: einsum("po,o...->p...", after, a), (linear, constant))
            if isinstance(out, Readout):
                out = out._replace(after=einsum("po,oi->pi", after, out.after))
            else:
                out = Readout(after, out) if len(after) > len(out) else einsum("po,oh->ph", after, out)
        return _with_out(left, right, out, linear, constant)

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


@jax.jit
def _rows_of(arrays: Any, rows: np.ndarray | Array) -> Any:
    """As one program, where plain indexing would compile several."""
    return jax.tree.map(lambda array: array[rows], arrays)


def readout_of(form: Interaction) -> Readout | None:
    """The factors of `form.out`, if `compose` kept them."""
    return form._readout


def read_out(form: Interaction, hidden: Float[Array, "... hidden"]) -> Float[Array, "... outputs"]:
    """`hidden @ form.out.T`, which leaves a factored `out` unbuilt."""
    if form._readout is None:
        return einsum("oh,...h->...o", form.out, hidden)
    return einsum("oi,...i->...o", form._readout.after, einsum("ih,...h->...i", form._readout.inner, hidden))


def with_affine(form: Interaction, linear: Array | None, constant: Array | None) -> Interaction:
    """The same quadratic part with these terms. Unlike `dataclasses.replace`, it leaves a factored `out` unbuilt."""
    return _with_out(form.left, form.right, _out_as_kept(form), linear, constant)


def plus_terms(form: Interaction, linear: Array | None = None, constant: Array | None = None) -> Interaction:
    """The form with these added to its own linear and constant terms."""

    def total(term: Array | None, added: Array | None) -> Array | None:
        return term if added is None else added if term is None else term + added

    return with_affine(form, total(form.linear, linear), total(form.constant, constant))


def shifted(form: Interaction, offset: Array) -> Interaction:
    """The function `form(x + offset)`."""
    at_left, at_right = (einsum("hi,i->h", side, offset)[:, None] for side in (form.left, form.right))
    slope = einsum("oh,hi->oi", form.out, at_right * form.left + at_left * form.right)
    return plus_terms(with_affine(form, form.linear, form(offset)), slope)


def with_sides(form: Interaction, left: Any, right: Any) -> Interaction:
    """As `with_affine`, for other hidden units of the same shape."""
    return _with_out(jnp.asarray(left), jnp.asarray(right), _out_as_kept(form), form.linear, form.constant)


def _out_as_kept(form: Interaction) -> Array | Readout:
    return form.out if form._readout is None else form._readout


def _with_out(
    left: Array, right: Array, out: Array | Readout, linear: Array | None, constant: Array | None
) -> Interaction:
    if not isinstance(out, Readout):
        return Interaction(left, right, out, linear, constant)
    if any(isinstance(factor, jax.core.Tracer) for factor in out):
        return Interaction(left, right, einsum("po,oh->ph", *out), linear, constant)
    form = object.__new__(Interaction)
    vars(form).update(left=left, right=right, linear=linear, constant=constant, _readout=out)
    return form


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
