"""A direction's pairs in three views, each with the linear term and the weights that suit it on the fit's text.

From the weights   the eigenpairs of the form Q alone
Whitened           those of `S^½ Q S^½`, where S is the covariance of the MLP's input
Refined            the most useful of both, moved by gradient steps to predict the real MLP

All are scored on other text, beside random pairs that get their weights in the same way.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxbil.language.circuits.columns import DIRECTION_VIEWS, checked_ranks
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.shares import random_vectors, term_weights
from jaxbil.language.circuits.site import Site, quadratics
from jaxbil.language.circuits.whitening import Whitening, square_terms
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.metric import MetricPairs, eigenpairs_in, unwhitened

_CANDIDATES = 48, 16  # whitened pairs, and pairs of the weights, from which refining starts
# How much each refined pair's gain counts, so that the first two are nearly the best two.
_IMPORTANCE = np.array([4, 3, 1, 1, 0.5, 0.5, 0.5, 0.5], np.float32)
STEPS = 30
_STEP_LENGTH = 0.07  # of the first step, for a unit vector
_RIDGE = 1e-4
_JITTER = 1e-3  # two starts may be the same vector, where the gradient of their orthogonal basis is infinite


@dataclasses.dataclass(frozen=True)
class Views:
    """From `vectors` on, the first two axes are the outputs, and the `DIRECTION_VIEWS` followed by the control.

    With z = x - `centre`, a pair's *term* is `(vector @ z)**2 - slope @ z - mean`, which has no linear part left.

    Attributes:
        vectors, duals, slopes: [..., pairs, width]. A dual is the step in x that moves just its own vector's reading.
        means: [..., pairs].
        values: [..., ranks, pairs], the terms' weights at each rank.
    """

    centre: np.ndarray
    ranks: np.ndarray
    vectors: np.ndarray
    duals: np.ndarray
    slopes: np.ndarray
    means: np.ndarray
    values: np.ndarray

    @staticmethod
    def joined(parts: list["Views"]) -> "Views":
        """Of consecutive runs of outputs."""
        names = [field.name for field in dataclasses.fields(Views)[2:]]
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in names)
        return Views(parts[0].centre, parts[0].ranks, *arrays)

    def beyond_linear(self, index: int, x: np.ndarray) -> np.ndarray:
        """[tokens, views, ranks]: what each adds to the best linear map of that output."""
        z = x - self.centre
        terms = (self.vectors[index] @ z.T) ** 2 - self.slopes[index] @ z.T - self.means[index, ..., None]
        return (self.values[index] @ terms).transpose(2, 0, 1)

    def pairs(self, index: int, view: str, count: int) -> MetricPairs:
        """The first `count`, with their weights at the lowest rank that has them all."""
        at = index, DIRECTION_VIEWS.index(view)
        values = self.values[at][np.searchsorted(self.ranks, count), :count]
        return MetricPairs(*map(np.copy, (values, self.vectors[at][:count], self.duals[at][:count])))


def choose_views(
    site: Site, eigenpairs: Eigenpairs, some: slice = slice(None), after_each: Callable[[], object] = lambda: None
) -> Views:
    """For `some` of the outputs that have these `eigenpairs`."""
    mlp = site.mlp
    assert isinstance(mlp, FittedForm)
    whitening = mlp.whitening
    quadratic = quadratics(site)
    found = []
    for feature in eigenpairs.features[some]:
        readout = np.asarray(site.raw_readout[feature])
        missed = mlp.activations.raw @ readout - mlp.linear_output(readout, mlp.inputs)
        of_weights = np.asarray(eigenpairs.spectrum.vectors[np.searchsorted(eigenpairs.features, feature)])
        views = _vectors(quadratic(feature).matrix, of_weights, whitening, missed)
        found.append(_stacked([_weighted(*view, whitening, missed, eigenpairs.ranks) for view in views]))
        after_each()
    return Views(mlp.centre.astype(mlp.inputs.dtype), np.array(eigenpairs.ranks), *_stacked(found))


def views_of(site: Site, feature: int, count: int) -> Views:
    """Of one output, with weights that suit that many pairs."""
    ranks = checked_ranks([count], site.form.n_inputs)
    spectrum = decompose(site.form.select(feature), ranks[-1], progress=False)
    return choose_views(site, Eigenpairs(spectrum, ranks, np.array([feature])))


def _stacked(rows: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _vectors(
    matrix: np.ndarray, of_weights: np.ndarray, whitening: Whitening, missed: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each view's vectors and duals. `missed` is what the linear map leaves of the output."""
    count, width = of_weights.shape
    root = whitening.root
    whitened = eigenpairs_in(matrix, root, max(count, _CANDIDATES[0]))
    plain = eigenpairs_in(matrix, np.eye(width), _CANDIDATES[1])  # so that the pairs do not depend on the ranks
    candidates = whitening.rows(np.vstack([whitened.vectors[: _CANDIDATES[0]], plain.vectors]))
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    target = (missed - missed.mean()) / (missed.std() or 1)

    start = candidates[_most_useful(candidates, whitening.white, target, min(len(_IMPORTANCE), width))]
    start += _JITTER * random_vectors(start.shape, 1)
    moved = np.asarray(_refined(start, whitening.white, target))
    rest = whitening.rows(whitened.vectors[len(moved) : count])
    refined, random = (
        unwhitened(np.zeros(count), np.linalg.qr(rows.T)[0].T[:count], root)
        for rows in (np.vstack([moved, rest]), random_vectors((count, width), 0))
    )
    return [
        (of_weights, of_weights),
        *((one.vectors[:count], one.duals[:count]) for one in (whitened, refined, random)),
    ]


