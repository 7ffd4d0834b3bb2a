"""The circuits report."""

import pandas as pd

from jaxbil.experiments.circuits.config import FEATURES_FILE
from jaxbil.experiments.circuits.record import CircuitAnalysis
from jaxbil.experiments.circuits.sections import circuit_sections, warnings
from jaxbil.report.parts import STUDY, Page, provenance
from jaxbil.runs import Runs


def make_page(runs: Runs) -> Page:
    config = runs.config
    analysis = runs.record(CircuitAnalysis)
    row = runs.table.iloc[0]
    return Page(
        title=f"Circuits in layer {config['layer']} of {config['model']}",
        subtitle=f"{row.features:,} output features, on {row.tokens:,} tokens of {runs.results['data']['name']}.",
        warnings=[*runs.results["model"]["warnings"], *warnings(analysis, row)],
        source=STUDY,
        claims=runs.results["claims"],
        sections=circuit_sections(analysis, row, config),
        facts={"Output SAE": config["sae_out"], "Input SAE": config["sae_in"] or "none", **provenance(runs.results)},
        csv_files={FEATURES_FILE: analysis.features},
    )


def summary(runs: Runs) -> pd.DataFrame:
    thresholds = runs.record(CircuitAnalysis).thresholds
    by_rank = thresholds.pivot(index=["rank", "features"], columns="statistic", values="value")
    cells = by_rank[["mean", "median", "above 0.75"]].map("{:.3f}".format)
    return cells.rename(columns={"mean": "mean r"}).reset_index()
