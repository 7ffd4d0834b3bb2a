"""How well a feature's eigenpairs in its own metric predict it on held-out documents, beside the baselines."""

import numpy as np

from jaxbil.language.circuits.columns import HELD_OUT_COLUMNS, OWN_RANKS
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.moments import pearson
from jaxbil.language.circuits.own_metric import InputMoments
from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.sample import Halves, Tokens
from jaxbil.language.circuits.site import Quadratic, Site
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

    def __call__(
        self,
        feature: int,
        quadratic: Quadratic,
        halves: Halves,
        own: MetricPairs,
        centre: np.ndarray,
        moments: InputMoments,
    ) -> np.ndarray:
        """Pearson's r for each of the `HELD_OUT_COLUMNS`. `own` are the pairs about `centre`, from these `moments`."""
        if not halves.is_held_out:
            return np.full(len(HELD_OUT_COLUMNS), np.nan)
        x = self._tokens.x.take(halves.scoring, 0).astype(np.float64)
        by_rank = np.cumsum(_terms(own, x - centre, OWN_RANKS[-1]), 1) + quadratic.tangent(centre, x)[:, None]
        rank_2, linear = self.from_weights(feature, x)
        unscaled = np.column_stack(
            [
                by_rank[:, np.minimum(OWN_RANKS, len(own.values)) - 1],
                rank_2,
                quadratic.tangent(moments.mean, x),
                linear,
                self._regression(quadratic, halves, x),
            ]
        )
        return pearson(halves.true_scoring, quadratic.output(unscaled, self._tokens.scale[halves.scoring, None]))

    def from_weights(self, feature: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What two eigenpairs and the best linear map predict, before any norm's scale and up to a constant."""
        linear = x @ (self._readout[feature] @ self._weight) + self._readout[feature] @ self._constant
        return self._eigenpairs.at_rank_2(self._site, feature, x), linear

    def _regression(self, quadratic: Quadratic, halves: Halves, x: np.ndarray) -> np.ndarray:
        unscaled = (halves.true_choosing - quadratic.offset) / self._tokens.scale[halves.choosing]
        slope, constant = ridge_regression(self._tokens.x.take(halves.choosing, 0), unscaled)
        return x @ slope + constant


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


def ridge_regression(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """The slope and the constant, with the one of the `RIDGES` that generalised cross-validation prefers."""
    mean = x.mean(0, np.float64)
    z = x - mean
    deviations = y - y.mean(dtype=np.float64)
    squares, axes = _principal_axes(z)
    covariances = (deviations @ z) @ axes

    ridges = RIDGES[:, None] * squares.sum() / x.shape[1]
    slopes = covariances / (squares + ridges)
    errors = deviations @ deviations - np.sum(slopes**2 * (squares + 2 * ridges), 1)
    freedom = max(2, _distinct_rows(x, y)) - 1 - np.sum(squares / (squares + ridges), 1)
    slope = axes @ slopes[np.argmin(errors / freedom**2)]
    return slope, y.mean() - mean @ slope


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
