"""Figures that compare the regimes of a vision run. Diverged models are left out."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from jaxbil.classifiers.studies.vision import grid
from jaxbil.classifiers.studies.vision.one_layer import ClassifierRecord
from jaxbil.errors import InputError
from jaxbil.report.drawing import Figure, colour, tidy, verbatim
from jaxbil.study.runs import Runs, require_runs

_BASES = {"embed": "Embedding basis", "input": "Input basis"}
_ERROR_TICKS: tuple[float, ...] = (0, 1, 2, 5, 10, 20, 50, 100)


class _Curves(NamedTuple):
    """The part that the records of all depths share."""

    history: dict[str, np.ndarray]


def accuracy_vs_rank(runs: Runs) -> Figure:
    """A point per model, in both bases."""
    figure, panels = _figure(runs, 2, sharey=True)
    for axes, (basis, title) in zip(panels, _BASES.items(), strict=True):
        for shade, rows in _regimes(runs):
            axes.scatter(rows[f"effective_rank_{basis}"], 100 * rows["accuracy"], color=shade, alpha=0.75)
        tidy(axes, title, "Effective rank, mean over classes", "Test accuracy, %")
        axes.set_xlim(left=0)
    return figure


def spectra(runs: Runs) -> Figure:
    """The leading 100 eigenvalues' sizes relative to the largest, averaged over classes."""
    figure, panels = _figure(runs, 2, sharey=True)
    for axes, (basis, title) in zip(panels, _BASES.items(), strict=True):
        sizes = np.abs(getattr(runs.record(ClassifierRecord).values, basis)[..., :100])
        _bands(axes, runs, np.ma.masked_invalid(np.ma.divide(sizes, sizes[..., :1])).mean(1).filled(np.nan))
        axes.set_yscale("log")
        if np.ptp(np.log10(axes.get_ylim())) > 3:  # hundreds of ticks would crowd the axis, and are slow to draw
            axes.yaxis.set_minor_locator(NullLocator())
        tidy(axes, title, "Eigenvalue, by descending size", "|eigenvalue| ÷ largest")
    return figure


def losses_and_accuracy(runs: Runs) -> Figure:
    """After each epoch."""
    figure, (training, test, accuracy) = _with_legend(runs, 3)
    history = runs.record(_Curves).history
    is_regression = "r2" in history
    for axes, losses, title in (
        (training, history["loss"], "Training loss"),
        (test, history["test_loss"], "Test loss"),
    ):
        _bands(axes, runs, losses)
        tidy(axes, title, "Epoch", "Squared error ÷ the target's variance" if is_regression else "Cross-entropy")
        axes.set_ylim(bottom=0)
    _bands(accuracy, runs, history["r2"] if is_regression else 100 * history["accuracy"])
    tidy(accuracy, "Test R²" if is_regression else "Test accuracy", "Epoch", "" if is_regression else "%")
    return figure


def truncation(runs: Runs) -> Figure:
    """Test error when each class keeps only its leading eigenvectors."""
    figure, panels = _figure(runs, 2, sharey=True)
    for axes, basis in zip(panels, _BASES, strict=True):  # both first, since the ticks follow their shared range
        _bands(axes, runs, 100 * (1 - getattr(runs.record(ClassifierRecord).truncation, basis)))
    for axes, title in zip(panels, _BASES.values(), strict=True):
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        error_axis(axes)
        tidy(axes, title, "Eigenvectors kept per class", "Test error, %")
    return figure


def error_axis(axes: Axes) -> None:
    """For test errors in per cent, once they are drawn."""
    axes.set_yscale("symlog", linthresh=1)  # an error of zero must stay drawable
    axes.yaxis.set_minor_locator(NullLocator())
    axes.autoscale(axis="y")
    low, high = axes.get_ylim()
    ticks = [tick for tick in _ERROR_TICKS if low <= tick <= high]
    if len(ticks) < 2:  # the range is narrow
        ticks = [tick for tick in MaxNLocator(4).tick_values(low, high) if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])


def _regimes(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each setting's colour, and its rows that did not diverge. Of many, only those that the page pictures."""
    table = grid.by_setting(runs.stored_table())
    names = table["regime"].unique()
    if len(names) > grid.MOST_PICTURED:
        names = table.loc[sorted(grid.pictured_models(runs.stored_table())), "regime"]
    for index, regime in enumerate(names):
        rows = table[(table["regime"] == regime) & ~table["diverged"]]
        if len(rows):
            yield colour(index), rows


def _figure(runs: Runs, panels: int, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    require_runs(runs)
    if not {"regime", "effective_rank_input"} <= set(runs.stored_table()):
        raise InputError(
            "This figure is for a run of vision.py or noise.py that classifies with one layer, "
            f"and {runs.path} holds another kind."
        )
    return _with_legend(runs, panels, sharey)


def _with_legend(runs: Runs, panels: int, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(10, 3.7)
    names = {verbatim(textwrap.fill(rows["regime"].iloc[0], 28)): shade for shade, rows in _regimes(runs)}
    if names:
        handles = [Line2D([], [], color=shade, linewidth=4) for shade in names.values()]
        figure.legend(handles, list(names), loc="outside right center", title="Regime", frameon=False, fontsize=9)
    return figure, list(figure.subplots(1, panels, sharey=sharey))


def _bands(axes: Axes, runs: Runs, curves: np.ndarray) -> None:
    """Per regime, the mean of its models' curves inside the range over seeds."""
    x = np.arange(1, curves.shape[1] + 1)
    for shade, rows in _regimes(runs):
        seeds = curves[rows.index]
        axes.fill_between(x, seeds.min(0), seeds.max(0), color=shade, alpha=0.2, linewidth=0)
        axes.plot(x, seeds.mean(0), color=shade, marker="o" if len(x) < 4 else None)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
