"""The report sections on one layer's circuits, wherever the model was trained."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from jaxbil.language.circuits import columns
from jaxbil.language.circuits.columns import COVERED_BY_INPUTS, COVERED_BY_PAIRS, R_FIT, R_LINEAR, r_column
from jaxbil.language.circuits.pages import figures
from jaxbil.language.circuits.pages.ablations import ablation_section
from jaxbil.language.circuits.pages.checks import faithfulness_section, has_fit, noted_picture
from jaxbil.language.circuits.pages.explorer import PREDICTIONS, explorer, predictions, side_labels, words_of
from jaxbil.language.circuits.pages.verdict import on_features
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.report.page import Chooser, Element, Section, Table, Text, counted, number, percent

_PICTURED = 6
_BASELINES = {R_LINEAR: "Linear mean", R_FIT: "Whole fit mean"}


def circuit_sections(
    analysis: CircuitAnalysis, row: pd.Series, config: Mapping[str, Any], transcoder: bool = False
) -> list[Section]:
    """`row` is the analysed model's, in the run's table."""
    sections = [
        explorer_section(analysis, row),
        Section(
            "Low-rank correlation",
            _about_r(row, transcoder),
            [
                Table(interval_table(analysis.thresholds, "rank")),
                noted_picture("correlation", figures.correlation(analysis.features), "Features with an r.", row),
            ],
        ),
        *own_metric_sections(analysis),
        Section(
            "Circuits",
            "Strength is |λ1| + |λ2|. The AND score is the reproduction study's Eq. 9, which peaks at rank one. The "
            "product score is 1 only for a product of two orthogonal directions. These are the leaders by each among "
            "the features with five active tokens, after any that you asked for or found by a contrast.",
            [Table(_leading(analysis)), *_contrast(analysis.contrast, config), circuit_pictures(analysis, row)],
        ),
    ]
    if analysis.ablations is not None:
        sections.append(ablation_section(analysis))
    return [*sections, faithfulness_section(row, transcoder)]


def explorer_section(analysis: CircuitAnalysis, row: pd.Series, sections: Sequence[str] = ()) -> Section:
    about = "Choose a row to open it. Each feature has an address that you can keep or send."
    if analysis.profiles is None:
        about += (
            " This run did not explore its features, so most of each explanation is missing. To add it, repeat "
            "the command that made the run, with explore set to true. If that finds the run already finished, delete "
            "results.json first."
        )
    return Section("Feature explorer", about, [explorer(analysis, int(row.tokens), sections)])


def _about_r(row: pd.Series, transcoder: bool) -> str:
    intervals = "Brackets hold 95% bootstrap intervals over features."
    if not has_fit(row):
        return (
            "Pearson's r between a feature and the sum of its leading eigenpairs' terms, over the tokens on which it "
            f"is active. A feature needs five of them. Padding and BOS are left out. {intervals}"
        )
    truth = "the real MLP's output along a feature's decoder" if transcoder else "a feature of the real MLP's output"
    return (
        f"Pearson's r between {truth} and its prediction, over the tokens on which it is active. A feature needs five "
        "of them. A prediction at some rank is that many eigenpairs of the fit, plus the linear term that suits them "
        f"best. So the eigenpairs explain only what they add to the best linear map. {intervals}"
    )


def interval_table(thresholds: pd.DataFrame, by: str) -> pd.DataFrame:
    """The reproduction study's Table 3, with a row for each value of `by`."""

    def cell(row: pd.Series) -> str:
        if row.statistic.startswith("above"):
            return f"{number(row.value, '.1%')} [{number(100 * row.low, '.0f')}, {number(100 * row.high, '.0f')}]"
        return f"{number(row.value)} [{number(row.low, '.2f')}, {number(row.high, '.2f')}]"

    lines = []
    for key, rows in thresholds.groupby(by, sort=False):
        cells = {row.statistic.capitalize(): cell(row) for _, row in rows.iterrows()}
        mean = rows.set_index("statistic").loc["mean"]
        if baselines := {title: number(mean[column]) for column, title in _BASELINES.items() if column in rows}:
            # They stand beside the mean, and take the place of the lower thresholds.
            cells = {"Mean": cells["Mean"], **baselines, "Median": cells["Median"], "Above 0.75": cells["Above 0.75"]}
        lines.append({by.capitalize(): key, "n": rows["features"].iloc[0], **cells})
    return pd.DataFrame(lines)


def _leading(analysis: CircuitAnalysis) -> pd.DataFrame:
    words = side_labels(analysis, "out")
    return pd.DataFrame(
        {
            "Feature": row.feature,
            "Peaks on" if analysis.profiles is None else "Fires on": words[row.feature],
            "Found by": row.reason.replace("_", " "),
            "Tokens": row.count,
            "λ1": number(row.lambda_1, "+.3g"),
            "λ2": number(row.lambda_2, "+.3g"),
            "AND": number(row.and_score, ".2f"),
            "Product": number(row.product_score, ".2f"),
            "r at rank 2": number(getattr(row, r_column(2)), ".2f"),
            **({"Linear r": number(row.r_linear, ".2f")} if analysis.is_fitted else {}),
            **({"Nonlinear share": percent(getattr(row, columns.share_column(2)))} if analysis.has_shares else {}),
            "Top 100 pairs (chance)": f"{row.share:.2%} ({row.chance_share:.2%})" if pd.notna(row.share) else "",
        }
        for row in analysis.leading.merge(analysis.features).itertuples()
    )


