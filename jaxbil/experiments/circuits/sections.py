"""The report sections on one layer's circuits, wherever the model was trained."""

import pandas as pd

from jaxbil import plots
from jaxbil.analysis.circuits.circuit import Circuit
from jaxbil.analysis.circuits.faithfulness import EXACT_ENOUGH
from jaxbil.experiments.circuits.browser import browser, favourite_words
from jaxbil.report.parts import Chooser, Part, Picture, Section, Table, number
from jaxbil.runs import Runs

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


def warnings(runs: Runs) -> list[str]:
    row, notes = runs.table.iloc[0], []
    if row.eigenpair_error > EXACT_ENOUGH:
        notes.append(f"The eigenpairs miss the true pre-activations by {row.eigenpair_error:.1e}. Distrust this page.")
    for side, share in (("output", row.unexplained_out), ("input", row.unexplained_in)):
        if share > 0.5:
            notes.append(
                f"The {side} SAE leaves {share:.0%} of the variance unexplained. Is it of this model and layer?"
            )
    if unsolved := int((~runs.tables["features"]["converged"]).sum()):
        notes.append(f"The eigenpairs of {unsolved} features did not converge; features.csv marks them.")
    return notes


def circuit_sections(runs: Runs) -> list[Section]:
    row, tables = runs.table.iloc[0], runs.tables
    checks = [(what, unit, number(row[key], spec)) for key, (what, unit, spec) in _CHECKS.items() if pd.notna(row[key])]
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
                Table(interval_table(tables["thresholds"], "rank")),
                Picture("correlation", plots.correlation(tables["features"]), "Features with an r."),
            ],
        ),
        Section(
            "Circuits",
            "Strength is |λ1| + |λ2|. The AND score is the study's Eq. 9, which peaks at rank one. The product score "
            "is 1 only for a product of two orthogonal directions. These are the leaders by each among the features "
            "with five active tokens, after any that you asked for or found by a contrast.",
            [Table(_leading(runs)), *_contrast(runs), _pictures(runs)],
        ),
    ]
    if "ablations" in tables:
        about = (
            "The top two eigenpairs are removed from the weights, along the feature's decoder. The controls subtract "
            "the same eigenvalues in random directions; their range is given. All are measured on some documents in "
            "which the feature is active."
        )
        sections.append(Section("Ablations", about, [Table(_ablations(tables["ablations"]))]))
    about = "Sort by a column, or search by number or by the tokens on which a feature peaks. Choose a row to open it."
    return [*sections, Section("Feature browser", about, [browser(runs)])]


def interval_table(thresholds: pd.DataFrame, by: str) -> pd.DataFrame:
    """The study's Table 3, with a row for each value of `by`."""

    def cell(row: pd.Series) -> str:
        if row.statistic.startswith("above"):
            return f"{number(row.value, '.1%')} [{number(100 * row.low, '.0f')}, {number(100 * row.high, '.0f')}]"
        return f"{number(row.value)} [{number(row.low, '.2f')}, {number(row.high, '.2f')}]"

    return pd.DataFrame(
        {
            by.capitalize(): key,
            "n": rows["features"].iloc[0],
            **{r.statistic.capitalize(): cell(r) for _, r in rows.iterrows()},
        }
        for key, rows in thresholds.groupby(by, sort=False)
    )


def stored_circuit(runs: Runs, feature: int) -> Circuit:
    def own(name: str) -> pd.DataFrame:
        table = runs.tables[name]
        return table[table["feature"] == feature].drop(columns="feature").reset_index(drop=True)

    inputs, row = own("inputs"), own("leading").iloc[0]
    matrix = own("interactions")["value"].to_numpy().reshape(len(inputs), len(inputs))
    values = runs.analysis["values"][feature]
    return Circuit(
        feature, values, inputs, matrix, own("directions"), own("related"), row.share, row.chance_share, own("samples")
    )


def _leading(runs: Runs) -> pd.DataFrame:
    words = favourite_words(runs, "out")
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
            "r at rank 2": number(row.r_rank_2, ".2f"),
            "Top 100 pairs (chance)": f"{row.share:.2%} ({row.chance_share:.2%})" if pd.notna(row.share) else "",
        }
        for row in runs.tables["leading"].merge(runs.tables["features"]).itertuples()
    )


def _contrast(runs: Runs) -> list[Part]:
    if "contrast" not in runs.tables:
        return []
    table = runs.tables["contrast"]
    columns = {
        f"Mean at “{runs.config[key][0][:40]}”…": table[key].map("{:.3g}".format) for key in ("prompts", "against")
    }
    return [Table(pd.DataFrame({"Contrast: feature": table["feature"], **columns}))]


def _pictures(runs: Runs) -> Chooser:
    features = runs.tables["leading"]["feature"][:_PICTURED].tolist()
    names = favourite_words(runs, "in") if "contexts_in_tokens" in runs.analysis else None
    caption = "Red raises the feature and blue lowers it. Token directions are drawn at one length."
    pictures = [Picture(f"circuit_{f}", plots.circuit(stored_circuit(runs, f), names=names), caption) for f in features]
    return Chooser({"Feature": list(map(str, features))}, {(place,): [p] for place, p in enumerate(pictures)})


def _ablations(table: pd.DataFrame) -> pd.DataFrame:
    names = {"activation": "Mean activation", "loss_active": "Loss where active", "loss_elsewhere": "Loss elsewhere"}

    def cell(values: pd.Series) -> str:
        return " to ".join(dict.fromkeys(number(end, ".3f") for end in (values.min(), values.max())))

    return pd.DataFrame(
        {
            "Feature": feature,
            "Active tokens": rows["active_tokens"].iloc[0],
            "Edit": edit,
            **{label: cell(rows[key]) for key, label in names.items()},
        }
        for (feature, edit), rows in table.groupby(["feature", "edit"], sort=False)
    )
