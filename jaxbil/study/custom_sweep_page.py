"""The plain report on a sweep of the user's own task."""

import json

import pandas as pd

from jaxbil.report.page import Page, Picture, Section, Table, counted, machine_facts, number
from jaxbil.study import curves
from jaxbil.study.custom_sweep import free_name, last_metrics
from jaxbil.study.runs import Runs
from jaxbil.sweep.task import varied_settings

_MOST_MEMBERS_LISTED = 200
_MOST_METRICS_IN_LEAD = 4


def make_page(runs: Runs) -> Page:
    sweep = runs.snapshot
    diverged = [sweep.members[index] for index in range(len(runs)) if sweep.diverged(index)]
    warning = f"{len(diverged)} of the {len(runs)} members diverged, and are left out of the means and the curves."
    cut = f" These are the first {_MOST_MEMBERS_LISTED}." if len(runs) > _MOST_MEMBERS_LISTED else ""
    band = "Lines are means over seeds, and bands their range."
    return Page(
        title=f"The sweep {runs.path.resolve().name}",
        subtitle=f"{counted(len(runs), 'member')} of your own task, trained in {runs.results['train_seconds']:.1f} s.",
        opening=_opening(runs),
        warnings=[warning] if diverged else [],
        sections=[
            Section(
                "Results",
                "Each metric after the last epoch, as the mean ± standard deviation over seeds.",
                [Table(summary(runs))],
            ),
            Section(
                "Training",
                "The loss is the mean over an epoch's batches. The other metrics are measured after each epoch.",
                [Picture("training_curves", curves.sweep_curves(runs.snapshot), band)],
            ),
            Section("Members", f"A row for each member, as in runs.csv.{cut}", [Table(_members(runs))]),
        ],
        facts={"Config": json.dumps(runs.config, ensure_ascii=False), **machine_facts(runs.results)},
    )


def summary(runs: Runs) -> pd.DataFrame:
    """A row for each setting: its metrics over the seeds that did not diverge."""
    sweep = runs.snapshot
    settings = varied_settings(sweep.members)
    table = runs.stored_table()
    groups = table.groupby(settings, sort=False) if settings else [((), table)]
    rows = []
    for values, members in groups:
        finished = [index for index in members.index if not sweep.diverged(index)]
        metrics = pd.DataFrame([last_metrics(sweep, index) for index in finished])
        cells = {free_name(name, settings): _mean_and_deviation(column) for name, column in metrics.items()}
        rows.append({**dict(zip(settings, values, strict=True)), "Seeds": len(finished), **cells})
    return pd.DataFrame(rows).fillna("n/a")


def _opening(runs: Runs) -> list[str]:
    """Whether more or less of a metric is better is unknown, so its only baseline is its value after one epoch."""
    sweep = runs.snapshot
    keys = varied_settings(sweep.members)
    finished = [index for index in range(len(runs)) if not sweep.diverged(index)]
    if not finished:
        return ["Every member diverged."]
    settings = [", ".join(f"{key} {sweep.members[index][key]}" for key in keys) for index in finished]
    last = pd.DataFrame([last_metrics(sweep, index) for index in finished], index=settings)
    first = pd.DataFrame([{name: curve[0] for name, curve in sweep.history(index).items()} for index in finished])
    sentences = []
    for metric, by_setting in last.groupby(level=0, sort=False).mean().iloc[:, :_MOST_METRICS_IN_LEAD].items():
        means = by_setting.dropna()
        if means.empty:
            continue
        end = f"at {means.min():.4g}"
        if means.nunique() > 1:
            end = f"between {means.min():.4g} ({means.idxmin()}) and {means.max():.4g} ({means.idxmax()})"
        name = "training loss" if metric == "loss" else f"metric {metric}"
        sentences.append(
            f"The {name} ends {end}, from a mean of {number(first[metric].mean(), '.4g')} in the first epoch."
        )
    return sentences


def _mean_and_deviation(values: pd.Series) -> str:
    deviation = f" ± {values.std():.2g}" if values.count() > 1 else ""
    return number(values.mean(), ".4g") + deviation


def _members(runs: Runs) -> pd.DataFrame:
    rows = runs.stored_table().head(_MOST_MEMBERS_LISTED)
    return rows.map(lambda cell: number(cell, ".6g") if isinstance(cell, float) else cell)
