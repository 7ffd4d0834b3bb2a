"""What eigenvectors do to predictions: the terms of one, the accuracy with a few, and masks that excite them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxbil.classifiers.analyses.eigenvectors import leading
from jaxbil.errors import InputError
from jaxbil.runtime import backends
from jaxbil.tensor.arrays import as_count, as_floats, as_labels, einsum
from jaxbil.tensor.interaction import plus_affine
from jaxbil.tensor.spectrum import Spectrum, readers, require_spectrum

_DECISIVE = 32  # eigenpairs a class, which settle over nine in ten of MNIST's test images
_SLACK = 1e-4  # for the rounding of the vectors and their overlaps


class Explanation(NamedTuple):
    """For each output, `logits == terms.sum(1) + rest`.

    Attributes:
        x: the input, [inputs].
        logits: [outputs].
        terms: the largest contributions `value * (vector @ x) ** 2`, by magnitude, [outputs, k].
        vectors: the eigenvectors behind them, at the lengths with which they read x, [outputs, k, inputs].
        rest: all other contributions, with those of biases and a residual path, [outputs].
    """

    x: np.ndarray
    logits: np.ndarray
    terms: np.ndarray
    vectors: np.ndarray
    rest: np.ndarray


def explain(spectrum: Spectrum, x: Any, k: int = 4) -> Explanation:
    """The `k` eigenvectors that move each output most on the single input `x`."""
    require_spectrum(spectrum)
    x = as_floats("x", x, inputs=spectrum.vectors.shape[-1])
    terms = np.asarray(spectrum.terms(x))
    order = np.argsort(-np.abs(terms), axis=1, kind="stable")[:, : min(as_count("k", k), spectrum.k)]
    logits = np.asarray(spectrum(x))
    largest = np.take_along_axis(terms, order, 1)
    vectors = np.take_along_axis(np.asarray(readers(spectrum)), order[..., None], 1)
    return Explanation(np.asarray(x), logits, largest, vectors, logits - largest.sum(1))


def truncation_accuracy(spectrum: Spectrum, x: Any, y: Any) -> Float[np.ndarray, " k"]:
    """Entry `i` is the accuracy on `x`, `y` when each class keeps its `i + 1` leading eigenpairs.

    Biases and a residual path stay whole.
    """
    require_spectrum(spectrum)
    x = as_floats("x", x, examples=None, inputs=spectrum.vectors.shape[-1])
    y = as_labels(y, len(x), len(spectrum.values))
    return np.asarray(truncation_hits(spectrum, x, jnp.asarray(y, int))) / len(x)


@functools.partial(jax.jit, static_argnames="is_orthonormal")
def truncation_hits(spectrum: Spectrum, x: Array, y: Any, is_orthonormal: bool = False) -> Array:
    """`truncation_accuracy` as counts, and without its checks, for use inside a compiled program.

    With orthonormal vectors, the later pairs are read only for the examples that they could still turn.
    """
    values, vectors = spectrum.values, readers(spectrum)
    start = plus_affine(jnp.zeros((len(x), len(values)), x.dtype), x, spectrum.linear, spectrum.constant)
    if not is_orthonormal or spectrum.k <= 2 * _DECISIVE:
        return _add_pairs(values, vectors, x, y, start)[0]

    early, logits, seen = _add_pairs(values[:, :_DECISIVE], vectors[:, :_DECISIVE], x, y, start)
    values, vectors = values[:, _DECISIVE:], vectors[:, _DECISIVE:]
    # By Bessel's inequality, the later squared overlaps add up to at most what is unseen of the squared length.
    reach = jnp.abs(values).max(1) * ((1 + _SLACK) * jnp.sum(x**2, 1, keepdims=True) - seen)
    is_own = jnp.arange(len(values)) == y[:, None]

    def lead(toward_own: Array) -> Array:
        own, others = jnp.where(is_own, logits + toward_own, 0), jnp.where(is_own, -jnp.inf, logits - toward_own)
        return own.sum(1) - others.max(1)

    stays_right = lead(-reach) > 0
    is_settled = stays_right | (lead(reach) < 0)
    order = jnp.argsort(is_settled)
    late = _add_pairs(values, vectors, x[order], jnp.where(is_settled, -1, y)[order], logits[order])[0]
    return jnp.concatenate([early, stays_right.sum() + late])


def _add_pairs(values: Array, vectors: Array, x: Array, y: Array, start: Array) -> tuple[Array, Array, Array]:
    """The hits as each pair joins the logits in `start`, the last logits, and the sums of the squared overlaps.

    An example with a label of -1 is no hit, and a block of only those is skipped.
    """
    outputs, k, inputs = vectors.shape
    by_rank = vectors.swapaxes(0, 1).reshape(-1, inputs)
    classes = jnp.arange(outputs)[:, None]

    def of_block(x: Array, y: Array, start: Array) -> tuple[Array, Array, Array]:
        def add(logits: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            logits += pair[0][:, None] * pair[1]
            # As `argmax`, which gives a tie to the first class, but several times faster on a CPU.
            own = jnp.where(classes == y, logits, 0).sum(0)
            return logits, jnp.sum(jnp.where(classes < y, logits < own, logits <= own).all(0) & (y >= 0))

        squares = einsum("ki,ib->kb", by_rank, x.T).reshape(k, outputs, -1) ** 2
        logits, hits = jax.lax.scan(add, start.T, (values.T, squares))
        return hits, logits.T, squares.sum(0).T

    def skipped(x: Array, y: Array, start: Array) -> tuple[Array, Array, Array]:
        return jnp.zeros(k, int), start, start

    rows = min(len(x), backends.current().matmul_columns)

    def in_blocks(array: Array, fill: int = 0) -> Array:
        padding = [(0, -len(x) % rows)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, constant_values=fill).reshape(-1, rows, *array.shape[1:])

    hits, logits, seen = jax.lax.map(
        lambda block: jax.lax.cond(block[1].max() >= 0, of_block, skipped, *block),
        (in_blocks(x), in_blocks(y, -1), in_blocks(start)),
    )
    return hits.sum(0), logits.reshape(-1, outputs)[: len(x)], seen.reshape(-1, outputs)[: len(x)]


def adversarial_masks(spectrum: Spectrum, output: int, *, count: int = 10, all_outputs: bool = False) -> np.ndarray:
    """Unit masks, [count, inputs]. Mask i excites the output's i-th positive eigenvector and none of its others.

    They are columns of the pseudoinverse of the `count` top positive eigenvectors, with `all_outputs` those of
    every output together. There are fewer if the output has fewer positive eigenvalues. Either sign works.
    """
    require_spectrum(spectrum)
    if output not in range(len(spectrum.values)):
        raise InputError(f"output must be from 0 to {len(spectrum.values) - 1}; got {output!r}.")
    values, vectors = leading(spectrum, +1, as_count("count", count))
    real = values > 1e-6 * np.abs(np.asarray(spectrum.values[:, :1]))
    if not real[output].any():
        raise InputError(f"Output {output} has no positive eigenvalue in this spectrum, so no mask can raise it.")
    owners = np.broadcast_to(np.arange(len(values))[:, None], values.shape)
    used = real & (all_outputs | (owners == output))
    masks = np.linalg.pinv(vectors[used].astype(np.float64)).T[owners[used] == output]
    return masks / np.linalg.norm(masks, axis=1, keepdims=True)


def most_mistaken(predictions: Sequence[np.ndarray], labels: np.ndarray, without: np.ndarray) -> np.ndarray:
    """The examples but for those in `without`, from that which most of these models get wrong. Ties keep their order.

    >>> most_mistaken([np.array([1, 0, 1, 1]), np.array([1, 0, 0, 1])], np.zeros(4), np.array([0])).tolist()
    [3, 2, 1]
    """
    others = np.delete(np.arange(len(labels)), without)
    right = sum((answers == labels for answers in predictions), np.zeros(len(labels), int))
    return others[np.argsort(right[others], kind="stable")]


def mask_effect(
    model: Callable[[Any], Any], x: Any, y: Any, mask: Any, target: int, strengths: Sequence[float] = range(6)
) -> pd.DataFrame:
    """For `x + strength * mask / |mask|`: the `accuracy`, and the share of other classes sent `to_target`.

    `model` is an `Interaction` or anything else that gives logits.
    """
    x, y = as_floats("x", x, examples=None, inputs=None), np.asarray(y)
    mask = np.asarray(as_floats("mask", mask, inputs=x.shape[1]))
    if y.shape != (len(x),):
        raise InputError(f"y must hold a label for each of the {len(x)} rows of x; got {list(y.shape)}.")
    unit, rows = mask / (np.linalg.norm(mask) or 1), []
    for strength in strengths:
        logits = np.asarray(model(x + strength * unit))
        if target not in range(logits.shape[-1]):
            raise InputError(f"target must be a class from 0 to {logits.shape[-1] - 1}; got {target!r}.")
        chosen = logits.argmax(-1)
        rows.append(
            {
                "strength": strength,
                "accuracy": np.mean(chosen == y),
                "to_target": np.mean(chosen[y != target] == target),
            }
        )
    return pd.DataFrame(rows)
