"""Eigenvalues and eigenvectors of each output's interaction matrix."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_count, as_floats, as_inputs, einsum, pytree


@pytree
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Spectrum:
    """Eigenpairs by descending magnitude: `vectors[o, i]` is the unit eigenvector for `values[o, i]`.

    An eigenvector's largest entry is positive; of entries within 0.1% of the largest, the first is.
    From `decompose`, `residuals` holds each pair's `|Q v - value v|`, and `converged` whether that is
    within the tolerance. In a spectrum built by hand they are None.
    """

    values: Float[Array, "outputs k"]
    vectors: Float[Array, "outputs k inputs"]
    residuals: Float[Array, "outputs k"] | None
    converged: Bool[Array, "outputs k"] | None

    def __init__(self, values: Any, vectors: Any, residuals: Any = None, converged: Any = None) -> None:
        values = as_floats("values", values, outputs=None, k=None)
        vectors = as_floats("vectors", vectors, outputs=len(values), k=values.shape[1], inputs=None)
        if residuals is not None:
            residuals = as_floats("residuals", residuals, outputs=len(values), k=values.shape[1])
        if converged is not None:
            converged = as_floats("converged", converged, outputs=len(values), k=values.shape[1]) > 0
        vars(self).update(values=values, vectors=vectors, residuals=residuals, converged=converged)

    @property
    def k(self) -> int:
        return self.values.shape[-1]

    def __repr__(self) -> str:
        return f"Spectrum(outputs={self.values.shape[-2]}, k={self.k}, inputs={self.vectors.shape[-1]})"

    def __call__(self, x: Any) -> Float[Array, "... outputs"]:
        """The quadratic part of each output, as far as these eigenpairs describe it."""
        return self.terms(x).sum(-1)

    def terms(self, x: Any) -> Float[Array, "... outputs k"]:
        """What each eigenpair adds to its output: `value * (vector @ x) ** 2`."""
        return self.values * einsum("oki,...i->...ok", self.vectors, as_inputs(x, self.vectors.shape[-1])) ** 2

    def truncate(self, k: int) -> Self:
        """The `k` eigenpairs of largest magnitude."""
        k = as_count("k", k, self.k)
        return jax.tree.map(lambda array: array[:, :k], self)


def effective_rank(spectrum: Spectrum) -> Float[Array, " outputs"]:
    """`sum(|values|) ** 2 / sum(values ** 2)` for each output, or NaN where all its eigenvalues are zero.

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
    sizes /= sizes.max(-1, keepdims=True)  # so that squaring neither overflows nor vanishes
    return sizes.sum(-1) ** 2 / (sizes**2).sum(-1)


def with_fixed_signs(vectors: np.ndarray) -> np.ndarray:
    # The margin keeps rounding from choosing between entries of equal size.
    sizes = np.abs(vectors)
    leader = np.argmax(sizes >= 0.999 * sizes.max(-1, keepdims=True), axis=-1, keepdims=True)
    return vectors * np.sign(np.take_along_axis(vectors, leader, -1))


def require_spectrum(spectrum: object) -> None:
    if not isinstance(spectrum, Spectrum):
        raise InputError(f"Expected a Spectrum; got {type(spectrum).__name__}. Pass decompose(form).")
