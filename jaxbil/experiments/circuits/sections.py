"""The report sections on one layer's circuits, wherever the model was trained."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxbil import plots
from jaxbil.analysis.circuits.faithfulness import EXACT_ENOUGH
from jaxbil.analysis.circuits.ranks import r_column
from jaxbil.experiments.circuits.browser import browser, favourite_words
from jaxbil.experiments.circuits.record import CircuitAnalysis
from jaxbil.report.parts import Chooser, Part, Picture, Section, Table, number

_PICTURED = 6
_CHECKS = {
    "eigenpair_error": (
        "All eigenpairs plus the affine terms, against the true pre-activation",
        "relative error",
        ".1e",
    ),
    "unexplained_out": ("The output SAE", "unexplained variance", ".3f"),
    "unexplained_in": ("The input SAE", "unexplained variance", ".3f"),
    "lost_through_input": ("Active features, computed from the input SAE's latents", "unexplained variance", ".3f"),
    "r_through_input": ("The same", "mean r", ".3f"),
}


def warnings(analysis: CircuitAnalysis, row: pd.Series) -> list[str]:
    notes = []
    if row.eigenpair_error > EXACT_ENOUGH:
        notes.append(f"The eigenpairs miss the true pre-activations by {row.eigenpair_error:.1e}. Distrust this page.")
    for side, share in (("output", row.unexplained_out), ("input", row.unexplained_in)):
        if share > 0.5:
            notes.append(
                f"The {side} SAE leaves {share:.0%} of the variance unexplained. Is it of this model and layer?"
            )
    if unsolved := int((~analysis.features["converged"]).sum()):
        notes.append(f"The eigenpairs of {unsolved} features did not converge; features.csv marks them.")
    return notes


def circuit_sections(analysis: CircuitAnalysis, row: pd.Series, config: Mapping[str, Any]) -> list[Section]:
    """`row` is the analysed model's, in the run's table."""
    checks = []
    for column, (what, unit, spec) in _CHECKS.items():
        if pd.notna(row[column]):
            checks.append((what, unit, number(row[column], spec)))
    sections = [
        Section(
            "Faithfulness",
            "Whether the weights and the SAEs describe the model that runs, on documents from all over the text.",
            [Table(pd.DataFrame(checks, columns=["What", "Measure", "Value"]))],
        ),
        Section(
            "Low-rank correlation",
            "Pearson's r between a feature and the sum of its leading eigenpairs' terms, over the tokens on which it "
            "is active. A feature needs five of them. Padding and BOS are left out. Brackets hold 95% bootstrap "
            "intervals over features.",
            [
                Table(interval_table(analysis.thresholds, "rank")),
                Picture("correlation", plots.correlation(analysis.features), "Features with an r."),
            ],
        ),
        Section(
            "Circuits",
            "Strength is |λ1| + |λ2|. The AND score is the study's Eq. 9, which peaks at rank one. The product score "
            "is 1 only for a product of two orthogonal directions. These are the leaders by each among the features "
            "with five active tokens, after any that you asked for or found by a contrast.",
            [Table(_leading(analysis)), *_contrast(analysis.contrast, config), _pictures(analysis)],
        ),
    ]
    if analysis.ablations is not None:
        about = (
            "The top two eigenpairs are removed from the weights, along the feature's decoder. The controls subtract "
            "the same eigenvalues in random directions; their range is given. All are measured on some documents in "
            "which the feature is active."
        )
        sections.append(Section("Ablations", about, [Table(_ablations(analysis.ablations))]))
    about = "Sort by a column, or search by number or by the tokens on which a feature peaks. Choose a row to open it."
    return [*sections, Section("Feature browser", about, [browser(analysis)])]


def interval_table(thresholds: pd.DataFrame, by: str) -> pd.DataFrame:
    """The study's Table 3, with a row for each value of `by`."""

    def cell(row: pd.Series) -> str:
        if row.statistic.startswith("above"):
            return f"{number(row.value, '.1%')} [{number(100 * row.low, '.0f')}, {number(100 * row.high, '.0f')}]"
        return f"{number(row.value)} [{number(row.low, '.2f')}, {number(row.high, '.2f')}]"

    lines = []
    for key, rows in thresholds.groupby(by, sort=False):
        cells = {row.statistic.capitalize(): cell(row) for _, row in rows.iterrows()}
        lines.append({by.capitalize(): key, "n": rows["features"].iloc[0], **cells})
    return pd.DataFrame(lines)


def _leading(analysis: CircuitAnalysis) -> pd.DataFrame:
    words = favourite_words(analysis.contexts_out, analysis.words)
    return pd.DataFrame(
        {
            "Feature": row.feature,
            "Peaks on": words[row.feature][:32],
            "Found by": row.reason.replace("_", " "),
            "Tokens": row.count,
            "λ1": number(row.lambda_1, "+.3g"),
            "λ2": number(row.lambda_2, "+.3g"),
            "AND": number(row.and_score, ".2f"),
            "Product": number(row.product_score, ".2f"),
            "r at rank 2": number(getattr(row, r_column(2)), ".2f"),
            "Top 100 pairs (chance)": f"{row.share:.2%} ({row.chance_share:.2%})" if pd.notna(row.share) else "",
        }
        for row in analysis.leading.merge(analysis.features).itertuples()
    )


def _contrast(contrast: pd.DataFrame | None, config: Mapping[str, Any]) -> list[Part]:
    if contrast is None:
        return []
    columns = {"Contrast: feature": contrast["feature"]}
    for key in ("prompts", "against"):
        first_prompt = config[key][0]
        columns[f"Mean at “{first_prompt[:40]}”…"] = contrast[key].map("{:.3g}".format)
    return [Table(pd.DataFrame(columns))]


def _pictures(analysis: CircuitAnalysis) -> Chooser:
    asked_for = int((analysis.leading["reason"] == "asked for").sum())  # they come first, and each gets a picture
    features = analysis.leading["feature"][: max(_PICTURED, asked_for)].tolist()
    names = None if analysis.contexts_in is None else favourite_words(analysis.contexts_in, analysis.words)
    caption = "Red raises the feature and blue lowers it. Token directions are drawn at one length."
    panels: dict[tuple[int, ...], list[Part]] = {}
    for place, feature in enumerate(features):
        figure = plots.circuit(analysis.circuit(feature), names=names)
        panels[(place,)] = [Picture(f"circuit_{feature}", figure, caption)]
    return Chooser({"Feature": list(map(str, features))}, panels)


def _ablations(table: pd.DataFrame) -> pd.DataFrame:
    labels = {"activation": "Mean activation", "loss_active": "Loss where active", "loss_elsewhere": "Loss elsewhere"}

    def span(values: pd.Series) -> str:
        low = number(values.min())
        high = number(values.max())
        return low if low == high else f"{low} to {high}"

    lines = []
    for (feature, edit), rows in table.groupby(["feature", "edit"], sort=False):
        spans = {label: span(rows[column]) for column, label in labels.items()}
        lines.append({"Feature": feature, "Active tokens": rows["active_tokens"].iloc[0], "Edit": edit, **spans})
    return pd.DataFrame(lines)
