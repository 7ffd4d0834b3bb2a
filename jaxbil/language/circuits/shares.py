"""An output's *nonlinear share*: of the held-out variance that the best linear map leaves, what some pairs explain.

Most outputs are nearly linear in the MLP's input, so r alone hides whether the pairs add anything.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxbil.language.circuits.columns import DIRECTION_VIEWS, RANDOM, share_column

FEWEST_POSITIONS = 20
ROUNDING = 1e-9  # the share of the variance that float32 alone may leave

_PRIOR_TOKENS = 10  # that speak for a weight of zero, which matters only for a rare feature


def term_weights(gram: np.ndarray, with_target: np.ndarray, tokens: int, ranks: Sequence[int]) -> np.ndarray:
    """[ranks, terms]: the least-squares weights of the first terms up to each rank, and zeros for the others.

    `gram` has the terms' products with one another over that many `tokens`, after their linear parts are taken out.
    """
    sizes = gram.diagonal().astype(np.float64)
    damped = gram + np.diag(np.where(sizes > 0, sizes * _PRIOR_TOKENS / tokens, 1))
    within = np.arange(len(gram)) < np.array(ranks)[:, None]
    systems = np.where(within[:, None] & within[..., None], damped, np.eye(len(gram)))
    return np.linalg.solve(systems, (within * with_target)[..., None])[..., 0]


def random_vectors(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Orthonormal rows, for a control."""
    return np.linalg.qr(np.random.default_rng(seed).standard_normal(shape[::-1]))[0].T


def share_of(left: np.ndarray, left_by_linear: float, variance: float) -> np.ndarray:
    """From the variances that the pairs and the linear map leave. NaN if that map leaves nothing but rounding."""
    return 1 - left / (left_by_linear if left_by_linear > ROUNDING * variance else np.nan)


def share_table(shares: np.ndarray, views: Sequence[str], ranks: Sequence[int]) -> pd.DataFrame:
    """`shares` is [outputs, views, ranks], with the control after the `views`."""
    columns = {share_column(rank): np.fmax.reduce(shares[:, :-1, at], 1) for at, rank in enumerate(ranks)}
    for place, view in enumerate([*views, RANDOM]):
        columns.update({share_column(rank, view): shares[:, place, at] for at, rank in enumerate(ranks)})
    return pd.DataFrame(columns)


def views_in_order(scores: pd.Series, rank: int = 2) -> list[str]:
    """A direction's, with the best at that rank first. `scores` is its row of the table."""
    return sorted(DIRECTION_VIEWS, key=lambda view: -np.nan_to_num(scores[share_column(rank, view)]))
