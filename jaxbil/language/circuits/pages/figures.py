"""Figures of a transformer's features and circuits."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxbil.errors import InputError
from jaxbil.language.circuits.circuit import Circuit
from jaxbil.language.circuits.columns import R_FIT, R_LINEAR, r_column, ranks_in
from jaxbil.report.drawing import SIGNED, Figure, colour, label_points, tidy, verbatim

_R_BINS = np.linspace(-1, 1, 41)
_BASELINES = {
    "whole fit": Line2D([], [], color="black", linestyle=":"),
    "best linear map": Line2D([], [], color="black", linestyle="--", linewidth=1),
}
_GRID_POINTS = 160  # the height that the labels of the interactions' rows may fill


def correlation(features: pd.DataFrame | Mapping[str, pd.DataFrame]) -> Figure:
    """r against rank, its distribution at rank 2, and that against the number of active tokens.

    Takes a table from `Circuits.correlation` or features.csv, or several by name. With a fit, the best linear map
    is drawn beside them, and the whole fit too.
    """
    tables = features if isinstance(features, Mapping) else {"": features}
    r = r_column(2)
    if not all(isinstance(table, pd.DataFrame) and {"count", r} <= set(table) for table in tables.values()):
        raise InputError(
            f'Expected tables with count and {r}. Pass circuits.correlation(text) or runs.tables["features"].'
        )
    several = len(tables) > 1
    figure = Figure(10.5, 3.4 + 0.3 * several)
    by_rank, spread, by_count = figure.subplots(1, 3)
    lines = []
    for index, table in enumerate(tables.values()):
        ranks = ranks_in(table)
        means = [table[r_column(rank)].mean() for rank in ranks]
        lines += by_rank.plot(ranks, means, marker="o", color=colour(index))
        rows = table.dropna(subset=r)
        spread.hist(rows[r], _R_BINS, histtype="step", linewidth=1.6, color=colour(index))
        if R_LINEAR in table:
            _baselines(by_rank, table[R_LINEAR].mean(), table[R_FIT].mean(), colour(index))
            spread.hist(rows[R_LINEAR].dropna(), _R_BINS, histtype="step", linestyle="--", color=colour(index))
            spread.legend(_BASELINES.values(), _BASELINES, loc="upper left", frameon=False, fontsize=8)
        if not several:
            size = 4 if len(rows) > 200 else 14
            by_count.scatter(rows["count"], rows[r], s=size, alpha=0.35, color=colour(0), linewidths=0)
        octaves = np.log2(rows["count"].astype(float)).round()
        medians = rows.groupby(octaves)[["count", r]].median()
        by_count.plot(medians["count"], medians[r], marker=".", color=colour(index) if several else "black")
    _rank_axis(by_rank)
    by_count.set_xscale("symlog", linthresh=1)
    spread.axvline(0.75, color="grey", linestyle=":")
    tidy(by_rank, "Against rank", "Eigenpairs kept", "Mean r")
    tidy(spread, "At rank 2", "r", "Features")
    tidy(by_count, "Against count, with the median", "Active tokens", "r at rank 2")
    if several:
        figure.legend(
            lines, map(verbatim, tables), loc="outside lower center", ncols=min(5, len(tables)), frameon=False
        )
    return figure


def _rank_axis(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")


def _baselines(axes: Axes, linear: float, whole: float, shade: str) -> None:
    axes.axhline(linear, linestyle="--", linewidth=1, color=shade)
    axes.axhline(whole, linestyle=":", linewidth=1.4, color=shade)


def circuit(circuit: Circuit, *, names: Sequence[str] | Mapping[int, str] | None = None) -> Figure:
    """The reproduction study's Figure 4: interactions, the top two eigenvectors' plane, and true against predicted.

    `names[i]` labels input feature i. A panel with nothing to show is left out.
    """
    if not isinstance(circuit, Circuit):
        raise InputError(f"Expected a Circuit; got {type(circuit).__name__}. Pass circuits.circuit(feature).")
    samples = circuit.samples if circuit.samples is not None else pd.DataFrame()
    widths = [1.25]
    if len(circuit.inputs):
        widths.insert(0, 1.05)
    if len(samples):
        widths.append(0.8)
    figure = Figure(3.7 * sum(widths), 4.7 + 0.15 * max(0, len(circuit.directions) - 2))
    panels = list(figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0])
    if len(circuit.inputs):
        _matrix(panels.pop(0), circuit, names)
    _plane(panels.pop(0), circuit)
    if len(samples):
        panels[0].scatter(samples["predicted"], samples["true"], s=12, alpha=0.6, color=colour(0))
        tidy(panels[0], f"{len(samples)} active tokens", "Rank-2 prediction", "True activation")
    title = f"Output feature {circuit.feature}"
    if circuit.r_fit is not None:
        title += f": the whole fit has r = {circuit.r_fit:.2f}, the best linear map {circuit.r_linear:.2f}"
    figure.suptitle(title)
    return figure


def _matrix(axes: Axes, circuit: Circuit, names: Sequence[str] | Mapping[int, str] | None) -> None:
    ids = circuit.inputs["input"].tolist()
    clusters = circuit.inputs["cluster"]
    limit = np.abs(circuit.matrix).max() or 1
    known = names if isinstance(names, Mapping) else dict(enumerate(() if names is None else names))
    size = min(9, _GRID_POINTS / len(ids))
    image = axes.imshow(circuit.matrix, cmap=SIGNED, vmin=-limit, vmax=limit)
    axes.set_xticks(range(len(ids)), map(str, ids), rotation=90, fontsize=size)
    axes.set_yticks(range(len(ids)), [f"{_shortened(known.get(i, ''), 18)}  {i}" for i in ids], fontsize=size)
    # The ticks take the clusters' colours, since text in the lighter ones is hard to read.
    axes.tick_params(length=5, width=0.8 * size)
    for axis in (axes.xaxis, axes.yaxis):
        for tick, cluster in zip(axis.get_major_ticks(), clusters, strict=True):
            tick.tick1line.set_markeredgecolor(colour(cluster))
    for edge in np.flatnonzero(np.diff(clusters)) + 0.5:
        axes.axhline(edge, color="black", linewidth=0.6)
        axes.axvline(edge, color="black", linewidth=0.6)
    axes.set_title("Input features, in clusters")
    key = axes.figure.colorbar(image, cax=axes.inset_axes((0.1, -0.2, 0.8, 0.035)), orientation="horizontal")
    key.ax.locator_params(nbins=4)
    key.ax.tick_params(labelsize=9)
    key.set_label("Interaction: blue lowers the output, red raises it", fontsize=9)


def _shortened(text: str, most: int) -> str:
    """Users' text on one line, with a mark where it was cut."""
    line = str(text).replace("\n", "↵")
    return verbatim(line if len(line) <= most else line[: most - 1].rstrip() + "…")


