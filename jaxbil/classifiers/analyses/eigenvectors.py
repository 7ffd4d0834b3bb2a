"""Eigenvectors as pictures, and numbers for what the reproduction study judges by eye."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from threadpoolctl import threadpool_limits

from jaxbil.errors import InputError
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.tensor.arrays import as_floats, einsum
from jaxbil.tensor.decomposition import Solve
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum, effective_rank, readers, require_spectrum

STROKES = 20
_STROKE_IMAGES = 500  # a class


def within_span(form: Interaction, embed: Array) -> tuple[Interaction, Array]:
    """`form.compose(before=embed)` as a function of `x @ basis`, and that orthonormal basis.

    The basis spans the embedding's rows, which keeps the eigenproblem at the embedding's width.
    """
    basis, triangle = jnp.linalg.qr(embed.T)
    return form.compose(before=triangle.T), basis


def decompose_through(form: Interaction, embed: Float[Array, "width inputs"], solve: Solve) -> tuple[Spectrum, Array]:
    """The spectrum of `form.compose(before=embed)` without its null space, and its effective ranks.

    It can be compiled, and so leaves the signs unfixed.
    """
    narrow, basis = within_span(form, embed)
    small = solve(narrow)
    vectors = einsum("okw,iw->oki", small.vectors, basis)
    linear = None if form.linear is None else einsum("ow,wi->oi", form.linear, embed)
    return Spectrum(small.values, vectors, linear=linear, constant=form.constant), effective_rank(small)


def mapped_back(spectrum: Spectrum, embed: Any) -> Spectrum:
    """The reproduction study's pixel pictures: embedding-basis eigenvectors times `embed`, each scaled to unit length.

    They are not orthogonal, and keep the eigenvalues and the order of the embedding basis. The result holds their
    `lengths`, so that on an input x it gives `spectrum(embed @ x)`. Duals have no such map, and are dropped.
    """
    require_spectrum(spectrum)
    embed = as_floats("embed", embed, width=spectrum.vectors.shape[-1], inputs=None)
    pictures = einsum("okw,wi->oki", readers(spectrum), embed)
    # The norm of a zero picture has no gradient, so such a picture never reaches it.
    is_zero = ~pictures.any(axis=-1, keepdims=True)
    sizes = jnp.linalg.norm(jnp.where(is_zero, 1, pictures), axis=-1, keepdims=True)
    return Spectrum(
        spectrum.values,
        pictures / jnp.where(sizes > 0, sizes, 1),
        linear=None if spectrum.linear is None else einsum("ow,wi->oi", spectrum.linear, embed),
        constant=spectrum.constant,
        lengths=jnp.where(is_zero, 0, sizes)[..., 0],
    )


def leading(spectrum: Spectrum, sign: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Values and vectors of each output's `count` largest eigenpairs of one sign; NaN where it has fewer."""
    signed = sign * np.asarray(spectrum.values)
    order = np.argsort(-signed, axis=1, kind="stable")[:, :count]
    sizes = np.take_along_axis(signed, order, 1)
    vectors = np.take_along_axis(np.asarray(spectrum.vectors), order[..., None], 1)
    return np.where(sizes > 0, sign * sizes, np.nan), np.where(sizes[..., None] > 0, vectors, np.nan)


def at_most(spectrum: Spectrum, k: int) -> Spectrum:
    """Each output's first `k` eigenpairs, or all if it has fewer."""
    return spectrum.truncate(min(k, spectrum.k))


def localisation(vectors: Any, image_shape: Sequence[int]) -> np.ndarray:
    """For each vector, the share of its squared weight in the fullest window a third as high and wide as the image.

    A single stroke scores near 1, and a pattern spread evenly about 0.1. A zero vector scores NaN.

    >>> localisation([[1] * 9, [1] + [0] * 8], (3, 3)).round(2).tolist()
    [0.11, 1.0]
    """
    squares = np.asarray(as_floats("vectors", vectors), np.float64) ** 2
    if len(image_shape) not in (2, 3) or squares.shape[-1:] != (np.prod(image_shape),):
        raise InputError(f"Vectors of {list(squares.shape)} do not make images of {list(image_shape)}.")
    images = squares.reshape(*squares.shape[:-1], *image_shape[:2], -1).sum(-1)
    window = [max(1, round(side / 3)) for side in image_shape[:2]]
    fullest = np.lib.stride_tricks.sliding_window_view(images, window, (-2, -1)).sum((-2, -1)).max((-2, -1))
    return fullest / np.where(squares.any(-1), squares.sum(-1), np.nan)


def class_templates(x: np.ndarray, y: np.ndarray, classes: int) -> Float[np.ndarray, "classes inputs"]:
    """What sets each class apart: its mean image minus the mean of all images."""
    overall = x.mean(0, dtype=np.float64)
    means = [x[y == label].mean(0, dtype=np.float64) if label in y else overall for label in range(classes)]
    return np.stack(means) - overall


def template_match(vectors: Float[np.ndarray, "classes inputs"], templates: np.ndarray) -> float:
    """The share of classes whose vector is closer, by |cos|, to its own template than to any other."""
    units = templates / np.maximum(np.linalg.norm(templates, axis=1, keepdims=True), 1e-30)
    closeness = np.abs(vectors @ units.T)
    is_matched = closeness.argmax(1) == np.arange(len(vectors))
    return float(np.mean(is_matched & np.isfinite(closeness).all(1)))


def class_strokes(x: np.ndarray, y: np.ndarray, classes: int) -> list[Float[np.ndarray, "strokes inputs"]]:
    """For each class, orthonormal rows that span the directions in which its images have most of their ink."""

    def of_class(label: int) -> np.ndarray:
        images = x[np.flatnonzero(y == label)[:_STROKE_IMAGES]].astype(np.float64)
        sizes, mixes = np.linalg.eigh(images @ images.T)
        kept = np.flatnonzero(sizes > 1e-10 * sizes.max(initial=0))[-STROKES:]
        return (mixes[:, kept] / np.sqrt(sizes[kept])).T @ images

    with threadpool_limits(1, "blas"):
        return list(in_threads(of_class, range(classes), cpu_cores()))


def stroke_shares(vectors: Float[np.ndarray, "classes inputs"], strokes: Sequence[np.ndarray]) -> tuple[float, float]:
    """The mean share of each class's unit vector, by squared length, among its own strokes and among another class's.

    White noise has little of either, and a smooth blob as much of both. A class with no vector counts as 0.
    """
    seen = [label for label, span in enumerate(strokes) if len(span)]
    known = np.nan_to_num(vectors[seen])
    shares = np.stack([np.sum((known @ strokes[label].T) ** 2, 1) for label in seen])
    is_same_class = np.eye(len(seen), dtype=bool)
    return float(shares[is_same_class].mean()), float(shares[~is_same_class].mean()) if len(seen) > 1 else np.nan


def roughness(images: Float[np.ndarray, "count height width *channels"]) -> float:
    """The squared steps between neighbouring pixels, as a share of what white noise has: 0 is flat."""
    images = images[np.isfinite(images).reshape(len(images), -1).all(1)]
    steps = np.concatenate([np.diff(images, axis=axis).ravel() for axis in (1, 2)])
    return float(np.mean(steps**2) / (2 * np.mean(images**2))) if steps.size else np.nan
