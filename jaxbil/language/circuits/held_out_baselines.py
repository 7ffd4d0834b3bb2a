"""The linear predictions that a feature's eigenpairs are compared with."""

import numpy as np

from jaxbil.language.circuits.own_metric import InputMoments
from jaxbil.language.circuits.sample import Tokens
from jaxbil.language.circuits.site import Site

RIDGES = np.logspace(-4, 2, 13)  # as multiples of the inputs' mean sum of squares

_TOKENS_FOR_EACH_UNKNOWN = 32  # the map's error is then about 3% above the least possible
_BATCH = 4096
_ROUNDING = 1e-4  # of a token's input, between two places in a batch


def best_linear_map(site: Site, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """The weight and the constant that match the MLP's whole output best. No held-out token is used."""
    if site.fit is not None:
        return np.asarray(site.fit.linear.weight), np.asarray(site.fit.linear.constant)
    by_lot = np.argsort(tokens.lot)
    count = max(_BATCH, _TOKENS_FOR_EACH_UNKNOWN * site.form.n_inputs)
    x = tokens.x[by_lot[~tokens.held_out[by_lot]][:count]]
    y = np.concatenate([site.mlp(batch) for batch in np.split(x, range(_BATCH, len(x), _BATCH))], dtype=np.float64)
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
