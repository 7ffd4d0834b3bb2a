"""The page that `jaxbil compare` writes."""

from collections.abc import Sequence

import pandas as pd

from jaxbil.language.circuits.pages import figures
from jaxbil.language.circuits.pages.compare import compare_circuits
from jaxbil.language.circuits.pages.features import interval_table
from jaxbil.language.circuits.pages.page_checks import fit_note, has_fit
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.statistics_ranks import R_LINEAR, r_column
from jaxbil.report.page import Page, Part, Picture, Section, Table, Text, number
from jaxbil.study.runs import Runs


def comparison_tables(runs: dict[str, Runs], features: Sequence[int]) -> list[pd.DataFrame]:
    tables = [interval_table(compare_circuits(runs).query("rank == 2"), "run")]
    if features:
        rows = compare_circuits(runs, features)
        r = rows[r_column(2)]
        in_first_run = r.groupby(rows["feature"]).transform(lambda by_run: by_run.iloc[0])
        columns = {
            "Feature": rows["feature"],
            "Run": rows["run"],
            "Tokens": rows["count"],
            "r at rank 2": r.map(number),
            "Change": (r - in_first_run).map(lambda change: number(change, "+.3f")),
        }
        if R_LINEAR in rows:
            columns["Linear r"] = rows[R_LINEAR].map(number)
        tables.append(pd.DataFrame(columns))
    return tables


def comparison_page(runs: dict[str, Runs], features: Sequence[int]) -> Page:
    figure = figures.correlation({name: run.record(CircuitAnalysis).features for name, run in runs.items()})
    parts: list[Part] = [
        *map(Table, comparison_tables(runs, features)),
        Picture("comparison", figure, "Features with an r."),
        *(Text(f"{name}: {note}") for name, run in runs.items() if (note := fit_note(run.table.iloc[0]))),
    ]
    about = "Pearson's r at rank 2. Brackets hold 95% bootstrap intervals over features."
    if len({has_fit(run.table.iloc[0]) for run in runs.values()}) > 1:
        about += " Only in the runs with a fit does r include a fitted linear term, so the two kinds do not compare."
    return Page(
        title="Low-rank correlation, run by run",
        subtitle=f"{len(runs)} runs.",
        sections=[Section("Comparison", about, parts)],
        facts={name: f"layer {run.table['layer'][0]}, on {run.results['data']['name']}" for name, run in runs.items()},
    )
