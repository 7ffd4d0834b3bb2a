"""The Boolean report."""

import pandas as pd

from jaxbil.drawing import Figure, colour, curves, legend, tidy
from jaxbil.experiments.boolean.net_section import net_section
from jaxbil.experiments.boolean.problems import AXES
from jaxbil.experiments.boolean.topics import TOPICS
from jaxbil.experiments.boolean.topics.parts import Plot
from jaxbil.report.parts import Page, Picture, Section, Table, provenance, spread
from jaxbil.runs import Runs

_SOURCE = (
    "The claims are those of “Toy Models of Combinatorial Interpretability”. It argues mostly from pictures, so the "
    "criteria are jaxbil's. A claim with one value is about the mean over nets."
)
_LISTED = 8


def make_page(runs: Runs) -> Page:
    config, table, topic = runs.config, runs.table, TOPICS[runs.config["topic"]]
    tables = {"": table[~table["diverged"]], **runs.tables}
    drawable = [
        p
        for p in topic.plots
        if p.table in tables and {p.x, *p.columns} <= set(tables[p.table]) and tables[p.table][p.x].nunique() > 1
    ]
    pictures = [
        Picture(f"{n}_{plot.title}", _figure(plot, tables[plot.table]), "Means over seeds, with their range.")
        for n, plot in enumerate(drawable)
    ]
    overview = Section(
        "Results", "Means and standard deviations over seeds. Rates run from 0 to 1.", [Table(summary(runs)), *pictures]
    )
    diverged = table["diverged"].sum()
    return Page(
        title=topic.title,
        subtitle=f"{len(table)} nets"
        + (f" trained on {config['formula']}" if config["formula"] else ", each with its own formula and data."),
        warnings=[f"{diverged} nets diverged, and are left out. Try a lower learning rate."] if diverged else [],
        source=_SOURCE,
        claims=runs.results["claims"],
        sections=[overview, net_section(runs)],
        facts={
            "Training": f"Adam at {config['learning_rate']:g}, batches of {config['batch_size']}",
            **provenance(runs.results),
        },
    )


def summary(runs: Runs) -> pd.DataFrame:
    table = runs.table
    keys = [key for key in AXES if table[key].nunique() > 1]
    if runs.config["formula"] and len(table) <= _LISTED:
        rows = table.reindex(columns=[*keys, "seed", "accuracy", "recovered", "exact", "agreement"])
        return rows.round(4).rename(columns=_heading)
    columns = [column for column in ("accuracy", *TOPICS[runs.config["topic"]].columns) if column in table]

    def cell(values: pd.Series) -> str:
        known = values.dropna()
        return (
            f"{known.sum()} of {len(known)}"
            if len(known) and known.map(type).eq(bool).all()
            else spread(values.astype(float), 3)
        )

    groups = table.groupby(keys or ["family"], sort=False)
    return groups[columns].agg(cell).reset_index().rename(columns=_heading)


def _heading(column: str) -> str:
    return column[0].upper() + column[1:].replace("_", " ")


def _figure(plot: Plot, table: pd.DataFrame) -> Figure:
    table = table.astype(dict.fromkeys(plot.columns, float))
    single = len(plot.columns) == 1
    panels = list(table.groupby(plot.split, sort=False)) if plot.split and not single else [(None, table)]
    figure = Figure(min(11, 2.6 + 3.4 * len(panels)), 3.2)
    for axes, (value, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        if single:
            curves(axes, rows, plot.x, plot.columns[0], plot.split)
        for index, column in enumerate(() if single else plot.columns):
            curves(axes, rows, plot.x, column, color=colour(index), label=_heading(column))
            if plot.dots:
                axes.scatter(rows[plot.x], rows[column], s=6, color=colour(index))
        if plot.x in ("examples", "epoch"):
            axes.set_xscale("log" if plot.x == "examples" else "asinh")
            ticks = (
                rows[plot.x].unique()
                if plot.x == "examples"
                else [t for t in (0, 1, 2, 3, 5, 10, 20, 50) if t <= rows[plot.x].max()]
            )
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.minorticks_off()
        tidy(
            axes,
            "" if value is None else f"{plot.split} {value}",
            _heading(plot.x),
            _heading(plot.columns[0]) if single else "",
        )
    legend(axes, plot.split if single else None, loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(plot.title)
    return figure
