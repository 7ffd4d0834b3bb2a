"""The figures of the grokking study."""

import dataclasses

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxbil.classifiers.figures.over_training import (
    Setting,
    by_epoch,
    epoch_axis,
    settings_legend,
    settings_of,
    spectra_over_training,
)
from jaxbil.classifiers.studies.grokking import GrokkingRecord
from jaxbil.report.drawing import Figure, legend, tidy

STRUCTURE = {"fourier_share": "Fourier share", "wave_purity": "Purity by wave", "answer_purity": "Purity by answer"}

_BASELINE = {"color": "grey", "linestyle": ":"}
_PANELS_A_ROW = 4
_WAVES_SHOWN = 3
_EPOCH_TICKS = 5


def accuracy(record: GrokkingRecord, modulus: int) -> Figure:
    """A line for each net: a mean over seeds would blur a sudden rise."""
    figure = Figure(10, 3.5)
    settings = _settings(record)
    panels = {"train_accuracy": "Accuracy on the training pairs", "test_accuracy": "Accuracy on the held-out pairs"}
    for axes, (metric, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        curves = 100 * record.history[metric]
        epochs = 1 + np.arange(curves.shape[1])
        for setting in settings:
            axes.plot(epochs, curves[np.isin(record.finished, setting.members)].T, color=setting.colour, linewidth=0.9)
        axes.axhline(100 / modulus, label="a random guess", **_BASELINE)
        epoch_axis(axes, record.fourier["epoch"].unique())
        tidy(axes, title, "Epoch", "%")
    legend(figure.axes[1], loc="upper left")
    settings_legend(figure, settings)
    return figure


def structure(record: GrokkingRecord) -> Figure:
    figure = Figure(10, 3.5)
    settings = _settings(record)
    for axes, (column, title) in zip(figure.subplots(1, 3, sharey=True), STRUCTURE.items(), strict=True):
        by_epoch(axes, record.fourier, column, settings)
        axes.axhline(record.lookup[column].item(), label="a table of the training pairs", **_BASELINE)
        axes.set_ylim(0, 1)
        tidy(axes, title, "Epoch", "")
    legend(figure.axes[-1], loc="upper left")
    settings_legend(figure, settings)
    return figure


def frequencies(record: GrokkingRecord) -> Figure:
    """For each setting's first seed."""
    settings = _settings(record)
    shares = 100 * record.shares[[_first_row(record, setting) for setting in settings]]
    epochs = pd.unique(record.fourier["epoch"])
    ticks = np.unique(np.linspace(0, len(epochs) - 1, _EPOCH_TICKS).round().astype(int))
    extent = (-0.5, len(epochs) - 0.5, 0.5, shares.shape[-1] + 0.5)
    most = np.nan_to_num(shares).max()

    rows = -(-len(settings) // _PANELS_A_ROW)
    figure = Figure(10, 3 * rows)
    for place, (setting, by_frequency) in enumerate(zip(settings, shares, strict=True)):
        axes = figure.add_subplot(rows, min(len(settings), _PANELS_A_ROW), place + 1)
        image = axes.imshow(by_frequency.T, "Blues", vmin=0, vmax=most, origin="lower", aspect="auto", extent=extent)
        axes.set_xticks(ticks, [f"{epoch:,}" for epoch in epochs[ticks]])
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(title=setting.label, xlabel="Epoch", ylabel="" if place % _PANELS_A_ROW else "Frequency")
    figure.colorbar(image, ax=figure.axes, label="% of the logits' power")
    return figure


def waves(record: GrokkingRecord) -> Figure:
    """For the first seed: its start, and its end at each setting."""
    settings = _settings(record)
    rows = {"At the start": (record.vectors[0, 0], "grey")}
    for setting in settings:
        rows[setting.label or "At the end"] = (record.vectors[_first_row(record, setting), 1], setting.colour)
    shown = min(_WAVES_SHOWN, record.vectors.shape[2])

    figure = Figure(10, 1.25 * len(rows) + 0.7)
    grid = figure.subplots(len(rows), shown, sharex=True, sharey=True, squeeze=False)
    for panels, (label, (vectors, shade)) in zip(grid, rows.items(), strict=True):
        for axes, vector in zip(panels, vectors, strict=False):
            _both_halves(axes, vector, shade)
        panels[0].set_ylabel(label)
    for frequency, (top, bottom) in enumerate(zip(grid[0], grid[-1], strict=True), 1):
        top.set_title(f"Frequency {frequency}")
        bottom.set_xlabel("The value of a, then that of b")
    return figure


def spectra(record: GrokkingRecord) -> Figure:
    return spectra_over_training(dataclasses.replace(record.spectra, members=_named_members(record)))


def _both_halves(axes: Axes, vector: np.ndarray, shade: str) -> None:
    p = len(vector) // 2
    gap = max(2, p // 6)
    for start, half in ((0, vector[:p]), (p + gap, vector[p:])):
        axes.plot(start + np.arange(p), half, color=shade, marker=".", markersize=3, linewidth=1)
    axes.set_xticks([0, p // 2, p + gap, p + gap + p // 2], ["a = 0", f"{p // 2}", "b = 0", f"{p // 2}"])
    tidy(axes, "", "", "")


def _settings(record: GrokkingRecord) -> list[Setting]:
    return settings_of(_named_members(record), record.finished.tolist())


def _named_members(record: GrokkingRecord) -> pd.DataFrame:
    members = record.spectra.members
    return pd.DataFrame({"seed": members["seed"], "Decay": members["weight_decay"].map("{:g}".format)})


def _first_row(record: GrokkingRecord, setting: Setting) -> int:
    return record.finished.tolist().index(setting.members[0])