def _plane(axes: Axes, circuit: Circuit) -> None:
    points = circuit.inputs[["v1", "v2"]].to_numpy(float)
    extent = np.abs(points).max(initial=0) or 1
    axes.scatter(
        points[:, 0], points[:, 1], s=24, c=[colour(cluster) for cluster in circuit.inputs["cluster"]], zorder=4
    )

    directions = circuit.directions[["v1", "v2"]].to_numpy(float)
    shares = np.linalg.norm(directions, axis=1)
    tips = 0.8 * extent * directions / np.where(shares > 0, shares, 1)[:, None]
    for tip in tips:
        axes.annotate("", tip, (0, 0), arrowprops={"arrowstyle": "->", "color": "dimgrey"})
    shafts = (np.linspace(0, 1, 12)[:, None, None] * tips).reshape(-1, 2)

    # Letters stand for the directions, whose names are too long to fit among the points.
    letters = [chr(ord("A") + place % 26) * (1 + place // 26) for place in range(len(tips))]
    label_points(axes, np.concatenate([tips, points]), [*letters, *map(str, circuit.inputs["input"])], avoid=shafts)
    if letters:
        rows = zip(letters, circuit.directions["label"], shares, strict=True)
        key = "\n".join(
            f"{letter}: {_shortened(label, 32)}, {share:.2f} in this plane" for letter, label, share in rows
        )
        axes.annotate(key, (0, 0), (0, -38), "axes fraction", "offset points", va="top", fontsize=9, color="dimgrey")
    axes.set(xlim=(-1.3 * extent, 1.3 * extent), ylim=(-1.3 * extent, 1.3 * extent))
    first, second = circuit.values[:2]
    tidy(axes, "On the top two eigenvectors", f"v1, λ = {first:+.3g}", f"v2, λ = {second:+.3g}")
