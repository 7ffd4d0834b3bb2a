"""The nonlinear shares of directions, on the sample of the held-out text.

Where every position counts, all was fitted on the fit's text. Among chosen positions a square is partly linear, and
would get credit for what a linear probe finds there. So the linear map and the pairs' weights are then fitted again at
those positions, for each fold of the documents on the other folds.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbil.language.circuits import columns
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.held_out import Ridge, with_pairs
from jaxbil.language.circuits.positions import ALL
from jaxbil.language.circuits.sample import TokenSample
from jaxbil.language.circuits.shares import FEWEST_POSITIONS, share_of, share_table
from jaxbil.language.circuits.site import Site, quadratics
from jaxbil.language.circuits.views import Views
from jaxbil.language.intervals import ratio_of_sums

FOLDS = 4


class Shares(NamedTuple):
    """`by_view` is [views and the control, ranks]. The interval is that of the best view at rank 2."""

    by_view: np.ndarray
    tokens: int
    low: float = np.nan
    high: float = np.nan
    of_the_fit: float = np.nan
    r_linear: float = np.nan
    r_with_pairs: float = np.nan


_COLUMNS = (
    *(columns.SHARE_TOKENS, columns.SHARE_LOW, columns.SHARE_HIGH, columns.SHARE_FIT),
    *(columns.R_BEST_LINEAR, columns.R_BEST),
)


def direction_table(site: Site, views: Views, features: np.ndarray, sample: TokenSample) -> pd.DataFrame:
    """A row for each of the `features`, which are those that have the `views`."""
    found = [shares_of(site, views, index, feature, sample) for index, feature in enumerate(features)]
    table = share_table(np.stack([one.by_view for one in found]), columns.DIRECTION_VIEWS, views.ranks.tolist())
    return table.join(pd.DataFrame([one[1:] for one in found], columns=_COLUMNS))


def shares_of(site: Site, views: Views, index: int, feature: int, sample: TokenSample) -> Shares:
    """`index` is the feature's place in the `views`."""
    assert isinstance(site.mlp, FittedForm)
    firings = sample.of_output(feature)
    among = sample.tokens.outputs.token[firings]
    true = sample.tokens.true[firings].astype(np.float64)
    x, scale = sample.tokens.x[among], sample.tokens.scale[among, None]
    numbers, documents = np.unique(sample.tokens.document[among], return_inverse=True)
    shape = views.values.shape[1:3]
    if len(true) < FEWEST_POSITIONS or len(numbers) < FOLDS:
        return Shares(np.full(shape, np.nan), len(true))

    linear = site.mlp.linear_output(np.asarray(site.raw_readout[feature]), x)
    if site.positions.kind_of(feature) == ALL:
        added = np.column_stack([np.zeros(len(x)), views.beyond_linear(index, x).reshape(len(x), -1)])
    else:
        added = _fitted_again(views, index, x, true / scale[:, 0] - linear, documents % FOLDS)
    predicted = scale * np.column_stack([quadratics(site)(feature)(x), linear, linear[:, None] + added])
    errors = true[:, None] - predicted
    errors = (errors - errors.mean(0)) ** 2
    left = errors.mean(0)

    baseline = 1 + left[1:3].argmin()  # the linear map as it was, or fitted again
    shares = share_of(left, left[baseline], true.var())
    by_view = shares[3:].reshape(shape)
    rank_2 = np.searchsorted(views.ranks, 2)
    best = 3 + np.nan_to_num(by_view[:-1, rank_2]).argmax() * shape[1] + rank_2
    ratio = ratio_of_sums(np.bincount(documents, errors[:, best]), np.bincount(documents, errors[:, baseline]))
    low, high = (np.nan, np.nan) if np.isnan(shares[best]) else (1 - ratio.high, 1 - ratio.low)
    # Unlike Pearson's r, this one counts a wrong slope against a prediction, as the shares do.
    r = np.sqrt(np.maximum(0, share_of(left[[baseline, best]], true.var(), np.mean(true**2))))
    return Shares(by_view, len(true), low, high, shares[0], *r)


def _fitted_again(views: Views, index: int, x: np.ndarray, missed: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """The columns of `with_pairs`, each token's from the other folds."""
    added = np.empty((len(x), 1 + views.values[index, ..., 0].size))
    for fold in range(FOLDS):
        others = folds != fold
        ridge = Ridge(x[others], missed[others])
        added[~others] = with_pairs(ridge, missed[others], list(views.vectors[index]), views.ranks.tolist(), x[~others])
    return added
