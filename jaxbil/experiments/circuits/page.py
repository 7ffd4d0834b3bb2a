"""The circuits report."""

import pandas as pd

from jaxbil.experiments.circuits.sections import circuit_sections, warnings
from jaxbil.report.parts import STUDY, Page, provenance
from jaxbil.runs import Runs


def make_page(runs: Runs) -> Page:
    config, data, row = runs.config, runs.results["data"], runs.table.iloc[0]
    return Page(
        title=f"Circuits in layer {config['layer']} of {config['model']}",
        subtitle=f"{row.features:,} output features, on {row.tokens:,} tokens of {data['name']}.",
        warnings=[*runs.results["model"]["warnings"], *warnings(runs)],
        source=STUDY,
        claims=runs.results["claims"],
        sections=circuit_sections(runs),
        facts={"Output SAE": config["sae_out"], "Input SAE": config["sae_in"] or "none", **provenance(runs.results)},
    )


def summary(runs: Runs) -> pd.DataFrame:
    table = runs.tables["thresholds"].pivot(index=["rank", "features"], columns="statistic", values="value")
    return table[["mean", "median", "above 0.75"]].map("{:.3f}".format).rename(columns={"mean": "mean r"}).reset_index()
