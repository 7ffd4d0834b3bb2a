"""An output's *nonlinear share*: of the held-out variance that the best linear map leaves, what some pairs explain.

Most outputs are nearly linear in the MLP's input, so r alone hides whether the pairs add anything.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxbil.language.circuits.columns import (
    DIRECTION_VIEWS,
    R_BEST,
    RANDOM,
    SHARE_FIT,
    SHARE_HIGH,
    SHARE_LOW,
    share_column,
)
from jaxbil.language.circuits.moments import Moments
from jaxbil.language.intervals import Interval, ratio_of_sums

GROUPS = 64  # of documents, by their numbers, so that the sums behind an interval do not grow with the text
FEWEST_POSITIONS = 20

_PRIOR_TOKENS = 10  # that speak for a weight of zero, which matters only for a rare feature
_ROUNDING = 1e-9  # the share of the variance that float32 alone may leave


def term_weights(gram: np.ndarray, with_target: np.ndarray, tokens: int, ranks: Sequence[int]) -> np.ndarray:
    """[ranks, terms]: the least-squares weights of the first terms up to each rank, and zeros for the others.

    `gram` has the terms' products with one another over that many `tokens`, after their linear parts are taken out.
    """
    sizes = gram.diagonal().astype(np.float64)
    damped = gram + np.diag(np.where(sizes > 0, sizes * _PRIOR_TOKENS / tokens, 1))
    weights = np.zeros((len(ranks), len(gram)))
    for row, rank in zip(weights, ranks, strict=True):
        row[:rank] = np.linalg.solve(damped[:rank, :rank], with_target[:rank])
    return weights


def random_vectors(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Orthonormal rows, for a control."""
    return np.linalg.qr(np.random.default_rng(seed).standard_normal(shape[::-1]))[0].T


def share_of(left: np.ndarray, left_by_linear: float, variance: float) -> np.ndarray:
    """From the variances that the pairs and the linear map leave. NaN if that map leaves nothing but rounding."""
    return 1 - left / (left_by_linear if left_by_linear > _ROUNDING * variance else np.nan)


def share_table(shares: np.ndarray, views: Sequence[str], ranks: Sequence[int]) -> pd.DataFrame:
    """`shares` is [outputs, views, ranks], with the control after the `views`."""
    columns = {share_column(rank): np.fmax.reduce(shares[:, :-1, at], 1) for at, rank in enumerate(ranks)}
    for place, view in enumerate([*views, RANDOM]):
        columns.update({share_column(rank, view): shares[:, place, at] for at, rank in enumerate(ranks)})
    return pd.DataFrame(columns)


def views_in_order(scores: pd.Series) -> list[str]:
    """A direction's, with the best at rank 2 first. `scores` is its row of the table."""
    return sorted(DIRECTION_VIEWS, key=lambda view: -np.nan_to_num(scores[share_column(2, view)]))


def grouped(feature: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """The rows of the moments that `direction_shares` reads."""
    return feature * GROUPS + documents % GROUPS


def direction_shares(by_group: Moments, ranks: Sequence[int]) -> pd.DataFrame:
    """The predictions in `by_group` are the linear map's, the whole fit's, and then each view's at each rank."""
    shares, rest = [], []
    for start in range(0, len(by_group.count), GROUPS):
        groups = by_group.rows(start + np.flatnonzero(by_group.count[start : start + GROUPS]))
        errors = groups.squared_errors()
        whole = groups.pooled()
        found = share_of(errors[:, 1:].sum(0), errors[:, 0].sum(), whole.squares[0, 0])
        if whole.count[0] < FEWEST_POSITIONS:
            found[:] = np.nan
        shares.append(found[1:].reshape(-1, len(ranks)))
        view = np.argmax(np.nan_to_num(shares[-1][:-1, ranks.index(2)]))
        best = 2 + view * len(ranks) + ranks.index(2)
        left = Interval(*[np.nan] * 3) if np.isnan(found[0]) else ratio_of_sums(errors[:, best], errors[:, 0])
        rest.append((1 - left.high, 1 - left.low, found[0], whole.correlations()[0, best]))
    table = share_table(np.array(shares), DIRECTION_VIEWS, ranks)
    return table.join(pd.DataFrame(rest, columns=[SHARE_LOW, SHARE_HIGH, SHARE_FIT, R_BEST]))
