"""How well a feature's eigenpairs in its own metric predict it on held-out documents, beside the baselines."""

import numpy as np

from jaxbil.language.circuits.eigenpairs_refit import Refit
from jaxbil.language.circuits.held_out_baselines import best_linear_map, ridge_regression
from jaxbil.language.circuits.moments import pearson
from jaxbil.language.circuits.own_metric import InputMoments
from jaxbil.language.circuits.sample import Tokens
from jaxbil.language.circuits.sample_split import Split
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.site_quadratic import Quadratic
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
    """A site with a fit needs the `refit` of its spectrum."""

    def __init__(self, site: Site, tokens: Tokens, refit: Refit | None) -> None:
        self._tokens = tokens
        self._refit = refit
        self._readout = np.asarray(site.raw_readout)
        self._weight, self._constant = best_linear_map(site, tokens)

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
        x = self._tokens.x.take(split.scoring, 0).astype(np.float64)
        by_rank = np.cumsum(_terms(own, x - centre, OWN_RANKS[-1]), 1) + quadratic.tangent(centre, x)[:, None]
        linear = x @ (self._readout[feature] @ self._weight) + self._readout[feature] @ self._constant
        unscaled = np.column_stack(
            [
                by_rank[:, np.minimum(OWN_RANKS, len(own.values)) - 1],
                self._from_weights(feature, quadratic, weights, x, linear),
                quadratic.tangent(moments.mean, x),
                linear,
                self._regression(quadratic, split, x),
            ]
        )
        return pearson(split.true_scoring, quadratic.output(unscaled, self._tokens.scale[split.scoring, None]))

    def _from_weights(
        self, feature: int, quadratic: Quadratic, weights: MetricPairs, x: np.ndarray, linear: np.ndarray
    ) -> np.ndarray:
        """The prediction at rank 2 that the pass over the text scores."""
        if self._refit is None:
            return _terms(weights, x, 2).sum(1) + x @ quadratic.linear + quadratic.constant
        z = x - self._refit.centre
        rank_2 = (feature, 1)  # the ranks start with 1 and 2
        return linear + _terms(weights, z, 2).sum(1) - z @ self._refit.slope[rank_2] - self._refit.mean[rank_2]

    def _regression(self, quadratic: Quadratic, split: Split, x: np.ndarray) -> np.ndarray:
        unscaled = (split.true_choosing - quadratic.offset) / self._tokens.scale[split.choosing]
        slope, constant = ridge_regression(self._tokens.x.take(split.choosing, 0), unscaled)
        return x @ slope + constant


def _terms(pairs: MetricPairs, z: np.ndarray, rank: int) -> np.ndarray:
    return pairs.values[:rank] * (z @ pairs.vectors[:rank].T) ** 2
