"""The training curves of any run. Diverged models are left out."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxbil.report.drawing import COLOUR_COUNT, Figure, colour, curves, tidy, verbatim
from jaxbil.sweep.snapshot import Snapshot
from jaxbil.sweep.task import varied_settings

_PANELS_A_ROW = 3
_LINE_STYLES = ("-", "--", ":")
_LOG_SCALE_FROM = 100  # the ratio of the largest value to the smallest


def sweep_curves(sweep: Snapshot) -> Figure:
    settings = _members_by_setting(sweep)
    histories = [sweep.history(index) for index in range(len(sweep.members))]
    metrics = list(dict.fromkeys(["loss", *(name for history in histories for name in history)]))
    labelled = 1 < len(settings) <= COLOUR_COUNT * len(_LINE_STYLES)  # beyond that, the styles repeat

    columns = min(len(metrics), _PANELS_A_ROW)
    rows = math.ceil(len(metrics) / columns)
    figure = Figure(max(6, 3.4 * columns) + 2.2 * labelled, max(3.4 * rows, 0.2 * len(settings) * labelled))
    for place, metric in enumerate(metrics):
        axes = figure.add_subplot(rows, columns, place + 1)
        _panel(
            axes, [[histories[i][metric] for i in members if metric in histories[i]] for members in settings.values()]
        )
        tidy(axes, "Training loss" if metric == "loss" else verbatim(metric), "Epoch", "")
    if labelled:
        handles = [Line2D([], [], **_style(number)) for number in range(len(settings))]
        figure.legend(handles, list(map(verbatim, settings)), loc="outside right center", frameon=False, fontsize=8)
    return figure


def _members_by_setting(sweep: Snapshot) -> dict[str, list[int]]:
    keys = varied_settings(sweep.members)
    settings: dict[str, list[int]] = {}
    for index, member in enumerate(sweep.members):
        if not sweep.diverged(index):
            settings.setdefault(", ".join(f"{key} {member[key]}" for key in keys), []).append(index)
    return settings


def _panel(axes: Axes, curves_by_setting: list[list[np.ndarray]]) -> None:
    drawn = []
    for number, seeds in enumerate(curves_by_setting):
        if seeds:
            points = pd.concat(pd.DataFrame({"epoch": 1 + np.arange(len(curve)), "value": curve}) for curve in seeds)
            curves(axes, points.dropna(), "epoch", "value", **_style(number))
            drawn.append(points["value"])
    if drawn and 0 < _LOG_SCALE_FROM * (values := pd.concat(drawn)).min() < values.max():
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _style(number: int) -> dict:
    return {"color": colour(number), "linestyle": _LINE_STYLES[number // COLOUR_COUNT % len(_LINE_STYLES)]}
