"""How well a feature's eigenpairs in its own metric predict it on held-out documents, beside the baselines."""

import numpy as np
from scipy import linalg

from jaxbil.analysis.circuits.moments import pearson
from jaxbil.analysis.circuits.own_metric import InputMoments
from jaxbil.analysis.circuits.profiles.sample import Tokens
from jaxbil.analysis.circuits.profiles.split import Split
from jaxbil.analysis.circuits.quadratic import Quadratic
from jaxbil.analysis.circuits.refit import Refit
from jaxbil.analysis.circuits.site import Site
from jaxbil.tensor.metric import MetricPairs

OWN_RANKS = (1, 2, 4, 8)
R_WEIGHTS = "held_out_r_weights_2"
R_TANGENT = "held_out_r_tangent"
R_LINEAR_MAP = "held_out_r_linear"
R_REGRESSION = "held_out_r_regression"


def r_own(rank: int) -> str:
    return f"held_out_r_own_{rank}"


COLUMNS = (*map(r_own, OWN_RANKS), R_WEIGHTS, R_TANGENT, R_LINEAR_MAP, R_REGRESSION)


class Scorer:
    """A site with a fit needs the `refit` of its spectrum. `background` is from the choosing documents."""

    def __init__(self, site: Site, tokens: Tokens, background: np.ndarray, refit: Refit | None) -> None:
        self._tokens = tokens
        self._refit = refit
        self._readout = np.asarray(site.raw_readout)
        if site.fit is None:
            self._weight, self._constant = _best_linear_map(site, tokens.x[background])
        else:
            self._weight, self._constant = np.asarray(site.fit.linear.weight), np.asarray(site.fit.linear.constant)

    def __call__(
        self,
        feature: int,
        quadratic: Quadratic,
        split: Split,
        weights: MetricPairs,
        own: MetricPairs,
        centre: np.ndarray,
        moments: InputMoments,
    ) -> np.ndarray:
        """Pearson's r for each of the `COLUMNS`. `own` are the pairs about `centre`, from these `moments`."""
        if not split.is_held_out:
            return np.full(len(COLUMNS), np.nan)
        x = self._tokens.x[split.scoring].astype(np.float64)
        by_rank = np.cumsum(_terms(own, x - centre), 1) + quadratic.tangent(centre, x)[:, None]
        linear = x @ (self._readout[feature] @ self._weight) + self._readout[feature] @ self._constant
        unscaled = np.column_stack(
            [
                by_rank[:, np.minimum(OWN_RANKS, len(own.values)) - 1],
                self._from_weights(feature, quadratic, weights, x, linear),
                quadratic.tangent(moments.mean, x),
                linear,
                self._regression(quadratic, split, moments, x),
            ]
        )
        return pearson(split.true_scoring, quadratic.output(unscaled, self._tokens.scale[split.scoring, None]))

    def _from_weights(
        self, feature: int, quadratic: Quadratic, weights: MetricPairs, x: np.ndarray, linear: np.ndarray
    ) -> np.ndarray:
        """The prediction at rank 2 that the pass over the text scores."""
        if self._refit is None:
            return _terms(weights, x)[:, :2].sum(1) + x @ quadratic.linear + quadratic.constant
        z = x - self._refit.centre
        rank_2 = (feature, 1)  # the ranks start with 1 and 2
        return linear + _terms(weights, z)[:, :2].sum(1) - z @ self._refit.slope[rank_2] - self._refit.mean[rank_2]

    def _regression(self, quadratic: Quadratic, split: Split, moments: InputMoments, x: np.ndarray) -> np.ndarray:
        """Least squares on the feature's choosing tokens, with the same shrinkage as its metric."""
        known = self._tokens.x[split.choosing].astype(np.float64)
        y = (split.true_choosing - quadratic.offset) / self._tokens.scale[split.choosing]
        covariances = (y - y.mean()) @ known / moments.tokens
        slope = linalg.cho_solve(linalg.cho_factor(moments.about(moments.mean)), covariances)
        return y.mean() + (x - known.mean(0)) @ slope


def _terms(pairs: MetricPairs, z: np.ndarray) -> np.ndarray:
    return pairs.values * (z @ pairs.vectors.T) ** 2


def _best_linear_map(site: Site, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight and the constant that match the MLP's output best on these inputs."""
    y = np.asarray(site.mlp(x), np.float64)
    moments = InputMoments.of(x)
    weight = np.linalg.solve(moments.about(moments.mean), (x - moments.mean).T @ y / max(1, len(x))).T
    return weight, y.sum(0) / max(1, len(x)) - weight @ moments.mean
