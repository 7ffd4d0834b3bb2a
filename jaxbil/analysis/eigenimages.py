"""Eigenvectors as pictures, and numbers for what the study judges by eye."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum, effective_rank, with_fixed_signs


def decompose_through(form: Interaction, embed: Float[Array, "width inputs"]) -> tuple[Spectrum, Array]:
    """The spectrum of `form.compose(before=embed)` without its null space, and its effective ranks.

    A QR of the embedding keeps the eigenproblem at the embedding's width.
    """
    basis, triangle = jnp.linalg.qr(embed.T)
    small = decompose(form.compose(before=triangle.T), progress=False)
    vectors = with_fixed_signs(np.asarray(einsum("okw,iw->oki", small.vectors, basis)))
    linear = None if form.linear is None else einsum("ow,wi->oi", form.linear, embed)
    return Spectrum(small.values, vectors, linear=linear, constant=form.constant), effective_rank(small)


def leading(spectrum: Spectrum, sign: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Values and vectors of each output's `count` largest eigenpairs of one sign; NaN where it has fewer."""
    signed = sign * np.asarray(spectrum.values)
    order = np.argsort(-signed, axis=1, kind="stable")[:, :count]
    sizes = np.take_along_axis(signed, order, 1)
    vectors = np.take_along_axis(np.asarray(spectrum.vectors), order[..., None], 1)
    return np.where(sizes > 0, sign * sizes, np.nan), np.where(sizes[..., None] > 0, vectors, np.nan)


def class_templates(x: np.ndarray, y: np.ndarray, classes: int) -> Float[np.ndarray, "classes inputs"]:
    """What sets each class apart: its mean image minus the mean of all images."""
    overall = x.mean(0, dtype=np.float64)
    means = [x[y == label].mean(0, dtype=np.float64) if label in y else overall for label in range(classes)]
    return np.stack(means) - overall


def template_match(vectors: Float[np.ndarray, "classes inputs"], templates: np.ndarray) -> float:
    """The share of classes whose vector is closer, by |cos|, to its own template than to any other."""
    units = templates / np.maximum(np.linalg.norm(templates, axis=1, keepdims=True), 1e-30)
    closeness = np.abs(vectors @ units.T)
    own = closeness.argmax(1) == np.arange(len(vectors))
    return float(np.mean(own & np.isfinite(closeness).all(1)))


def roughness(images: Float[np.ndarray, "count height width"]) -> float:
    """The squared steps between neighbouring pixels, as a share of what white noise has: 0 is flat."""
    images = images[np.isfinite(images).all((1, 2))]
    steps = np.concatenate([np.diff(images, axis=axis).ravel() for axis in (1, 2)])
    return float(np.mean(steps**2) / (2 * np.mean(images**2))) if steps.size else np.nan
