"""The map of layers by tokens, the drawing of the circuit, and the curves of the check."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch
from matplotlib.ticker import PercentFormatter

from jaxbil.language.attribution.record import AttributionRecord, Leaders
from jaxbil.language.attribution.units import HEAD, NEURON
from jaxbil.language.attribution.verdict import quoted, slot_name, tidied
from jaxbil.report.drawing import SIGNED, Figure, colour, shortened, tidy, verbatim
from jaxbil.report.page import Area, percent

MOST_TOKENS = 16  # on the map
MOST_DRAWN = 8  # of the leading units
WEAKEST_SOURCE = 0.05
_SOURCES_DRAWN = 2
_SMALLEST_WRITTEN = 0.025

_ROW_INCHES = 0.52
_BOX = (0.2, 0.8)  # in parts of the figure's width, and in rows

RANKING_LABELS = {
    "share": "Leading units",
    "random": "Random units",
    "first slot": "By the first slot alone",
    "second slot": "By the second slot alone",
}


def anchor_of(name: str) -> str:
    return name.replace(" ", "-").replace(".", "-")


def layers_by_tokens(record: AttributionRecord) -> Figure:
    """The neurons' shares and the heads', on one scale. A long prompt shows the tokens with the largest."""
    cells = record.positions[record.positions["kind"].isin([HEAD, NEURON])]
    shown = cells["share"].abs().groupby(cells["position"]).sum().nlargest(MOST_TOKENS).index
    cells = cells[cells["position"].isin(shown)]
    tokens = [shortened(tidied(token), 24) for token in cells.groupby("position")["token"].first()]
    limit = cells["share"].abs().max() or 1
    figure = Figure(10.5, 1.5 + 0.48 * len(tokens))
    panels = figure.subplots(2, sharex=True)
    for axes, kind in zip(panels, (NEURON, HEAD), strict=True):
        shares = cells[cells["kind"] == kind].pivot(index="position", columns="layer", values="share").to_numpy()
        image = axes.imshow(shares, cmap=SIGNED, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
        axes.set_yticks(range(len(tokens)), map(verbatim, tokens), fontsize=9)
        axes.set_title(f"{kind.capitalize()}s", loc="left", fontsize=10)
        for row, layer in np.argwhere(np.abs(shares) >= max(_SMALLEST_WRITTEN, limit / 10)):
            shade = "white" if abs(shares[row, layer]) > 0.6 * limit else "black"
            axes.text(layer, row, f"{100 * shares[row, layer]:.0f}", ha="center", va="center", size=7.5, color=shade)
    panels[1].set_xticks(range(0, shares.shape[1], 1 + shares.shape[1] // 40))
    panels[1].set_xlabel("Layer")
    panels[1].tick_params("x", labelsize=8)
    figure.colorbar(
        image,
        ax=panels,
        format=PercentFormatter(1, 0 if limit > 0.05 else 1),
        label="Share of the effect",
        pad=0.015,
        aspect=25,
    )
    return figure


def circuit(record: AttributionRecord, leaders: Leaders) -> tuple[Figure, list[Area]]:
    """The leading units in the middle, later layers higher, and at each side the sources of one slot."""
    units = leaders.units.join(record.heads_and_neurons.reset_index(drop=True)[["kind", "layer", "share"]]).head(
        MOST_DRAWN
    )
    units = units.sort_values(["layer", "kind"], ascending=False, kind="stable")
    edges = leaders.sources[leaders.sources["unit"].isin(units["unit"])].groupby(["unit", "slot"]).head(_SOURCES_DRAWN)
    edges = edges[edges["part"].abs() >= WEAKEST_SOURCE]
    rows = max(len(units), *edges.groupby("slot")["source"].nunique(), 1)
    figure = Figure(10.5, _ROW_INCHES * (rows + 1))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(rows, -1))
    axes.set_axis_off()
    described = set(leaders.units["unit"])
    areas = []

    def box(x: float, y: float, name: str, title: str, note: str, edge: str, fill: str = "white") -> None:
        _box(axes, x, y, title, note, edge, fill)
        if name in described:
            areas.append(
                Area(
                    anchor_of(name),
                    name,
                    x - _BOX[0] / 2,
                    (y + 1 - _BOX[1] / 2) / (rows + 1),
                    _BOX[0],
                    _BOX[1] / (rows + 1),
                )
            )

    middle = 0.5 if record.slots == 2 else 0.7
    heights = dict(zip(units["unit"], _spread(len(units), rows), strict=True))
    axes.text(middle, -0.5, "Leading units", ha="center", va="center", weight="bold")
    for unit in units.itertuples():
        note = f"{unit.how}, at {quoted(unit.token)}"
        box(
            middle,
            heights[unit.unit],
            unit.unit,
            f"{unit.unit}: {percent(unit.share)}",
            note,
            "#1c2330",
            "#fde0d9" if unit.share > 0 else "#d9e9f5",
        )
    for slot, its_edges in edges.groupby("slot"):
        side = 1 if slot else -1
        x = middle + side * 0.39
        title = verbatim(shortened(f"Sources of {slot_name(record, slot)}", 42))
        axes.text(
            x + side * _BOX[0] / 2,
            -0.5,
            title,
            ha=("left", "right")[slot],
            va="center",
            weight="bold",
            color=colour(slot),
        )
        order = its_edges["unit"].map(heights).groupby(its_edges["source"]).mean().sort_values(kind="stable").index
        for source, y in zip(order, _spread(len(order), rows), strict=True):
            leaving = its_edges[its_edges["source"] == source]
            box(x, y, source, source, f"at {', '.join(map(quoted, leaving['token'].unique()))}", colour(slot))
            for edge in leaving.itertuples():
                ends = [x - side * _BOX[0] / 2, middle + side * _BOX[0] / 2], [y, heights[edge.unit]]
                width = 0.5 + 6 * min(abs(edge.part), 1)
                axes.plot(
                    *ends, "-" if edge.part > 0 else ":", color=colour(slot), linewidth=width, alpha=0.7, zorder=0
                )
    return figure, areas


def _spread(count: int, rows: int) -> np.ndarray:
    return (np.arange(count) + 0.5) * rows / count


def _box(axes: Axes, x: float, y: float, title: str, note: str, edge: str, fill: str) -> None:
    corner = (x - _BOX[0] / 2, y - _BOX[1] / 2)
    axes.add_patch(FancyBboxPatch(corner, *_BOX, boxstyle="square,pad=0", edgecolor=edge, facecolor=fill))
    axes.text(x, y - 0.16, title, ha="center", va="center", size=9.5)
    axes.text(x, y + 0.18, verbatim(shortened(note, 36)), ha="center", va="center", size=8, color="#586174")


def check_curves(check: pd.DataFrame, slots: int) -> Figure:
    figure = Figure(8.5, 3.4)
    axes = figure.subplots()
    axes.axhline(0, color="black", linewidth=0.8)
    for ranking, rows in check.groupby("ranking", sort=False):
        shade = {"share": colour(6), "random": colour(7), "first slot": colour(0), "second slot": colour(1)}[ranking]
        axes.fill_between(rows["units"], rows["low"], rows["high"], color=shade, alpha=0.15, linewidth=0)
        style = {"linewidth": 2.2} if ranking == "share" else {"linewidth": 1.2, "linestyle": "--"}
        axes.plot(
            rows["units"], rows["left"], marker="o", markersize=4, color=shade, label=RANKING_LABELS[ranking], **style
        )
    axes.set_xscale("log")
    axes.set_xticks(check["units"].unique(), map(str, check["units"].unique()))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    tidy(axes, "", f"Units {'removed' if slots == 2 else 'patched'}", "Effect left")
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure
