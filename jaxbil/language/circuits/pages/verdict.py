"""What the pairs say of an output beyond a linear map, in words. docs/language.md gives the thresholds."""

import re

import numpy as np
import pandas as pd

from jaxbil.language.circuits.columns import (
    HELD_OUT_R_LINEAR,
    HELD_OUT_R_REGRESSION,
    HELD_OUT_R_TANGENT,
    OWN,
    R_BEST,
    R_BEST_LINEAR,
    R_FIT,
    R_LINEAR,
    RANDOM,
    REFINED,
    SHARE_HIGH,
    SHARE_LOW,
    SHARE_TOKENS,
    WEIGHTS,
    WHITENED,
    r_column,
    ranks_in,
    share_column,
)
from jaxbil.language.circuits.positions import ALL, LAST, LIKELY
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.shares import views_in_order
from jaxbil.report.page import counted, number, percent

_ALL_LINEAR = 0.98  # of the variance
_FEWEST, _WIDEST = 100, 0.3  # the positions and the interval that a verdict may rest on
_NAMED = 8  # outputs with one verdict
_MUCH, _SOME = 1 / 3, 0.1  # of what the linear map leaves

TOO_FEW = "Too few positions to judge"
CONSTANT = "Constant on this text"
LINEAR = "A linear map says it all"
MUCH = "Two pairs say much that a linear map cannot"
SOME = "Not of low rank, though two pairs add to a linear map"
LITTLE = "Not of low rank"

_SOURCES = {
    WEIGHTS: "from the weights alone",
    WHITENED: "whitened with the fit's text",
    REFINED: "refined on the fit's text",
}
_WHERE = {ALL: "tokens", LAST: "last tokens", LIKELY: "tokens after which the model most expects {}"}


def verdict_on(scores: pd.Series) -> str:
    """`scores` is a direction's row of the table."""
    low, high = scores[SHARE_LOW], scores[SHARE_HIGH]
    if scores[SHARE_TOKENS] < _FEWEST:
        return TOO_FEW
    if scores[R_BEST_LINEAR] >= np.sqrt(_ALL_LINEAR):
        return LINEAR
    if scores[[R_BEST_LINEAR, R_LINEAR]].isna().all():
        return CONSTANT
    if not (high - low <= _WIDEST or low >= _MUCH or high < _SOME):
        return TOO_FEW
    share = scores[share_column(2)] if low > max(0, scores[share_column(2, RANDOM)]) else 0
    if share >= _SOME:
        return MUCH if share >= _MUCH else SOME
    return LITTLE if high < _MUCH else TOO_FEW


def finding(analysis: CircuitAnalysis, feature: int) -> str:
    """The verdict on a direction, and the figures that it rests on."""
    scores = analysis.features.iloc[feature]
    tokens = _WHERE[analysis.positions_of(feature)].format(" or ".join(analysis.tokens_of(feature)))
    where = f"{scores.get(SHARE_TOKENS, scores['count']):,} held-out {tokens}"
    if not analysis.has_shares:
        return (
            f"On {where}, the best linear map predicts {scores.label} with r = {number(scores[R_LINEAR])}, two "
            f"eigenpairs with a linear term {number(scores[r_column(2)])}, and the whole fit {number(scores[R_FIT])}."
        )
    verdict = verdict_on(scores)
    name = re.sub("^neuron ", "Neuron ", scores.label)
    sentences = [f"{name}: {verdict.lower()}."]
    if pd.isna(scores[R_BEST_LINEAR]):
        sentences.append(f"The text has {where}.")
    else:
        sentences.append(f"On {where}, the best linear map has r = {number(scores[R_BEST_LINEAR])}.")
    if pd.notna(scores[share_column(2)]):
        view = views_in_order(scores)[0]
        weights = (
            "" if view == WEIGHTS else f", and two from the weights alone {percent(scores[share_column(2, WEIGHTS)])}"
        )
        sentences.append(
            f"Two pairs {_SOURCES[view]} bring that to {number(scores[R_BEST])}, and so explain "
            f"{percent(scores[share_column(2)])} of what it leaves{_in_brackets(scores)}. Random pairs explain "
            f"{percent(scores[share_column(2, RANDOM)])}{weights}."
        )
    if verdict in (SOME, LITTLE):
        sentences.append(_rank_needed(analysis.features, scores))
    elif verdict == TOO_FEW:
        sentences.append("Give more text, or choose other positions.")
    return " ".join(filter(None, sentences))


