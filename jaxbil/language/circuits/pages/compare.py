"""Several circuit runs side by side: models, SAE checkpoints, or corpora."""

import os
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from jaxbil.errors import InputError
from jaxbil.language.circuits.columns import R_LINEAR, r_column
from jaxbil.language.circuits.eigenpairs import analysed_rows
from jaxbil.language.circuits.pages import figures
from jaxbil.language.circuits.pages.checks import fit_note, has_fit
from jaxbil.language.circuits.pages.features import interval_table
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.report.page import Element, Page, Picture, Section, Table, Text, number
from jaxbil.study.runs import Runs, load_runs

RunOrPath = Runs | str | os.PathLike[str]

_EARLIER = " (earlier rules)"


def named_runs(runs: Iterable[RunOrPath] | Mapping[str, RunOrPath]) -> dict[str, Runs]:
    if isinstance(runs, Runs | str | os.PathLike):
        runs = [runs]
    if not isinstance(runs, Mapping):
        runs = {str(run.path if isinstance(run, Runs) else run): run for run in runs}
    opened = {name: run if isinstance(run, Runs) else load_runs(run) for name, run in runs.items()}
    for name, run in opened.items():
        if run.results["experiment"] not in ("circuits", "language"):
            raise InputError(
                f"{name} holds a {run.results['experiment']} run. Give runs of `jaxbil circuits` or language.py."
            )
    if not opened:
        raise InputError("Give at least one run to compare.")
    is_earlier = {name: "census" not in run.results["data"] for name, run in opened.items()}
    if all(is_earlier.values()):
        return opened
    # Such a run counted outlying tokens and repeats, so it must not pass for one of the others.
    return {name.removesuffix(_EARLIER) + _EARLIER if is_earlier[name] else name: run for name, run in opened.items()}


def compare_circuits(
    runs: Iterable[RunOrPath] | Mapping[str, RunOrPath], features: Iterable[int] | None = None
) -> pd.DataFrame:
    """The runs' threshold tables, or with `features` those features' rows, each under the name of its `run`.

    A feature's number means the same only with the same model and output SAE, so `features` needs that.
    """
    analyses = {name: run.record(CircuitAnalysis) for name, run in named_runs(runs).items()}
    if features is None:
        tables = [analysis.thresholds.assign(run=name) for name, analysis in analyses.items()]
        return pd.concat(tables, ignore_index=True)
    if len({tuple(analysis.site) for analysis in analyses.values()}) > 1:
        raise InputError(
            "These runs differ in model, layer or outputs, so their features do not match. Name no features."
        )
    wanted = list(features)
    count = len(next(iter(analyses.values())).features)
    if unknown := [feature for feature in wanted if feature not in range(count)]:
        raise InputError(f"The outputs are features 0 to {count - 1}; got {unknown[0]!r}.")
    tables = [analysis.features.iloc[wanted].assign(run=name) for name, analysis in analyses.items()]
    return pd.concat(tables).sort_values("feature", kind="stable", ignore_index=True)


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
    rows = {name: analysed_rows(run.stored_table()).iloc[0] for name, run in runs.items()}
    parts: list[Element] = [
        *map(Table, comparison_tables(runs, features)),
        Picture("comparison", figure, "Features with an r."),
        *(Text(f"{name}: {note}") for name, row in rows.items() if (note := fit_note(row))),
    ]
    about = "Pearson's r at rank 2. Brackets hold 95% bootstrap intervals over features."
    if len(set(map(has_fit, rows.values()))) > 1:
        about += " Only in the runs with a fit does r include a fitted linear term, so the two kinds do not compare."
    return Page(
        title="Low-rank correlation, run by run",
        subtitle=f"{len(runs)} runs.",
        sections=[Section("Comparison", about, parts)],
        facts={name: f"layer {rows[name].layer:.0f}, on {run.results['data']['name']}" for name, run in runs.items()},
    )
