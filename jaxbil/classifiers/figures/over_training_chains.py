"""The spectra of a chain's bonds."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxbil.errors import InputError
from jaxbil.report.drawing import Figure, colour, curves, legend, tidy

_ROUNDING = 1e-13  # of the largest eigenvalue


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
        curves(axes, points, "index", "value", label=bond_name(bond), color=colour(bond))
    axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    tidy(axes, "Bond spectra", "Eigenvalue, by descending size", "Eigenvalue ÷ largest")
    legend(axes)


def bond_name(bond: int) -> str:
    return f"After layer {bond}" if bond else "After the embedding"
