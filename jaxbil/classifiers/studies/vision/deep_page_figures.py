"""The figures of deep classifiers. Each is of one regime, whose models are the `rows` of the run's table."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from jaxbil.classifiers.figures.over_training_chains import draw_bonds
from jaxbil.classifiers.figures.regimes import error_axis
from jaxbil.classifiers.studies.vision.deep_record import HEADLINE_SHARE, DeepRecord, ShownTrees
from jaxbil.report.drawing import Figure, colour, curves, gallery, legend, tidy

METHODS = {"bond_spectra": "Bond spectra", "layer_svd": "Per-layer SVD", "activation_pca": "PCA of activations"}


def narrowing(record: DeepRecord, rows: pd.DataFrame) -> Figure:
    """The test error against the dimensions kept, beside the spectra that choose them."""
    figure = Figure(10, 3.9)
    errors, spectra = figure.subplots(1, 2)
    for place, (method, name) in enumerate(METHODS.items()):
        _errors(errors, 100 * record.shares, getattr(record.narrowing, method)[rows.index], name, place)
    errors.axvline(100 * HEADLINE_SHARE, color="grey", linewidth=0.6)
    _finish(errors, rows, "Narrowing every bond", "Dimensions kept, %")
    draw_bonds(spectra, record.spectra[rows.index].swapaxes(0, 1))
    return figure


def tree_size(record: DeepRecord, rows: pd.DataFrame) -> Figure:
    figure = Figure(6.5, 3.7)
    axes = figure.subplots()
    _errors(axes, record.tree_sizes[rows.index], record.tree_accuracy[rows.index], "The tree alone", 0)
    _finish(axes, rows, "Test error against the size of the class trees", "Leaves for each class")
    return figure


def first_pictures(trees: ShownTrees, place: int, layers: int, image_shape: list[int], classes: list[str]) -> Figure:
    """The leaf under every first child, and those whose paths take the second child in one layer."""
    children = int(trees.children[place])
    first, second = ("linear", "eigenvector 1") if trees.has_linear[place] else ("eigenvector 1", "eigenvector 2")
    leaves = {f"{first}\nthroughout": 0}
    if children > 1:
        leaves.update({f"{second}\nin layer {layer + 1}": children**layer for layer in range(layers)})
    pictures = trees.pictures[place][:, list(leaves.values())].swapaxes(0, 1).astype(float)
    return gallery(pictures.reshape(len(leaves), len(classes), *image_shape), leaves, classes)


def _errors(axes: Axes, x: np.ndarray, accuracies: np.ndarray, label: str, place: int) -> None:
    points = pd.DataFrame({"x": np.broadcast_to(x, accuracies.shape).ravel(), "error": 100 - 100 * accuracies.ravel()})
    curves(axes, points.dropna(), "x", "error", label=label, color=colour(place))


def _finish(axes: Axes, rows: pd.DataFrame, title: str, x: str) -> None:
    axes.axhline(100 - 100 * rows["accuracy"].mean(), color="black", linestyle=":", label="The whole net")
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    error_axis(axes)
    tidy(axes, title, x, "Test error, %")
    legend(axes)
