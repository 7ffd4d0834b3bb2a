"""Rank, eigenvalues and similarity over training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.classifiers.figures.over_training_chains import bond_name
from jaxbil.errors import InputError
from jaxbil.report.drawing import COLOUR_COUNT, Figure, colour, curves, shortened, tidy, verbatim

_MOST_LABELS = 24
_LABEL_CHARACTERS = 60
_LEGEND_CHARACTERS = 120  # across the figure
_LOG_EPOCHS_FROM = 4  # the ratio of the last kept epoch to the median one


class Setting(NamedTuple):
    """Members that differ only in their seed."""

    label: str
    members: list[int]
    colour: Any


def spectra_over_training(spectra: TrainingSpectra) -> Figure:
    """The result of `jaxbil.spectra_over_training`: for each setting, the mean over seeds inside their range.

    Models of one layer have a row, with means over their outputs. Deeper ones have a row for each bond.
    """
    if not isinstance(spectra, TrainingSpectra):
        raise InputError(f"Expected the result of jaxbil.spectra_over_training(runs); got {type(spectra).__name__}.")
    settings = settings_of(spectra.members, spectra.models["member"].unique().tolist())
    rows = {"mean over outputs": spectra.outputs} if len(spectra.outputs) else {}
    rows.update({bond_name(bond): table for bond, table in spectra.bonds.groupby("bond")})

    figure = Figure(10, 2.7 * len(rows) + 0.9)
    grid = figure.add_gridspec(len(rows), 3)
    for row, (name, table) in enumerate(rows.items()):
        rank = figure.add_subplot(grid[row, 0])
        by_epoch(rank, table, "effective_rank", settings)
        tidy(rank, "Effective rank", "Epoch", name.capitalize())
        _eigenvalues(figure.add_subplot(grid[row, 1]), table, settings)
    _similarity(figure.add_subplot(grid[0, 2]), spectra.models, settings)
    settings_legend(figure, settings)
    return figure


def settings_of(members: pd.DataFrame, shown: Sequence[int]) -> list[Setting]:
    """Of the `shown` rows. A setting has the same colour whichever others are shown."""
    keys = [key for key in members if key != "seed" and members[key].nunique() > 1]
    by_label: dict[str, list[int]] = {}
    for index, member in members.to_dict("index").items():
        by_label.setdefault(", ".join(f"{key} {member[key]}" for key in keys), []).append(index)
    count = len(by_label)
    shades = map(colour, range(count)) if count <= COLOUR_COUNT else mpl.colormaps["viridis"](np.linspace(0, 1, count))
    settings = [
        Setting(label, [index for index in indices if index in shown], shade)
        for (label, indices), shade in zip(by_label.items(), shades, strict=True)
    ]
    return [setting for setting in settings if setting.members]


def by_epoch(axes: Axes, table: pd.DataFrame, column: str, settings: Sequence[Setting], **style: Any) -> None:
    """A curve in a band for each setting. Rows of one member and epoch are averaged first."""
    for setting in settings:
        points = _aligned(table, column, setting).reset_index().melt("epoch").dropna()
        if len(points):
            curves(axes, points, "epoch", "value", color=setting.colour, **style)
    epoch_axis(axes, table["epoch"].unique())


def epoch_axis(axes: Axes, epochs: np.ndarray) -> None:
    """Logarithmic if most of the epochs are early ones."""
    trained = epochs[epochs > 0]
    if len(trained) and trained.max() > _LOG_EPOCHS_FROM * np.median(trained):
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(trained.min())), linscale=0.4)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.set_xlim(epochs.min(), epochs.max())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))


def settings_legend(figure: Figure, settings: Sequence[Setting]) -> None:
    if not settings[0].label or len(settings) > _MOST_LABELS:
        return
    labels = [verbatim(shortened(setting.label, _LABEL_CHARACTERS)) for setting in settings]
    handles = [Line2D([], [], color=setting.colour) for setting in settings]
    columns = min(len(labels), _LEGEND_CHARACTERS // (max(map(len, labels)) + 10)) or 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def _aligned(table: pd.DataFrame, column: str, setting: Setting) -> pd.DataFrame:
    """[epoch, member]. A member that stopped early stays at its last value, or the mean would jump at each stop."""
    rows = table[table["member"].isin(setting.members)]
    by_member = rows.groupby(["epoch", "member"])[column].mean().unstack()
    return by_member.interpolate("index") if len(by_member) else by_member


def _eigenvalues(axes: Axes, table: pd.DataFrame, settings: Sequence[Setting]) -> None:
    sizes = table.abs()
    first, *others = table.filter(like="eigenvalue_").dropna(axis=1, how="all")
    by_epoch(axes, sizes, first, settings)
    for setting in settings:
        for column in others:
            axes.plot(_aligned(sizes, column, setting).mean(axis=1), color=setting.colour, linewidth=0.5, alpha=0.6)
    if (largest := sizes[first][sizes[first] > 0]).size:
        axes.set_yscale("log")
        axes.set_ylim(bottom=max(axes.get_ylim()[0], 1e-4 * largest.min()))  # below that lies rounding
    tidy(axes, f"The {1 + len(others)} largest |eigenvalues|" if others else "The largest |eigenvalue|", "Epoch", "")


def _similarity(axes: Axes, models: pd.DataFrame, settings: Sequence[Setting]) -> None:
    by_epoch(axes, models, "similarity", settings)
    by_epoch(axes, models, "control", settings, linestyle="--", marker=None)
    control = "another seed's" if models["control"].notna().any() else "another seed's (there is none)"
    handles = [Line2D([], [], color="grey", linestyle=style) for style in ("-", "--")]
    axes.legend(handles, ["its own", control], frameon=False, fontsize=8)
    tidy(axes, "Similarity to the final model", "Epoch", "")
