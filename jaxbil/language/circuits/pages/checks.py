"""What a circuits page says of its own exactness: that of the eigenpairs, the SAEs and the quadratic fit."""

from collections.abc import Mapping

import pandas as pd

from jaxbil.language import left_out
from jaxbil.language.circuits.faithfulness import EXACT_ENOUGH
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.shares import ROUNDING
from jaxbil.language.quadratic.page import POOR_FIT
from jaxbil.report.drawing import Figure
from jaxbil.report.page import Picture, Section, Table, Text, counted, number

_VARIANCE = "unexplained variance"
_KL = "KL divergence, nats a token"


def has_fit(row: pd.Series) -> bool:
    """`row` is the analysed model's, in the run's table. Beside other twins, a bilinear one has empty cells."""
    return pd.notna(row.get("fit_tokens"))


def is_exact(row: pd.Series) -> bool:
    return not has_fit(row) or row.fit_unexplained < ROUNDING


def fit_note(row: pd.Series) -> str:
    if not has_fit(row):
        return ""
    if is_exact(row):
        linear = number(row.fit_unexplained_linear, ".1%")
        return f"This MLP is exactly quadratic. On this text the best linear map misses {linear} of its variance."
    return (
        f"On this text the fit misses {number(row.fit_unexplained, '.1%')} of the MLP's variance, and the best "
        f"linear map {number(row.fit_unexplained_linear, '.1%')}."
    )


def noted_picture(name: str, figure: Figure, caption: str, row: pd.Series) -> Picture:
    """The fit's error is drawn into the figure, so that it stays with the figure's file."""
    if has_fit(row):
        figure.supxlabel(fit_note(row), fontsize=9, color="dimgrey")
    return Picture(name, figure, caption)


def warnings(analysis: CircuitAnalysis, row: pd.Series) -> list[str]:
    notes = [left_out.EARLIER_RULES] if analysis.outliers is None else []
    if has_fit(row) and not row.fit_unexplained <= POOR_FIT:
        notes.append(f"{fit_note(row)} So this is a rough account. A fit on more text of this kind may do better.")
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


def outlier_notes(analysis: CircuitAnalysis, row: pd.Series) -> list[str]:
    """A sentence for the analysed text and one for the fit's, where either has outlying tokens."""
    if analysis.outliers is None:
        return []
    notes = []
    for text, found in analysis.outliers.groupby("text", sort=False):
        count = int(found["count"].sum())
        total, use = (row.fit_tokens, "fit") if text == left_out.FITTED else (row.tokens + count, "analysis")
        notes.append(
            f"The {use} leaves out {counted(count, 'token')} of {total:,.0f} for huge activations: "
            f"{left_out.named(found)}."
        )
    return notes


def left_out_sections(analysis: CircuitAnalysis, row: pd.Series, census: Mapping[str, int] | None) -> list[Section]:
    """None for a stored run that counted everything."""
    if analysis.outliers is None or census is None:
        return []
    documents = (
        f"{left_out.about_documents(census, 'to be analysed')} That leaves out "
        f"{counted(census['repeats'], 'repeat')}, and {census['seen']:,} that were used for fitting or training."
    )
    tokens = " ".join([left_out.RULE, *(outlier_notes(analysis, row) or ["This text has no outlying token."])])
    return [Section(left_out.TITLE, documents, [Text(tokens)])]


def faithfulness_section(row: pd.Series, transcoder: bool) -> Section:
    about = "Whether the weights and the SAEs describe the model that runs, on documents from all over the text."
    if has_fit(row):
        about = (
            f"The eigenpairs are those of a quadratic fit to the MLP, made on {row.fit_tokens:,.0f} tokens of other "
            "documents. This table compares it with the model that runs, on documents from all over the analysed "
            "text. The KL divergence is how far the model's next-token probabilities move. Lower is better."
        )
    return Section("Faithfulness", about, [faithfulness_table(row, transcoder)])


def faithfulness_table(row: pd.Series, transcoder: bool) -> Table:
    exact = "the whole fit" if has_fit(row) else "the true pre-activation"
    checks = {
        "fit_unexplained": ("The quadratic fit, against the MLP's output", _VARIANCE, ".3f"),
        "fit_unexplained_linear": ("The best linear map, against the MLP's output", _VARIANCE, ".3f"),
        "unexplained_out": (
            "The transcoder, against the MLP's output" if transcoder else "The output SAE",
            _VARIANCE,
            ".3f",
        ),
        "unexplained_in": ("The input SAE", _VARIANCE, ".3f"),
        "lost_through_input": ("Active features, computed from the input SAE's latents", _VARIANCE, ".3f"),
        "r_through_input": ("The same", "mean r", ".3f"),
        "fit_kl": ("The model with the fit in the MLP's place", _KL, ".4f"),
        "fit_kl_linear": ("The model with the best linear map in its place", _KL, ".4f"),
        "fit_kl_mean": ("The model with the MLP's mean in its place", _KL, ".4f"),
        "eigenpair_error": (f"All eigenpairs plus the affine terms, against {exact}", "relative error", ".1e"),
    }
    lines = []
    for column, (what, unit, spec) in checks.items():
        if pd.notna(row.get(column)):
            lines.append((what, unit, number(row[column], spec)))
    return Table(pd.DataFrame(lines, columns=["What", "Measure", "Value"]))
