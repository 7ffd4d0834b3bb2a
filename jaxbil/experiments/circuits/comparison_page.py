"""The page that `jaxbil compare` writes."""

from collections.abc import Sequence

import pandas as pd

from jaxbil import plots
from jaxbil.experiments.circuits.compare import compare_circuits
from jaxbil.experiments.circuits.sections import interval_table
from jaxbil.report.parts import Page, Part, Picture, Section, Table, number
from jaxbil.runs import Runs


def comparison_tables(runs: dict[str, Runs], features: Sequence[int]) -> list[pd.DataFrame]:
    tables = [interval_table(compare_circuits(runs).query("rank == 2"), "run")]
    if features:
        rows = compare_circuits(runs, features)
        change = rows["r_rank_2"] - rows.groupby("feature")["r_rank_2"].transform(lambda r: r.iloc[0])
        cells = {"r at rank 2": rows["r_rank_2"].map(number), "Change": change.map(lambda v: number(v, "+.3f"))}
        tables.append(pd.DataFrame({"Feature": rows["feature"], "Run": rows["run"], "Tokens": rows["count"], **cells}))
    return tables


def comparison_page(runs: dict[str, Runs], features: Sequence[int]) -> Page:
    figure = plots.correlation({name: run.tables["features"] for name, run in runs.items()})
    parts: list[Part] = [
        *map(Table, comparison_tables(runs, features)),
        Picture("comparison", figure, "Features with an r."),
    ]
    about = "Pearson's r at rank 2. Brackets hold 95% bootstrap intervals over features."
    return Page(
        title="Low-rank correlation, run by run",
        subtitle=f"{len(runs)} runs.",
        sections=[Section("Comparison", about, parts)],
        facts={name: f"layer {run.table['layer'][0]}, on {run.results['data']['name']}" for name, run in runs.items()},
    )
