"""Eigenvalues and eigenvectors of each output's interaction matrix."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxbil.errors import InputError
from jaxbil.runtime.resources import format_bytes, resolve_budget
from jaxbil.tensor.arrays import as_count, as_floats, as_inputs, einsum, pytree
from jaxbil.tensor.interaction import Interaction, plus_affine

_PER_PAIR = ("values", "vectors", "residuals", "converged", "duals", "lengths")


@pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Spectrum:
    """Eigenpairs by descending magnitude: `vectors[o, i]` is the unit eigenvector for `values[o, i]`.

    An eigenvector's largest entry is positive; of entries within 0.1% of the largest, the first is.
    From `decompose`, `residuals` holds each pair's `|Q v - value v|`, and `converged` whether that is
    within the tolerance. In a spectrum built by hand they are None. `linear` and `constant` are the form's.

    The vectors are orthonormal unless one of two fields says otherwise. Either way, the spectrum reads inputs rightly.

    Attributes:
        duals: in a metric S, the input patterns `vectors @ S`. The vectors are then orthonormal in S alone.
        lengths: after `mapped_back`, the length of each vector before it was scaled to 1.
    """

    values: Float[Array, "outputs k"]
    vectors: Float[Array, "outputs k inputs"]
    residuals: Float[Array, "outputs k"] | None
    converged: Bool[Array, "outputs k"] | None
    linear: Float[Array, "outputs inputs"] | None
    constant: Float[Array, " outputs"] | None
    duals: Float[Array, "outputs k inputs"] | None = None
    lengths: Float[Array, "outputs k"] | None = None

    def __init__(
        self,
        values: Any,
        vectors: Any,
        *,
        residuals: Any = None,
        converged: Any = None,
        linear: Any = None,
        constant: Any = None,
        duals: Any = None,
        lengths: Any = None,
    ) -> None:
        values = as_floats("values", values, outputs=None, k=None)
        outputs, k = values.shape
        vectors = as_floats("vectors", vectors, outputs=outputs, k=k, inputs=None)
        inputs = vectors.shape[2]
        vars(self).update(
            values=values,
            vectors=vectors,
            residuals=None if residuals is None else as_floats("residuals", residuals, outputs=outputs, k=k),
            converged=None if converged is None else as_floats("converged", converged, outputs=outputs, k=k) > 0,
            linear=None if linear is None else as_floats("linear", linear, outputs=outputs, inputs=inputs),
            constant=None if constant is None else as_floats("constant", constant, outputs=outputs),
            duals=None if duals is None else as_floats("duals", duals, outputs=outputs, k=k, inputs=inputs),
            lengths=None if lengths is None else as_floats("lengths", lengths, outputs=outputs, k=k),
        )

    @property
    def k(self) -> int:
        return self.values.shape[-1]

    def __repr__(self) -> str:
        basis = ", mapped back" if self.lengths is not None else ", in a metric" if self.duals is not None else ""
        return f"Spectrum(outputs={self.values.shape[-2]}, k={self.k}, inputs={self.vectors.shape[-1]}{basis})"

    def __call__(self, x: Any) -> Float[Array, "... outputs"]:
        """Each output, as far as these eigenpairs describe it. With all of them, this is `form(x)`."""
        x = as_inputs(x, self.vectors.shape[-1])
        return plus_affine(self.terms(x).sum(-1), x, self.linear, self.constant)

    def terms(self, x: Any) -> Float[Array, "... outputs k"]:
        """What each eigenpair adds to its output: `value * (vector @ x) ** 2`, with each vector at its own length."""
        return self.values * einsum("oki,...i->...ok", readers(self), as_inputs(x, self.vectors.shape[-1])) ** 2

    def truncate(self, k: int) -> Self:
        """The `k` eigenpairs of largest magnitude."""
        k = as_count("k", k, self.k)
        per_pair = {name: getattr(self, name) for name in _PER_PAIR}
        return dataclasses.replace(self, **jax.tree.map(lambda array: array[:, :k], per_pair))

    def interaction(self) -> Interaction:
        """These eigenpairs as a form, with a hidden unit each. Its `out` has outputs x outputs x k entries."""
        outputs, k, inputs = self.vectors.shape
        if (size := outputs**2 * k * self.values.itemsize) > resolve_budget(None):
            raise InputError(
                f"That form would take {format_bytes(size)}. Call the spectrum itself, or select outputs first."
            )
        vectors = readers(self).reshape(-1, inputs)
        out = (jnp.eye(outputs, dtype=vectors.dtype)[..., None] * self.values).reshape(outputs, -1)
        return Interaction(vectors, vectors, out, self.linear, self.constant)


def readers(spectrum: Spectrum) -> Float[Array, "outputs k inputs"]:
    """The rows r for which each term is `value * (r @ x) ** 2`."""
    return spectrum.vectors if spectrum.lengths is None else spectrum.vectors * spectrum.lengths[..., None]


def effective_rank(spectrum: Spectrum) -> Float[Array, " outputs"]:
    """`sum(|values|) ** 2 / sum(values ** 2)` for each output, or NaN where all its eigenvalues are zero.

    It is the rank in the basis of the eigenvalues: in their metric, or after `mapped_back` in the embedding.

    >>> effective_rank(Spectrum([[2, -2, 0]], [jnp.eye(3)])).tolist()
    [2.0]
    """
    require_spectrum(spectrum)
    inputs = spectrum.vectors.shape[-1]
    if spectrum.k < inputs:
        raise InputError(
            f"Effective rank needs every eigenvalue, and this spectrum is truncated to {spectrum.k} of {inputs}. "
            "Call decompose(form) without k."
        )
    sizes = jnp.abs(spectrum.values)
    # Scaled so that squaring neither overflows nor vanishes. The rank ignores scale, so the gradient may too.
    largest = jax.lax.stop_gradient(sizes.max(-1, keepdims=True))
    zero = largest == 0
    # A zero output computes on ones: its 0 / 0 would put NaN into the gradient even where it is not used.
    sizes = jnp.where(zero, 1, sizes / jnp.where(zero, 1, largest))
    ranks = sizes.sum(-1) ** 2 / (sizes**2).sum(-1)
    return jnp.where(zero[..., 0], jnp.nan, ranks)


def with_fixed_signs(vectors: np.ndarray) -> np.ndarray:
    # The margin keeps rounding from choosing between entries of equal size.
    sizes = np.abs(vectors)
    leader = np.argmax(sizes >= 0.999 * sizes.max(-1, keepdims=True), axis=-1, keepdims=True)
    return vectors * np.sign(np.take_along_axis(vectors, leader, -1))


def require_spectrum(spectrum: object) -> None:
    if not isinstance(spectrum, Spectrum):
        raise InputError(f"Expected a Spectrum; got {type(spectrum).__name__}. Pass decompose(form).")
