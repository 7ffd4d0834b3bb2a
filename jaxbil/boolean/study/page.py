"""The Boolean report: its opening, and its table and figures of the whole grid. `net_section` adds single nets."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxbil.boolean.formula import Formula
from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.boolean.study.headings import heading, meanings, setting, term, varied_axes
from jaxbil.boolean.study.measure import BooleanRecord
from jaxbil.boolean.study.net_section import accuracy_sentence, net_section
from jaxbil.boolean.study.problems import sampler_of
from jaxbil.boolean.study.topics import TOPICS
from jaxbil.boolean.study.topics.topic import Plot
from jaxbil.report.drawing import Figure, colour, curves, legend, tidy
from jaxbil.report.page import Definitions, Element, Page, Picture, Section, Table, counted, number, provenance, spread
from jaxbil.study.runs import Runs

_SOURCE = (
    "The claims are those of “Toy Models of Combinatorial Interpretability”. It argues mostly from pictures, so the "
    "criteria are jaxbil's. A claim with one value is about the mean over nets. A row is a neuron, and a witness is "
    "positive or negative as its output weight is. 3P1N means three positive weights and one negative on a clause's "
    "variables."
)
_LISTED = 8
_EPOCH_TICKS = (0, 1, 2, 3, 5, 10, 20, 50)

_CNF_FAMILIES = ("cnf", "cnf_pairs")


def make_page(runs: Runs) -> Page:
    config = runs.config
    table = runs.table
    topic = TOPICS[config["topic"]]
    record = BooleanRecord.of(runs)
    rows = _summary(runs)
    parts: list[Element] = [Table(rows.rename(columns=heading)), Definitions(meanings(rows, table))]
    pictures = _pictures(topic.plots, table[~table["diverged"]], record.emergence, defined=list(rows))
    about = "A row for each net." if _lists_each_net(runs) else "Means and standard deviations over seeds."
    overview = Section("Results", f"{about} Shares run from 0 to 1.", [*parts, *pictures])
    trained_on = ", with a formula and data drawn for each seed."
    if config["formula"]:
        trained_on = f" trained on {_shortened_formula(config['formula'])}"
    diverged = table["diverged"].sum()
    warning = f"Diverged, and left out: {counted(diverged, 'net')}. Try a lower learning rate."
    return Page(
        title=topic.title,
        subtitle=f"{counted(len(table), 'net')}{trained_on}",
        opening=opening(table, config["formula"]),
        warnings=[warning] if diverged else [],
        source=_SOURCE,
        claims=runs.results["claims"] if _on_paper_data(config) else [],
        sections=[overview, net_section(table, record.inspected)],
        facts={
            "Training": f"Adam at {config['learning_rate']:g}, batches of {config['batch_size']}",
            **provenance(runs.results),
        },
    )


def _on_paper_data(config: Mapping[str, Any]) -> bool:
    """The paper's data is that of its families of formulas, from its sampler."""
    paper = BooleanConfig.of_topic(config["topic"])
    same_sampler = all(
        sampler_of(family, config["sampler"]) == sampler_of(family, paper.sampler) for family in paper.family
    )
    return same_sampler and not set(paper.family).isdisjoint(config["family"])


