"""The ranks at which features are predicted, and the names of the columns that hold their correlations."""

import re
from collections.abc import Iterable

import pandas as pd

from jaxbil.tensor.arrays import as_count

_PREFIX = "r_rank_"

# With a fit: the columns of r for the best linear map, and for the whole fit.
R_LINEAR = "r_linear"
R_FIT = "r_fit"


def checked_ranks(ranks: Iterable[int], width: int) -> tuple[int, ...]:
    """Ascending, with 1 and 2 always among them, and none above the width."""
    ranks = ranks if isinstance(ranks, Iterable) else [ranks]
    possible = {min(as_count("A rank", rank), width) for rank in ranks}
    return tuple(sorted({1, 2, *possible}))


def r_column(rank: int) -> str:
    """The column of Pearson's r between each feature and its prediction at that rank."""
    return f"{_PREFIX}{rank}"


def ranks_in(features: pd.DataFrame) -> list[int]:
    """The ranks for which that table has an `r_column`."""
    matches = [re.fullmatch(rf"{_PREFIX}(\d+)", str(column)) for column in features]
    return [int(match[1]) for match in matches if match]
