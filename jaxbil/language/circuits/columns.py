"""The names of the columns of features.csv that several modules use, and the ranks that they are for."""

import re
from collections.abc import Iterable

import pandas as pd

from jaxbil.tensor.arrays import as_count

_R_AT_RANK = "r_rank_"
# With a fit: r over the whole text for the best linear map, and for the whole fit.
R_LINEAR = "r_linear"
R_FIT = "r_fit"

# Behind a direction's shares: the best linear map at its positions, and that with the two pairs of its best view.
R_BEST_LINEAR, R_BEST = "r_best_linear", "r_best_2"

# The ways to choose an output's pairs. A direction's are chosen on the fit's text, and a feature's on its own tokens.
WEIGHTS, WHITENED, REFINED, OWN = "weights", "whitened", "refined", "own"
RANDOM = "random"  # the control
DIRECTION_VIEWS = (WEIGHTS, WHITENED, REFINED)
FEATURE_VIEWS = (WEIGHTS, OWN)

SHARE_LOW, SHARE_HIGH = "nonlinear_share_2_low", "nonlinear_share_2_high"
SHARE_FIT, SHARE_TOKENS = "nonlinear_share_fit", "nonlinear_share_tokens"


# The explorer's, on the held-out half of the sample.
OWN_RANKS = (1, 2, 4, 8)
HELD_OUT_R_WEIGHTS = "held_out_r_weights_2"
HELD_OUT_R_TANGENT = "held_out_r_tangent"
HELD_OUT_R_LINEAR = "held_out_r_linear"
HELD_OUT_R_REGRESSION = "held_out_r_regression"


COVERED_BY_INPUTS = "held_out_covered_inputs"
COVERED_BY_PAIRS = "held_out_covered_pairs"


def checked_ranks(ranks: Iterable[int], width: int) -> tuple[int, ...]:
    """Ascending, with 1 and 2 always among them, and none above the width."""
    ranks = ranks if isinstance(ranks, Iterable) else [ranks]
    possible = {min(as_count("A rank", rank), width) for rank in ranks}
    return tuple(sorted({1, 2, *possible}))


def r_column(rank: int) -> str:
    """The column of Pearson's r between each feature and its prediction at that rank."""
    return f"{_R_AT_RANK}{rank}"


def ranks_in(features: pd.DataFrame) -> list[int]:
    """The ranks for which that table has an `r_column`."""
    matches = [re.fullmatch(rf"{_R_AT_RANK}(\d+)", str(column)) for column in features]
    return [int(match[1]) for match in matches if match]


def share_column(rank: int, view: str | None = None) -> str:
    """The column of the nonlinear share at that rank, in that view or else in the best."""
    return f"nonlinear_share_{rank}" if view is None else f"nonlinear_share_{view}_{rank}"


def own_metric_column(rank: int) -> str:
    return f"held_out_r_own_{rank}"


# In the order in which a stored `Profile` has them.
HELD_OUT_COLUMNS = (
    *map(own_metric_column, OWN_RANKS),
    HELD_OUT_R_WEIGHTS,
    HELD_OUT_R_TANGENT,
    HELD_OUT_R_LINEAR,
    HELD_OUT_R_REGRESSION,
)