def _contrast(contrast: pd.DataFrame | None, config: Mapping[str, Any]) -> list[Element]:
    if contrast is None:
        return []
    cells = {"Contrast: feature": contrast["feature"]}
    for key in ("prompts", "against"):
        first_prompt = config[key][0]
        cells[f"Mean at “{first_prompt[:40]}”…"] = contrast[key].map("{:.3g}".format)
    return [Table(pd.DataFrame(cells))]


def circuit_pictures(analysis: CircuitAnalysis, row: pd.Series) -> Chooser:
    asked_for = int((analysis.leading["reason"] == "asked for").sum())  # they come first, and each gets a picture
    features = analysis.leading["feature"][: max(_PICTURED, asked_for)].tolist()
    names = None if analysis.contexts_in is None else [words_of(label) for label in side_labels(analysis, "in")]
    caption = "Red raises the feature and blue lowers it. Token directions are drawn at one length."
    panels: dict[tuple[int, ...], list[Element]] = {}
    for place, feature in enumerate(features):
        figure = figures.circuit(analysis.circuit(feature), names=names)
        panels[(place,)] = [noted_picture(f"circuit_{feature}", figure, caption, row)]
    return Chooser({"Feature": [analysis.name(feature) for feature in features]}, panels)


def scored(features: pd.DataFrame) -> pd.DataFrame:
    """The features that have an r in their own metric."""
    return (
        features.dropna(subset=columns.own_metric_column(2))
        if columns.own_metric_column(2) in features
        else features.iloc[:0]
    )


def opening(analysis: CircuitAnalysis) -> list[str]:
    """For a run of SAE features."""
    features = scored(analysis.features)
    if not len(features):
        return [_opening_from_weights(analysis.features)]
    mean = features[list(PREDICTIONS)].mean().map("{:.2f}".format)
    source = "the fit's weights, with a linear term," if analysis.is_fitted else "the weights alone"
    assert analysis.profiles is not None
    tangent = " with its tangent" if analysis.profiles.own_is_centred else ""
    sentences = [
        f"With their own eigenvalues, two eigenpairs from {source} predict a feature with a mean r of "
        f"{mean[columns.HELD_OUT_R_WEIGHTS]}, over {counted(len(features), 'feature')} on held-out documents. "
        "Two that are chosen on the feature's own tokens, in its own metric, reach "
        f"{mean[columns.own_metric_column(2)]}{tangent}. "
        f"Of the linear baselines, the MLP's best linear map reaches {mean[columns.HELD_OUT_R_LINEAR]}, the feature's "
        f"tangent {mean[columns.HELD_OUT_R_TANGENT]}, and a regression on its own tokens "
        f"{mean[columns.HELD_OUT_R_REGRESSION]}."
    ]
    if COVERED_BY_INPUTS in features and features[COVERED_BY_INPUTS].count():
        sentences.append(
            f"The explorer's input features cover {features[COVERED_BY_INPUTS].median():.0%} of the median feature, "
            f"and its pairs of input features {features[COVERED_BY_PAIRS].median():.0%}."
        )
    return list(filter(None, [on_features(analysis.features), " ".join(sentences)]))


def _opening_from_weights(features: pd.DataFrame) -> str:
    r = features[r_column(2)].dropna()
    if not len(r):
        return "No feature is active often enough on this text to be scored. Give a longer text."
    if R_LINEAR in features:
        baseline = f"the best linear map with {number(features[R_LINEAR].mean(), '.2f')}"
    else:
        baseline = f"one eigenpair with {number(features[r_column(1)].mean(), '.2f')}"
    return f"Two eigenpairs predict {counted(len(r), 'feature')} with a mean r of {r.mean():.2f}, and {baseline}."


def held_out_table(analysis: CircuitAnalysis) -> pd.DataFrame:
    r = scored(analysis.features)[list(PREDICTIONS)].rename(columns=predictions(analysis))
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
    parts = [Table(held_out_table(analysis)), *_share_parts(analysis.features)]
    return [Section("In each feature's own metric", about, parts)]


def _share_parts(features: pd.DataFrame) -> list[Element]:
    if columns.share_column(2) not in features or not features[columns.share_column(2)].count():
        return []
    titles = {
        columns.WEIGHTS: "From the weights alone",
        columns.OWN: "In its own metric",
        columns.RANDOM: "Random pairs",
    }
    lines = [
        {
            "Pairs": title,
            **{str(rank): percent(features[columns.share_column(rank, view)].median()) for rank in columns.OWN_RANKS},
        }
        for view, title in titles.items()
    ]
    about = (
        "The nonlinear share is the part of the variance that a feature's best baseline leaves which some pairs "
        "explain. They get new weights and a linear term for it, which are fitted on every second document. "
        "This is its median on the others, for each number of pairs."
    )
    return [Text(about), Table(pd.DataFrame(lines))]
