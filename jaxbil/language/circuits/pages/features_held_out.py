"""What a page says of the scores on held-out documents: its lead, and the section on the features' own metrics."""

import pandas as pd

from jaxbil.language.circuits import held_out
from jaxbil.language.circuits.record import COVERED_BY_INPUTS, COVERED_BY_PAIRS, CircuitAnalysis
from jaxbil.language.circuits.statistics_ranks import R_LINEAR, r_column
from jaxbil.report.page import Section, Table, counted, number

_PREDICTIONS = {
    held_out.R_WEIGHTS: "Rank 2, from the weights alone",
    **{held_out.r_own(rank): f"Rank {rank}, in its own metric" for rank in held_out.OWN_RANKS},
    held_out.R_TANGENT: "Baseline: the tangent at its mean input",
    held_out.R_LINEAR_MAP: "Baseline: the MLP's best linear map",
    held_out.R_REGRESSION: "Baseline: a linear regression on its own tokens",
}


def predictions(analysis: CircuitAnalysis) -> dict[str, str]:
    """The title of each score. It names any linear term, which may explain more than the eigenpairs do."""
    titles = dict(_PREDICTIONS)
    if R_LINEAR in analysis.features:
        titles[held_out.R_WEIGHTS] = "Rank 2, from the weights, plus a linear term fitted on text"
    if analysis.profiles is not None and analysis.profiles.own_is_centred:
        for rank in held_out.OWN_RANKS:
            titles[held_out.r_own(rank)] += ", plus the tangent"
    return titles


def scored(features: pd.DataFrame) -> pd.DataFrame:
    """The features that have an r in their own metric."""
    return features.dropna(subset=held_out.r_own(2)) if held_out.r_own(2) in features else features.iloc[:0]


def lead(analysis: CircuitAnalysis) -> list[str]:
    """For a run of SAE features."""
    features = scored(analysis.features)
    if not len(features):
        return [_lead_from_weights(analysis.features)]
    mean = features[list(_PREDICTIONS)].mean().map("{:.2f}".format)
    source = "the fit's weights, with a linear term," if R_LINEAR in features else "the weights alone"
    assert analysis.profiles is not None
    tangent = " with its tangent" if analysis.profiles.own_is_centred else ""
    sentences = [
        f"Two eigenpairs from {source} predict a feature with a mean r of {mean[held_out.R_WEIGHTS]}, over "
        f"{counted(len(features), 'feature')} on held-out documents. "
        f"Two that are chosen on the feature's own tokens, in its own metric, reach {mean[held_out.r_own(2)]}{tangent}. "
        f"Of the linear baselines, the MLP's best linear map reaches {mean[held_out.R_LINEAR_MAP]}, the feature's "
        f"tangent {mean[held_out.R_TANGENT]}, and a regression on its own tokens {mean[held_out.R_REGRESSION]}."
    ]
    if COVERED_BY_INPUTS in features and features[COVERED_BY_INPUTS].count():
        sentences.append(
            f"The explorer's input features cover {features[COVERED_BY_INPUTS].median():.0%} of the median feature, "
            f"and its pairs of input features {features[COVERED_BY_PAIRS].median():.0%}."
        )
    return [" ".join(sentences)]


def _lead_from_weights(features: pd.DataFrame) -> str:
    r = features[r_column(2)].dropna()
    if not len(r):
        return "No feature is active often enough on this text to be scored. Give a longer text."
    if R_LINEAR in features:
        baseline = f"the best linear map with {number(features[R_LINEAR].mean(), '.2f')}"
    else:
        baseline = f"one eigenpair with {number(features[r_column(1)].mean(), '.2f')}"
    return f"Two eigenpairs predict {counted(len(r), 'feature')} with a mean r of {r.mean():.2f}, and {baseline}."


def held_out_table(analysis: CircuitAnalysis) -> pd.DataFrame:
    r = scored(analysis.features)[list(_PREDICTIONS)].rename(columns=predictions(analysis))
    statistics = {
        "Mean r": r.mean().map(number),
        "Standard error": r.sem().map(number),
        "Median": r.median().map(number),
        "Above 0.75": (r > 0.75).mean().map("{:.1%}".format),
    }
    return pd.DataFrame(statistics).reset_index(names="Prediction")


def own_metric_sections(analysis: CircuitAnalysis) -> list[Section]:
    """None if no feature has a score."""
    count = len(scored(analysis.features))
    if not count:
        return []
    assert analysis.profiles is not None
    tangent = " They are added to the tangent." if analysis.profiles.own_is_centred else ""
    about = (
        "The weights alone treat all input directions alike. A feature's own metric weighs them by how large they are "
        f"where it is active, so these eigenpairs use the text.{tangent} The metrics and the regressions come from "
        f"every second document, and r is on active tokens of the others, for {counted(count, 'feature')}. The "
        "regression, whose ridge is cross-validated, does not read the weights."
    )
    return [Section("In each feature's own metric", about, [Table(held_out_table(analysis))])]