def interval(scores: pd.Series) -> str:
    return "n/a" if pd.isna(scores[SHARE_LOW]) else f"{percent(scores[SHARE_LOW])} to {percent(scores[SHARE_HIGH])}"


def _in_brackets(scores: pd.Series) -> str:
    return "" if pd.isna(scores[SHARE_LOW]) else f" (95% interval: {interval(scores)})"


def _rank_needed(features: pd.DataFrame, scores: pd.Series) -> str:
    ranks = ranks_in(features)
    if enough := [rank for rank in ranks if scores[share_column(rank)] >= 0.5]:
        view = views_in_order(scores, enough[0])[0]
        return f"Half is first explained at rank {enough[0]}, by pairs {_SOURCES[view]}."
    most = max(scores[share_column(rank)] for rank in ranks)
    return f"Even with up to {ranks[-1]} pairs, the share is at most {percent(most)}." * (ranks[-1] > 2)


def tally_of_verdicts(features: pd.DataFrame) -> str:
    """For more directions than an opening can name."""
    sentences = []
    for verdict, labels in features.groupby(features.apply(verdict_on, axis=1), sort=False)["label"]:
        more = f" and {len(labels) - _NAMED:,} more" if len(labels) > _NAMED else ""
        sentences.append(f"{verdict}: {', '.join(labels[:_NAMED])}{more}.")
    best, random = (percent(features[share_column(2, view)].mean()) for view in (None, RANDOM))
    return (
        f"{' '.join(sentences)} Of the held-out variance that the best linear map leaves, two pairs explain {best} on "
        f"average, and random pairs {random}."
    )


def on_features(features: pd.DataFrame) -> str:
    """The verdict on an SAE's features, by their median. Empty if the run has no shares."""
    if share_column(2) not in features:
        return ""
    linear = features[[HELD_OUT_R_TANGENT, HELD_OUT_R_LINEAR, HELD_OUT_R_REGRESSION]].max(axis=1).dropna()
    judged = features.dropna(subset=share_column(2))
    most = "most features" if len(judged) == len(features) else "most of the features that are active often enough"
    if len(linear) and linear.median() >= np.sqrt(_ALL_LINEAR):
        verdict = f"For {most}, a linear map says it all."
    elif judged.empty:
        return "No feature is active often enough on this text to tell what its eigenpairs add to a linear map."
    elif (share := float(judged[share_column(2)].median())) >= _MUCH:
        verdict = f"For {most}, two eigenpairs say much that a linear map cannot."
    else:
        though = ", though two eigenpairs add to a linear map" if share >= _SOME else ""
        verdict = f"{most.capitalize()} are not of low rank{though}."
    if judged.empty:
        return verdict
    best, own, weights, random = (
        percent(judged[share_column(2, view)].median()) for view in (None, OWN, WEIGHTS, RANDOM)
    )
    return (
        f"{verdict} Of the held-out variance that a feature's best linear baseline leaves, two eigenpairs with a "
        f"linear term fitted for them explain a median of {best} in its better view, over {len(judged):,} of "
        f"{counted(len(features), 'feature')}. That is {own} in its own metric, which uses text, {weights} from the "
        f"weights alone, and {random} for random pairs. It is a third or more for "
        f"{counted(int((judged[share_column(2)] >= _MUCH).sum()), 'feature')}."
    )
