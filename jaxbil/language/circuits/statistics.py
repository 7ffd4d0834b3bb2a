"""The table of features, which becomes features.csv, and its summaries in runs.csv.

To add a statistic of each feature, write a function of the `Evidence` and list it in `STATISTICS`. It is then stored,
and is a column of features.csv. Only the page that is to show it needs a change too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.language.circuits.columns import (
    COVERED_BY_INPUTS,
    COVERED_BY_PAIRS,
    FEATURE_VIEWS,
    HELD_OUT_COLUMNS,
    OWN_RANKS,
    R_FIT,
    R_LINEAR,
    r_column,
    ranks_in,
)
from jaxbil.language.circuits.direction_shares import direction_table
from jaxbil.language.circuits.outputs import Directions
from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.profiles import Profiles, share
from jaxbil.language.circuits.sample import TokenSample
from jaxbil.language.circuits.search import SCORES, scores
from jaxbil.language.circuits.shares import share_table
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.stages import SharedStages
from jaxbil.language.circuits.tally import TallyState
from jaxbil.language.circuits.views import Views

THRESHOLDS = (0.4, 0.5, 0.6, 0.75)
_SUMMARIES = ("mean", "median", *(f"above {threshold}" for threshold in THRESHOLDS))
_RESAMPLES = 1000


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What the long stages found, for every feature.

    Attributes:
        tally: sums over the text that was read.
        sample: some of its tokens with the MLP's input. `sample.halves(sample.of_output(feature))` gives a feature's
            held-out tokens and true values, and a `held_out.Scorer` the predictions there. SAE features have none
            unless the run is to explore them.
        profiles: the explorer's account of each feature, if the run asks for it.
        views: the pairs of directions with a fit.
    """

    site: Site
    eigenpairs: Eigenpairs
    tally: TallyState
    sample: TokenSample | None
    profiles: Profiles | None
    views: Views | None = None


class Statistic(NamedTuple):
    """`compute` gives columns with a row for each feature, or None where they do not apply.

    A slow one names the `stage` that keeps it. It must then give numbers alone, and never None.
    """

    compute: Callable[[Evidence], pd.DataFrame | None]
    stage: str | None = None


def _correlations_and_scores(found: Evidence) -> pd.DataFrame:
    table = found.tally.correlations(found.eigenpairs).merge(scores(found.site.form, found.eigenpairs.spectrum))
    first = ["feature", "count", "lambda_1", "lambda_2", *SCORES]
    return table[[*first, *table.columns.drop(first)]]


def _nonlinear_shares(found: Evidence) -> pd.DataFrame | None:
    if found.views is not None and found.sample is not None:
        return direction_table(found.site, found.views, found.eigenpairs.features, found.sample)
    if found.profiles is None or found.profiles.outputs.shares is None:
        return None
    return share_table(found.profiles.outputs.shares, FEATURE_VIEWS, OWN_RANKS)


def _held_out_scores(found: Evidence) -> pd.DataFrame | None:
    if found.profiles is None:
        return None
    outputs = found.profiles.outputs
    table = pd.DataFrame(outputs.r, columns=list(HELD_OUT_COLUMNS))
    table.insert(0, "held_out_tokens", outputs.halves[:, 1])
    return table


def _coverage(found: Evidence) -> pd.DataFrame | None:
    if found.profiles is None or (drivers := found.profiles.outputs.drivers) is None:
        return None
    rise = np.where(drivers.is_held_out, drivers.rise, np.nan)
    terms = {COVERED_BY_INPUTS: drivers.input_terms, COVERED_BY_PAIRS: drivers.pair_terms}
    return pd.DataFrame({column: share(some.sum(1), rise) for column, some in terms.items()})


STATISTICS = (
    Statistic(_correlations_and_scores, stage="features"),
    Statistic(_nonlinear_shares),
    Statistic(_held_out_scores),
    Statistic(_coverage),
)


@dataclasses.dataclass(frozen=True)
class FeatureTable:
    features: pd.DataFrame


def feature_table(found: Evidence, stages: SharedStages) -> pd.DataFrame:
    def columns(statistic: Statistic) -> pd.DataFrame | None:
        if statistic.stage is None:
            return statistic.compute(found)
        return stages.once(statistic.stage, FeatureTable, lambda: FeatureTable(statistic.compute(found))).features

    table = pd.concat(map(columns, STATISTICS), axis=1)
    if isinstance(found.site.outputs, Directions):
        table.insert(1, "label", found.site.outputs.labels)
    return table


def summary_row(features: pd.DataFrame) -> dict[str, Any]:
    """The features' columns of runs.csv."""
    averaged = [*map(r_column, ranks_in(features)), *features.columns.intersection([R_LINEAR, R_FIT])]
    return {
        "features": len(features),
        "features_with_r": int(features[r_column(2)].count()),
        **{f"mean_{column}": features[column].mean() for column in averaged},
        "share_above_0.75": share_well_predicted(features),
    }


def share_well_predicted(features: pd.DataFrame, column: str = r_column(2)) -> float:
    """Of the features that have an r in that column, the share above Pearce et al.'s threshold of 0.75."""
    return float((features[column].dropna() > 0.75).mean())


def threshold_table(features: pd.DataFrame) -> pd.DataFrame:
    """Per rank and statistic of r: its `value`, and a 95% bootstrap interval over the `features` that have an r.

    With a fit, the same statistic follows for the linear baseline and for the whole fit.
    """
    baselines = {name: _summaries(features[name].dropna().to_numpy()) for name in (R_LINEAR, R_FIT) if name in features}
    tables = []
    for rank in ranks_in(features):
        r = features[r_column(rank)].dropna().to_numpy()
        rng = np.random.default_rng(0)
        resampled = [_summaries(rng.choice(r, len(r))) for _ in range(_RESAMPLES)]
        low, high = np.quantile(resampled, [0.025, 0.975], 0)
        about = {"rank": rank, "features": len(r), "statistic": _SUMMARIES}
        tables.append(pd.DataFrame({**about, "value": _summaries(r), "low": low, "high": high, **baselines}))
    return pd.concat(tables, ignore_index=True)


def _summaries(r: np.ndarray) -> list[float]:
    if not len(r):
        return [np.nan] * len(_SUMMARIES)
    shares = [np.count_nonzero(r > threshold) / len(r) for threshold in THRESHOLDS]
    return [float(r.mean()), float(np.median(r)), *shares]
