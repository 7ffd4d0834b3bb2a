"""Figures that compare the regimes of a vision run. Diverged models are left out."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from jaxbil.drawing import Figure, colour, tidy, verbatim
from jaxbil.errors import InputError
from jaxbil.runs import Runs

_BASES = {"embed": "Embedding basis", "input": "Input basis"}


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
        sizes = np.abs(runs.analysis[f"values_{basis}"][..., :100])
        _bands(axes, runs, np.ma.masked_invalid(np.ma.divide(sizes, sizes[..., :1])).mean(1).filled(np.nan))
        axes.set_yscale("log")
        tidy(axes, title, "Eigenvalue, by descending size", "|eigenvalue| ÷ largest")
    return figure


def training_curves(runs: Runs) -> Figure:
    """Losses and test accuracy after each epoch."""
    figure, panels = _figure(runs, 3)
    if "history_loss" not in runs.analysis:
        raise InputError(f"The model in {runs.path} was trained elsewhere, so it has no training curves.")
    for axes, name, title in zip(panels, ("loss", "test_loss"), ("Training loss", "Test loss"), strict=False):
        _bands(axes, runs, runs.analysis[f"history_{name}"])
        tidy(axes, title, "Epoch", "Cross-entropy")
        axes.set_ylim(bottom=0)
    _bands(panels[2], runs, 100 * runs.analysis["history_accuracy"])
    tidy(panels[2], "Test accuracy", "Epoch", "%")
    return figure


def truncation(runs: Runs) -> Figure:
    """Test error when each class keeps only its leading eigenvectors."""
    figure, panels = _figure(runs, 2, sharey=True)
    for axes, (basis, title) in zip(panels, _BASES.items(), strict=True):
        _bands(axes, runs, 100 * (1 - runs.analysis[f"truncation_{basis}"]))
        axes.set_xscale("log")
        axes.set_yscale("symlog", linthresh=1, subs=range(2, 10))  # an error of zero must stay drawable
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        ticks = [tick for tick in (0, 1, 2, 3, 5, 10, 20, 30, 50, 100) if low <= tick <= high]
        axes.set_yticks(ticks, [str(tick) for tick in ticks])
        tidy(axes, title, "Eigenvectors kept per class", "Test error, %")
    return figure


def _regimes(runs: Runs) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each regime's colour, and its rows that did not diverge."""
    # As stored, in the order of runs.analysis: the caller may have sorted runs.table.
    table = pd.DataFrame(runs.results["runs"])
    for index, regime in enumerate(table["regime"].unique()):
        rows = table[(table["regime"] == regime) & ~table["diverged"]]
        if len(rows):
            yield colour(index), rows


def _figure(runs: Runs, panels: int, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    if not isinstance(runs, Runs):
        raise InputError(f"Expected a Runs; got {type(runs).__name__}. Pass load_runs(folder).")
    figure = Figure(10, 3.7)
    names = {verbatim(rows["regime"].iloc[0]): shade for shade, rows in _regimes(runs)}
    if names:
        handles = [Line2D([], [], color=shade, linewidth=4) for shade in names.values()]
        figure.legend(handles, list(names), loc="outside right center", title="Regime", frameon=False)
    return figure, list(figure.subplots(1, panels, sharey=sharey))


def _bands(axes: Axes, runs: Runs, curves: np.ndarray) -> None:
    """Per regime, the mean of its models' curves inside the range over seeds."""
    x = np.arange(1, curves.shape[1] + 1)
    for shade, rows in _regimes(runs):
        own = curves[rows.index]
        axes.fill_between(x, own.min(0), own.max(0), color=shade, alpha=0.2, linewidth=0)
        axes.plot(x, own.mean(0), color=shade, marker="o" if len(x) < 4 else None)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
