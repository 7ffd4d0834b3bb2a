"""What eigenvectors do to predictions: the terms of one, the accuracy with a few, and masks that excite them."""

import functools
import math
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

_DECISIVE = 32  # eigenpairs a class, which after an epoch settle over nine in ten of MNIST's test images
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
    return np.asarray(truncation_hits(spectrum, x, jnp.asarray(y, int))[0]) / len(x)


@functools.partial(jax.jit, static_argnames="is_orthonormal")
def truncation_hits(spectrum: Spectrum, x: Array, y: Any, is_orthonormal: bool = False) -> tuple[Array, Array]:
    """For a compiled program: `truncation_accuracy` as counts, and which examples are right with all the pairs.

    A label of -1 is never right. With orthonormal vectors, the later pairs are read only for the examples that they
    could still turn. That saves nothing under `vmap`, which runs both sides of a branch.
    """
    values, vectors = spectrum.values, readers(spectrum)
    first = _DECISIVE if is_orthonormal and spectrum.k > 2 * _DECISIVE else spectrum.k
    zeros = jnp.zeros((len(x), len(values)), jnp.result_type(x, values, vectors))
    start = plus_affine(zeros, x, spectrum.linear, spectrum.constant)
    hits, logits, seen = _add_pairs(values[:, :first], vectors[:, :first], x, y, start)
    if first == spectrum.k:
        return hits, _is_right(logits.T, y)

    # By Bessel's inequality, the later squared overlaps add up to at most what is unseen of the squared length.
    reach = jnp.abs(values[:, first:]).max(1) * ((1 + _SLACK) * jnp.sum(x**2, 1, keepdims=True) - seen)
    in_favour = jnp.where(jnp.arange(len(values)) == y[:, None], reach, -reach)
    stays_right = _is_right((logits - in_favour).T, y)
    is_open = _is_right((logits + in_favour).T, y) & ~stays_right
    order = jnp.argsort(~is_open)
    y = jnp.where(is_open, y, -1)[order]
    later, logits, _ = _add_pairs(values[:, first:], vectors[:, first:], x[order], y, logits[order])
    return jnp.concatenate([hits, stays_right.sum() + later]), stays_right.at[order].max(_is_right(logits.T, y))


def _add_pairs(values: Array, vectors: Array, x: Array, y: Array, start: Array) -> tuple[Array, Array, Array]:
    """The hits as each pair joins the logits in `start`, the last logits, and the sums of the squared overlaps."""
    outputs, k, inputs = vectors.shape
    by_rank = vectors.swapaxes(0, 1).reshape(-1, inputs)

    def of_block(y: Array, x: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
        def add(logits: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            logits += pair[0][:, None] * pair[1]
            return logits, _is_right(logits, y).sum()

        squares = einsum("ki,ib->kb", by_rank, x.T).reshape(k, outputs, -1) ** 2
        logits, hits = jax.lax.scan(add, start.T, (values.T, squares))
        return hits, (logits.T, squares.sum(0).T)

    def unless_unlabelled(y: Array, x: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
        return jax.lax.cond(y.max() >= 0, of_block, lambda *_: (jnp.zeros(k, int), (start, start)), y, x, start)

    hits, (logits, seen) = in_blocks(unless_unlabelled, backends.current().matmul_columns, y, x, start)
    return hits, logits, seen


def _is_right(logits: Array, y: Array) -> Array:
    """For [classes, examples]. As by `argmax`, a tie goes to the first class, but this is far faster on a CPU."""
    classes = jnp.arange(len(logits))[:, None]
    own = jnp.where(classes == y, logits, 0).sum(0)
    # XLA may compute the logits twice and round them differently, so none is compared with itself.
    return (jnp.where(classes < y, logits < own, logits <= own) | (classes == y)).all(0) & (y >= 0)


def in_blocks(function: Callable[..., tuple[Any, Any]], most: int, y: Any, *arrays: Any) -> tuple[Any, Any]:
    """`function(y, *arrays)` on at most that many examples at a time. Labels of -1 fill the last block.

    Its first result is summed over the blocks, and its second has a row for each example.
    """
    blocks = math.ceil(len(y) / most)
    rows = jnp.arange(blocks * math.ceil(len(y) / blocks)).reshape(blocks, -1)

    def of_block(rows: Array) -> tuple[Any, Any]:
        return function(jnp.take(y, rows, fill_value=-1), *(jnp.take(each, rows, 0, mode="clip") for each in arrays))

    sums, by_example = jax.lax.map(of_block, rows)
    return jax.tree.map(lambda a: a.sum(0), sums), jax.tree.map(
        lambda a: jax.lax.collapse(a, 0, 2)[: len(y)], by_example
    )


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


def most_mistaken(are_right: Sequence[np.ndarray], without: np.ndarray) -> np.ndarray:
    """The examples but for those in `without`, from that which most of these models get wrong. Ties keep their order.

    >>> most_mistaken([np.array([0, 1, 0, 0]), np.array([0, 1, 1, 0])], np.array([0])).tolist()
    [3, 2, 1]
    """
    order = np.argsort(np.sum(are_right, 0), kind="stable")
    return order[~np.isin(order, without)]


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