def _weighted(
    vectors: np.ndarray, duals: np.ndarray, whitening: Whitening, missed: np.ndarray, ranks: Sequence[int]
) -> list[np.ndarray]:
    """One view's fields of `Views`."""
    terms, slopes, means = whitening.terms(vectors)
    gram, with_missed = map(np.asarray, _products(terms, missed))
    values = term_weights(gram, with_missed, len(missed), ranks)
    return [array.astype(missed.dtype) for array in (vectors, duals, slopes, means, values)]


def _most_useful(rows: np.ndarray, white: Array, target: np.ndarray, count: int) -> list[int]:
    """By forward selection: each next one explains most of what the earlier ones leave."""
    gram, with_target = (np.array(array, np.float64) for array in _products(square_terms(rows, white)[0], target))
    floor = _RIDGE * (gram.diagonal().max() or 1)
    chosen: list[int] = []
    for _ in range(count):
        gains = with_target**2 / (gram.diagonal() + floor)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        along = gram[best] / (gram[best, best] + floor)
        with_target -= along * with_target[best]
        gram -= np.outer(along, gram[best])
    return chosen


@jax.jit
def _products(terms: Array, target: Array) -> tuple[Array, Array]:
    return einsum("kt,jt->kj", terms, terms), einsum("kt,t->k", terms, target)


@jax.jit
def _refined(start: Array, white: Array, target: Array) -> Array:
    """The rows after the steps. What counts is their orthonormal basis, so they stay eigenvectors of their own sum."""
    optimizer = optax.adam(optax.cosine_decay_schedule(_STEP_LENGTH / start.shape[1] ** 0.5, STEPS))
    gradient = jax.grad(functools.partial(_loss, white=white, target=target))

    def step(state: tuple, _: None) -> tuple[tuple, None]:
        rows, moments = state
        change, moments = optimizer.update(gradient(rows), moments)
        return (rows + change, moments), None

    return jax.lax.scan(step, (start, optimizer.init(start)), length=STEPS)[0][0]


def _loss(rows: Array, white: Array, target: Array) -> Array:
    """The weights and the linear term are solved for, and a Cholesky factor gives each pair's gain over the earlier."""
    squares = einsum("ik,ti->kt", jnp.linalg.qr(rows.T)[0], white) ** 2
    squares -= squares.mean(1, keepdims=True)
    slopes = einsum("kt,ti->ki", squares, white) / len(white)
    gram, with_target = (product / len(white) for product in _products(squares, target))
    gram += _RIDGE * (1 + gram.trace()) * jnp.eye(len(rows)) - einsum("ki,ji->kj", slopes, slopes)
    gains = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(gram), with_target, lower=True) ** 2
    return -jnp.sum(gains * _IMPORTANCE[: len(rows)])
