"""The Boolean report."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.boolean.study.measure_record import BooleanRecord
from jaxbil.boolean.study.net_section import net_section, varied_axes
from jaxbil.boolean.study.page_lead import opening, shortened_formula
from jaxbil.boolean.study.problems import sampler_of
from jaxbil.boolean.study.topics import TOPICS
from jaxbil.boolean.study.topics.topic import Plot
from jaxbil.report.drawing import Figure, colour, curves, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table, counted, provenance, spread
from jaxbil.study.runs import Runs

_SOURCE = (
    "The claims are those of “Toy Models of Combinatorial Interpretability”. It argues mostly from pictures, so the "
    "criteria are jaxbil's. A claim with one value is about the mean over nets."
)
_LISTED = 8
_EPOCH_TICKS = (0, 1, 2, 3, 5, 10, 20, 50)


def make_page(runs: Runs) -> Page:
    config = runs.config
    table = runs.table
    topic = TOPICS[config["topic"]]
    record = BooleanRecord.of(runs)
    pictures = _pictures(topic.plots, table[~table["diverged"]], record.emergence)
    overview = Section("Results", _about(runs), [Table(summary(runs)), *pictures])
    trained_on = ", with a formula and data drawn for each seed."
    if config["formula"]:
        trained_on = f" trained on {shortened_formula(config['formula'])}"
    diverged = table["diverged"].sum()
    warning = f"Diverged, and left out: {counted(diverged, 'net')}. Try a lower learning rate."
    return Page(
        title=topic.title,
        subtitle=f"{counted(len(table), 'net')}{trained_on}",
        opening=opening(table, config["formula"]),
        warnings=[warning] if diverged else [],
        source=_SOURCE,
        claims=runs.results["claims"] if _on_paper_data(config) else [],
        sections=[overview, net_section(table, record.shown)],
        facts={
            "Training": f"Adam at {config['learning_rate']:g}, batches of {config['batch_size']}",
            **provenance(runs.results),
        },
    )


def summary(runs: Runs) -> pd.DataFrame:
    table = runs.table
    varied = varied_axes(table)
    if _lists_each_net(runs):
        from_weights = ["exact_from_weights"] if "exact_from_weights" in table else []
        rows = table.reindex(columns=[*varied, "seed", "accuracy", "recovered", "exact", *from_weights, "agreement"])
        return rows.round(4).rename(columns=_heading)
    topic = TOPICS[runs.config["topic"]]
    columns = [column for column in ("accuracy", *topic.columns) if column in table]
    groups = table.groupby(varied or ["family"], sort=False)
    return groups[columns].agg(_over_seeds).reset_index().rename(columns=_heading)


def _lists_each_net(runs: Runs) -> bool:
    return bool(runs.config["formula"]) and len(runs) <= _LISTED


def _about(runs: Runs) -> str:
    rows = "A row for each net." if _lists_each_net(runs) else "Means and standard deviations over seeds."
    about = f"{rows} Rates run from 0 to 1."
    if any(re.search(r"_\d[PN]", column) for column in TOPICS[runs.config["topic"]].columns):
        about += (
            " A name such as “Positive 3P1N” counts, per clause, the neurons with a positive output weight that have "
            "three positive weights and one negative on the clause's variables."
        )
    return about


def _on_paper_data(config: Mapping[str, Any]) -> bool:
    """The paper's data is that of its families of formulas, from its sampler."""
    paper = BooleanConfig(**TOPICS[config["topic"]].protocol)
    same_sampler = all(
        sampler_of(family, config["sampler"]) == sampler_of(family, paper.sampler) for family in paper.family
    )
    return same_sampler and not set(paper.family).isdisjoint(config["family"])


def _over_seeds(values: pd.Series) -> str:
    known = values.dropna()
    if len(known) and known.map(type).eq(bool).all():
        return f"{known.sum()} of {len(known)}"
    return spread(values.astype(float), 3)


def _heading(column: str) -> str:
    return column[0].upper() + column[1:].replace("_", " ")


def _pictures(plots: Sequence[Plot], nets: pd.DataFrame, emergence: pd.DataFrame | None) -> list[Picture]:
    """Those of the plots for which this run has the columns, at more than one `x`."""
    pictures: list[Picture] = []
    for plot in plots:
        table = emergence if plot.during_training else nets
        if table is None or plot.x not in table or table[plot.x].nunique() < 2:
            continue
        if columns := [column for column in plot.columns if column in table]:
            figure = _figure(dataclasses.replace(plot, columns=columns), table)
            pictures.append(Picture(f"{len(pictures)}_{plot.title}", figure, "Means over seeds, with their range."))
    return pictures


def _figure(plot: Plot, table: pd.DataFrame) -> Figure:
    table = table.astype(dict.fromkeys(plot.columns, float))
    single = len(plot.columns) == 1
    panels = list(table.groupby(plot.split, sort=False)) if plot.split and not single else [(None, table)]
    figure = Figure(min(11, 2.6 + 3.4 * len(panels)), 3.2)
    for axes, (value, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        if single:
            curves(axes, rows, plot.x, plot.columns[0], plot.split)
        else:
            _draw_columns(axes, rows, plot)
        _scale_x(axes, rows[plot.x])
        title = "" if value is None else f"{plot.split} {value}"
        tidy(axes, title, _heading(plot.x), _heading(plot.columns[0]) if single else "")
    legend(axes, plot.split if single else None, loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(plot.title)
    return figure


def _draw_columns(axes: Axes, rows: pd.DataFrame, plot: Plot) -> None:
    for index, column in enumerate(plot.columns):
        curves(axes, rows, plot.x, column, color=colour(index), label=_heading(column))
        if plot.dots:
            axes.scatter(rows[plot.x], rows[column], s=6, color=colour(index))


def _scale_x(axes: Axes, x: pd.Series) -> None:
    """Examples and epochs span orders of magnitude, and epochs start at zero."""
    if x.name == "examples":
        axes.set_xscale("log")
        ticks = x.unique().tolist()
    elif x.name == "epoch":
        axes.set_xscale("asinh")
        ticks = [tick for tick in _EPOCH_TICKS if tick <= x.max()]
    else:
        return
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
