"""How well a feature's eigenpairs predict it on held-out documents, beside the baselines: r and nonlinear share."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxbil.language.circuits.columns import HELD_OUT_COLUMNS, OWN_RANKS
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.moments import pearson
from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.sample import Halves, Tokens
from jaxbil.language.circuits.shares import FEWEST_POSITIONS, random_vectors, share_of, term_weights
from jaxbil.language.circuits.site import Quadratic, Site
from jaxbil.language.circuits.whitening import InputMoments
from jaxbil.tensor.metric import MetricPairs

RIDGES = np.logspace(-4, 2, 13)  # as multiples of the inputs' mean sum of squares

_TOKENS_FOR_EACH_UNKNOWN = 32  # the map's error is then about 3% above the least possible
_BATCH = 4096
_ROUNDING = 1e-4  # of a token's input, between two places in a batch


class Scorer:
    def __init__(self, site: Site, tokens: Tokens, eigenpairs: Eigenpairs) -> None:
        self._site = site
        self._tokens = tokens
        self._eigenpairs = eigenpairs
        self._readout = np.asarray(site.raw_readout)
        self._weight, self._constant = best_linear_map(site, tokens)
        self._random = random_vectors((min(OWN_RANKS[-1], site.form.n_inputs), site.form.n_inputs), 0)

    def __call__(
        self,
        feature: int,
        quadratic: Quadratic,
        halves: Halves,
        views: Sequence[MetricPairs],
        centre: np.ndarray,
        moments: InputMoments,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pearson's r for each of the `HELD_OUT_COLUMNS`, and the shares as [views and the control, `OWN_RANKS`].

        `views` are the `FEATURE_VIEWS`, of which the last has its pairs about `centre`, from these `moments`.
        """
        shares = np.full((len(views) + 1, len(OWN_RANKS)), np.nan)
        if not halves.is_held_out:
            return np.full(len(HELD_OUT_COLUMNS), np.nan), shares
        own = views[-1]
        choosing = self._tokens.x.take(halves.choosing, 0)
        x = self._tokens.x.take(halves.scoring, 0).astype(np.float64)
        scale = self._tokens.scale[halves.scoring, None]
        unscaled = (halves.true_choosing - quadratic.offset) / self._tokens.scale[halves.choosing]
        ridge = Ridge(choosing, unscaled)

        by_rank = np.cumsum(_terms(own, x - centre, OWN_RANKS[-1]), 1) + quadratic.tangent(centre, x)[:, None]
        rank_2, linear = self.from_weights(feature, x)
        slope, constant = ridge.regression(unscaled)
        baselines = np.column_stack([quadratic.tangent(moments.mean, x), linear, x @ slope + constant])
        predicted = np.column_stack([by_rank[:, np.minimum(OWN_RANKS, len(own.values)) - 1], rank_2, baselines])
        r = pearson(halves.true_scoring, quadratic.output(predicted, scale))
        if min(len(choosing), len(x)) < FEWEST_POSITIONS:
            return r, shares

        vectors = [*(view.vectors[: OWN_RANKS[-1]] for view in views), self._random]
        missed = unscaled - quadratic.tangent(moments.mean, choosing)
        added = with_pairs(ridge, missed, vectors, OWN_RANKS, x)
        predicted = np.column_stack([baselines, baselines[:, :1] + added])
        left = np.var(halves.true_scoring[:, None] - quadratic.output(predicted, scale), 0)
        left_by_linear, left_by_pairs = np.split(left, [-shares.size])
        shares = share_of(left_by_pairs, left_by_linear.min(), halves.true_scoring.var()).reshape(shares.shape)
        shares[0, np.greater(OWN_RANKS, len(vectors[0]))] = np.nan  # the run has too few eigenvectors of the weights
        return r, shares

    def from_weights(self, feature: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What two eigenpairs and the best linear map predict, before any norm's scale and up to a constant."""
        linear = x @ (self._readout[feature] @ self._weight) + self._readout[feature] @ self._constant
        return self._eigenpairs.at_rank_2(self._site, feature, x), linear


def with_pairs(
    ridge: "Ridge", missed: np.ndarray, views: Sequence[np.ndarray], ranks: Sequence[int], x: np.ndarray
) -> np.ndarray:
    """Columns of what a regression predicts of `missed` at x: alone, then with each view's squares at each rank.

    `missed` is what a first linear map leaves. So with few tokens the linear term stays that map, and not zero.
    """
    vectors = np.vstack(views)
    columns = np.column_stack([missed, (ridge.z @ vectors.T) ** 2])
    means = columns.mean(0)
    columns -= means
    covariances = columns.T @ ridge.z
    slopes = ridge.slopes(covariances, columns[:, 0])
    products = columns.T @ columns - covariances @ slopes
    z = x - ridge.mean
    linear = z @ slopes + means
    terms = (z @ vectors.T) ** 2 - linear[:, 1:]
    predicted = [linear[:, :1]]
    for start, end in itertools.pairwise(np.cumsum([0, *map(len, views)])):
        some = slice(1 + start, 1 + end)
        weights = term_weights(products[some, some], products[some, 0], len(missed), ranks)
        predicted.append(linear[:, :1] + terms[:, start:end] @ weights.T)
    return np.hstack(predicted)


def _terms(pairs: MetricPairs, z: np.ndarray, rank: int) -> np.ndarray:
    return pairs.values[:rank] * (z @ pairs.vectors[:rank].T) ** 2


def best_linear_map(site: Site, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """The weight and the constant that match the MLP's whole output best. No held-out token is used."""
    if isinstance(site.mlp, FittedForm):
        return np.asarray(site.mlp.fit.linear.weight), np.asarray(site.mlp.fit.linear.constant)
    by_key = np.argsort(tokens.key)
    count = max(_BATCH, _TOKENS_FOR_EACH_UNKNOWN * site.form.n_inputs)
    x = tokens.x[by_key[~tokens.held_out[by_key]][:count]]
    y = np.concatenate(
        [site.mlp.interaction(batch) for batch in np.split(x, range(_BATCH, len(x), _BATCH))], dtype=np.float64
    )
    moments = InputMoments.of(x)
    weight = np.linalg.solve(moments.about(moments.mean), (x - moments.mean).T @ y / max(1, len(x))).T
    return weight, y.sum(0) / max(1, len(x)) - weight @ moments.mean


class Ridge:
    """Regressions on the rows `x`, each with the one of the `RIDGES` that generalised cross-validation prefers.

    `y` is any function of the rows, by which their repeats are found.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self.mean = x.mean(0, np.float64)
        self.z = x - self.mean
        self._squares, self._axes = _principal_axes(self.z)
        self._ridges = RIDGES[:, None] * self._squares.sum() / x.shape[1]
        self._freedom = max(2, _distinct_rows(x, y)) - 1 - np.sum(self._squares / (self._squares + self._ridges), 1)

    def regression(self, y: np.ndarray) -> tuple[np.ndarray, float]:
        """The slope and the constant."""
        deviations = y - y.mean(dtype=np.float64)
        slope = self.slopes(deviations[None] @ self.z, deviations)[:, 0]
        return slope, y.mean() - self.mean @ slope

    def slopes(self, covariances: np.ndarray, first: np.ndarray) -> np.ndarray:
        """[width, columns], from centred columns' products with `z`. All get the ridge that suits the `first`."""
        squares = self._squares
        covariances = covariances @ self._axes
        errors = first @ first - np.sum(
            (covariances[0] / (squares + self._ridges)) ** 2 * (squares + 2 * self._ridges), 1
        )
        return self._axes @ (covariances / (squares + self._ridges[np.argmin(errors / self._freedom**2)])).T


def _distinct_rows(x: np.ndarray, y: np.ndarray) -> int:
    """Documents that open alike give the same rows, and one such pair would pass interpolation off as prediction."""
    rows = x[np.argsort(y)]  # which puts them side by side
    steps = np.diff(rows, axis=0)
    return 1 + int(np.count_nonzero(np.vecdot(steps, steps) > _ROUNDING**2 * np.vecdot(rows[1:], rows[1:])))


def _principal_axes(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sums of squares along the axes in which `z` varies, and those axes as columns."""
    has_few_rows = len(z) < z.shape[1]  # then the smaller problem has the same eigenvalues
    squares, axes = np.linalg.eigh(z @ z.T if has_few_rows else z.T @ z)
    varies = squares > 1e-10 * squares[-1]
    squares, axes = squares[varies], axes[:, varies]
    return squares, z.T @ axes / np.sqrt(squares) if has_few_rows else axes
