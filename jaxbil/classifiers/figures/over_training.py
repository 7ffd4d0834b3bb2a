"""Rank, eigenvalues and similarity over training, and the spectra of a chain's bonds."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.errors import InputError
from jaxbil.report.drawing import COLOUR_COUNT, Figure, colour, curves, legend, shortened, tidy, verbatim

_MOST_LABELS = 24
_LABEL_CHARACTERS = 60
_LEGEND_CHARACTERS = 120  # across the figure
_LOG_EPOCHS_FROM = 4  # the ratio of the last kept epoch to the median one
_ROUNDING = 1e-13  # of the largest eigenvalue


class SeedGroup(NamedTuple):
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
    groups = seed_groups(spectra.members, spectra.models["member"].unique().tolist())
    rows = {"mean over outputs": spectra.outputs} if len(spectra.outputs) else {}
    rows.update({_bond_name(bond): table for bond, table in spectra.bonds.groupby("bond")})

    figure = Figure(10, 2.7 * len(rows) + 0.9)
    grid = figure.add_gridspec(len(rows), 3)
    for row, (name, table) in enumerate(rows.items()):
        rank = figure.add_subplot(grid[row, 0])
        by_epoch(rank, table, "effective_rank", groups)
        tidy(rank, "Effective rank", "Epoch", name.capitalize())
        _eigenvalues(figure.add_subplot(grid[row, 1]), table, groups)
    _similarity(figure.add_subplot(grid[0, 2]), spectra.models, groups)
    groups_legend(figure, groups)
    return figure


def seed_groups(members: pd.DataFrame, drawn: Sequence[int]) -> list[SeedGroup]:
    """Of the `drawn` rows. A group has the same colour whichever others are drawn."""
    keys = [key for key in members if key != "seed" and members[key].nunique() > 1]
    by_label: dict[str, list[int]] = {}
    for index, member in members.to_dict("index").items():
        by_label.setdefault(", ".join(f"{key} {member[key]}" for key in keys), []).append(index)
    count = len(by_label)
    shades = map(colour, range(count)) if count <= COLOUR_COUNT else mpl.colormaps["viridis"](np.linspace(0, 1, count))
    groups = [
        SeedGroup(label, [index for index in indices if index in drawn], shade)
        for (label, indices), shade in zip(by_label.items(), shades, strict=True)
    ]
    return [group for group in groups if group.members]


def by_epoch(axes: Axes, table: pd.DataFrame, column: str, groups: Sequence[SeedGroup], **style: Any) -> None:
    """A curve in a band for each group. Rows of one member and epoch are averaged first."""
    for group in groups:
        points = _aligned(table, column, group).reset_index().melt("epoch").dropna()
        if len(points):
            curves(axes, points, "epoch", "value", color=group.colour, **style)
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


def groups_legend(figure: Figure, groups: Sequence[SeedGroup]) -> None:
    if not groups[0].label or len(groups) > _MOST_LABELS:
        return
    labels = [verbatim(shortened(group.label, _LABEL_CHARACTERS)) for group in groups]
    handles = [Line2D([], [], color=group.colour) for group in groups]
    columns = min(len(labels), _LEGEND_CHARACTERS // (max(map(len, labels)) + 10)) or 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def _aligned(table: pd.DataFrame, column: str, group: SeedGroup) -> pd.DataFrame:
    """[epoch, member]. A member that stopped early stays at its last value, or the mean would jump at each stop."""
    rows = table[table["member"].isin(group.members)]
    by_member = rows.groupby(["epoch", "member"])[column].mean().unstack()
    return by_member.interpolate("index") if len(by_member) else by_member


def _eigenvalues(axes: Axes, table: pd.DataFrame, groups: Sequence[SeedGroup]) -> None:
    sizes = table.abs()
    first, *others = table.filter(like="eigenvalue_").dropna(axis=1, how="all")
    by_epoch(axes, sizes, first, groups)
    for group in groups:
        for column in others:
            axes.plot(_aligned(sizes, column, group).mean(axis=1), color=group.colour, linewidth=0.5, alpha=0.6)
    if (largest := sizes[first][sizes[first] > 0]).size:
        axes.set_yscale("log")
        axes.set_ylim(bottom=max(axes.get_ylim()[0], 1e-4 * largest.min()))  # below that lies rounding
    tidy(axes, f"The {1 + len(others)} largest |eigenvalues|" if others else "The largest |eigenvalue|", "Epoch", "")


def _similarity(axes: Axes, models: pd.DataFrame, groups: Sequence[SeedGroup]) -> None:
    by_epoch(axes, models, "similarity", groups)
    by_epoch(axes, models, "control", groups, linestyle="--", marker=None)
    control = "another seed's" if models["control"].notna().any() else "another seed's (there is none)"
    handles = [Line2D([], [], color="grey", linestyle=style) for style in ("-", "--")]
    axes.legend(handles, ["its own", control], frameon=False, fontsize=8)
    tidy(axes, "Similarity to the final model", "Epoch", "")


def bond_spectra(spectra: Any) -> Figure:
    """The result of `jaxbil.bond_spectra`, with each bond's eigenvalues divided by its largest."""
    if not isinstance(spectra, list | tuple) or not spectra or any(np.ndim(values) != 1 for values in spectra):
        raise InputError(f"Expected the result of jaxbil.bond_spectra(chain); got {type(spectra).__name__}.")
    figure = Figure(6.5, 3.7)
    draw_bonds(figure.subplots(), [np.atleast_2d(values) for values in spectra])
    return figure


def draw_bonds(axes: Axes, bonds: Iterable[np.ndarray]) -> None:
    """Each bond is [models, eigenvalues], and is drawn as the mean over its models inside their range."""
    for bond, values in enumerate(bonds):
        shares = pd.DataFrame(values.T, 1 + np.arange(values.shape[1])) / values[:, 0]
        points = shares.where(shares > _ROUNDING).reset_index().melt("index").dropna()
        curves(axes, points, "index", "value", label=_bond_name(bond), color=colour(bond))
    axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    tidy(axes, "Bond spectra", "Eigenvalue, by descending size", "Eigenvalue ÷ largest")
    legend(axes)


def _bond_name(bond: int) -> str:
    return f"After layer {bond}" if bond else "After the embedding"
