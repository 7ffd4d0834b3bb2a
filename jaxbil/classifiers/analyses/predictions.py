"""What eigenvectors do to predictions: the terms of one, the accuracy with a few, and masks that excite them."""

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


@jax.jit
def truncation_hits(spectrum: Spectrum, x: Array, y: Any) -> Array:
    """`truncation_accuracy` as counts, and without its checks, for use inside a compiled program."""
    outputs, k, inputs = spectrum.vectors.shape
    by_rank = readers(spectrum).swapaxes(0, 1).reshape(-1, inputs)
    classes = jnp.arange(outputs)[:, None]

    def of_block(block: tuple[Array, Array]) -> Array:
        x, y = block

        def add(logits: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            values, overlaps = pair
            logits += values[:, None] * overlaps**2
            # As `argmax`, which gives a tie to the first class, but several times faster on a CPU.
            own = jnp.where(classes == y, logits, 0).sum(0)
            return logits, jnp.sum(jnp.where(classes < y, logits < own, logits <= own).all(0) & (y >= 0))

        overlaps = einsum("ki,ib->kb", by_rank, x.T).reshape(k, outputs, -1)
        start = plus_affine(jnp.zeros_like(overlaps[0].T), x, spectrum.linear, spectrum.constant)
        return jax.lax.scan(add, start.T, (spectrum.values.T, overlaps))[1]

    rows = min(len(x), backends.current().matmul_columns)
    padding = -len(x) % rows
    x = jnp.pad(x, ((0, padding), (0, 0))).reshape(-1, rows, inputs)
    y = jnp.pad(y, (0, padding), constant_values=-1).reshape(-1, rows)
    return jax.lax.map(of_block, (x, y)).sum(0)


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