def opening(table: pd.DataFrame, formula: str | None) -> list[str]:
    """A paragraph for each measure that the run has, beside its baseline.

    `formula` is the user's own, if every net learnt that one.
    """
    nets = table[~table["diverged"]]
    paragraphs = [
        _cascade_paragraph(nets),
        _recovery_paragraph(nets, formula),
        _biases_paragraph(nets),
        _decoder_paragraph(nets),
        _pairs_paragraph(nets),
        _codes_paragraph(nets, formula),
        _accuracy_paragraph(nets),
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def _cascade_paragraph(nets: pd.DataFrame) -> str:
    nets = _measured(nets, "features_found")
    if nets.empty:
        return ""
    return (
        f"Of the features on the formula's lower level, {nets['features_found'].mean():.0%} were found in the first "
        f"layer; random pairs would match {nets['features_by_chance'].mean():.0%}."
    )


def _recovery_paragraph(nets: pd.DataFrame, formula: str | None) -> str:
    nets = _measured(nets, "exact")
    if nets.empty:
        return ""
    text = f"The formula was recovered exactly from {nets['exact'].sum():.0f} of {counted(len(nets), 'net')}."
    text += _range_sentence(nets, "exact", ".0%", "rate")
    if len(read := _measured(nets, "exact_from_weights")):
        text += " That was by a search that runs the net on inputs of its choosing. From the weights alone,"
        text += f" {read['exact_from_weights'].sum():.0f} of {len(read)} come back."
    if len(read := _measured(nets, "exact_from_codes")):
        text += f" Merely grouping similar columns of the weights gets {read['exact_from_codes'].sum():.0f}."
    if formula:
        text += f" The search most often gives {_shortened_formula(nets['recovered'].mode()[0])}"
    return text


def _biases_paragraph(nets: pd.DataFrame) -> str:
    nets = _measured(nets, "mean_bias")
    if not {"pairs", "or"} <= set(nets["family"]):
        return ""
    biases = nets.groupby("family")["mean_bias"].mean()
    return (
        f"The neurons that argue for true have a mean bias of {biases['pairs']:+z.2f} in nets that learnt ANDs of "
        f"pairs, against {biases['or']:+z.2f} in nets that learnt an OR."
    )


def _decoder_paragraph(nets: pd.DataFrame) -> str:
    nets = _measured(nets, "decoder_exact")
    if nets.empty:
        return ""
    return (
        f"A decoder that reads only the codes finds exactly the runs of four in {nets['decoder_exact'].mean():.1%} of "
        f"the test inputs; never finding a run would be right in {1 - nets['positives'].mean():.1%}."
    )


def _pairs_paragraph(nets: pd.DataFrame) -> str:
    nets = _measured(nets, "paired")
    if nets.empty:
        return ""
    chance = (1 / (nets["inputs"] - 1)).mean()
    return (
        f"Correlating the first layer's columns finds the partner of {nets['paired'].mean():.0%} of the variables; "
        f"chance finds {chance:.0%}.{_range_sentence(nets, 'paired', '.0%', 'share found')}"
    )


def _codes_paragraph(nets: pd.DataFrame, formula: str | None) -> str:
    nets = _measured(nets, "positive_aligned")
    if nets.empty:
        return ""
    is_cnf = Formula.parse(formula).kind == "cnf" if formula else nets["family"].isin(_CNF_FAMILIES)
    nets = nets.assign(code=np.where(is_cnf, nets["negative_aligned"], nets["positive_aligned"]))
    chance = np.where(is_cnf, nets["negative_aligned_by_chance"], nets["positive_aligned_by_chance"])
    return (
        f"A clause's code is the neurons whose weights have its signs. Its mean size is {nets['code'].mean():.1f}; "
        f"random signs would give {chance.mean():.1f}.{_range_sentence(nets, 'code', '.1f', 'size')}"
    )


def _accuracy_paragraph(nets: pd.DataFrame) -> str:
    return accuracy_sentence(nets) + _range_sentence(nets, "accuracy", ".1%", "accuracy")


def _measured(nets: pd.DataFrame, column: str) -> pd.DataFrame:
    """The nets that have this measure, with it as a number."""
    return nets.dropna(subset=column).astype({column: float}) if column in nets else nets[:0]


def _range_sentence(nets: pd.DataFrame, column: str, spec: str, noun: str) -> str:
    """A sentence on the settings at both ends, which a mean over the whole grid would hide."""
    keys = varied_axes(nets)
    if not keys:
        return ""
    settings = np.array([setting(row, keys) for row in nets[keys].to_dict("records")])
    means = nets[column].groupby(settings, sort=False).mean()
    lowest = format(means.min(), spec)
    highest = format(means.max(), spec)
    if lowest == highest:
        return ""
    return f" The {noun} runs from {lowest} ({means.idxmin()}) to {highest} ({means.idxmax()})."


def _shortened_formula(text: str) -> str:
    return text if len(text) <= 200 else textwrap.wrap(text[:400], 200)[0] + " …"


def summary(runs: Runs) -> pd.DataFrame:
    return _summary(runs).rename(columns=heading)


def _summary(runs: Runs) -> pd.DataFrame:
    """Under the columns' own names."""
    table = runs.table
    varied = varied_axes(table)
    if _lists_each_net(runs):
        cells = table.filter(["accuracy", "recovered", "exact", "exact_from_weights", "agreement"]).map(_of_one_net)
        cells.loc[table["diverged"], "accuracy"] = "diverged"
        return table[[*varied, "seed"]].join(cells)
    topic = TOPICS[runs.config["topic"]]
    columns = [column for column in ("accuracy", *topic.columns) if column in table]
    return table.groupby(varied or ["family"], sort=False)[columns].agg(_over_seeds).reset_index()


def _lists_each_net(runs: Runs) -> bool:
    return bool(runs.config["formula"]) and len(runs) <= _LISTED


def _of_one_net(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else number(value, ".4f")


def _over_seeds(values: pd.Series) -> str:
    known = values.dropna()
    if len(known) and known.map(type).eq(bool).all():
        return f"{known.sum()} of {len(known)}"
    is_count = term(str(values.name)).unit.startswith(("Neurons", "Clauses"))
    return spread(values.astype(float), 2 if is_count else 3)


def _pictures(
    plots: Sequence[Plot], nets: pd.DataFrame, emergence: pd.DataFrame | None, defined: Sequence[str]
) -> list[Element]:
    """Those of the plots for which this run has the columns, at more than one `x`, with the definitions they need."""
    parts: list[Element] = []
    given = {term(column).meaning for column in defined}
    drawn = 0
    for plot in plots:
        table = emergence if plot.during_training else nets
        if table is None or plot.x not in table or table[plot.x].nunique() < 2:
            continue
        if columns := [column for column in plot.columns if column in table]:
            figure = _figure(dataclasses.replace(plot, columns=columns), table)
            parts.append(Picture(f"{drawn}_{plot.title}", figure, "Means over seeds, with their range."))
            drawn += 1
            new = [column for column in (plot.x, plot.split, *columns) if column and term(column).meaning not in given]
            parts += [Definitions(meanings(new, nets))] if new else []
            given.update(term(column).meaning for column in new)
    return parts


def _figure(plot: Plot, table: pd.DataFrame) -> Figure:
    table = table.astype(dict.fromkeys(plot.columns, float))
    single = len(plot.columns) == 1
    measured = term(plot.columns[0])
    panels = list(table.groupby(plot.split, sort=False)) if plot.split and not single else [(None, table)]
    figure = Figure(min(11, 3.2 + 3.4 * len(panels)), 3.2)
    for axes, (value, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        if single:
            curves(axes, rows, plot.x, plot.columns[0], plot.split)
        else:
            _draw_columns(axes, rows, plot)
        _scale_x(axes, rows[plot.x])
        title = "" if plot.split is None or single else f"{heading(plot.split)}: {value}"
        tidy(axes, title, heading(plot.x), measured.heading if single else measured.unit)
    legend(axes, heading(plot.split) if single and plot.split else None, loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(plot.title)
    return figure


def _draw_columns(axes: Axes, rows: pd.DataFrame, plot: Plot) -> None:
    for index, column in enumerate(plot.columns):
        curves(axes, rows, plot.x, column, color=colour(index), label=heading(column))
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
