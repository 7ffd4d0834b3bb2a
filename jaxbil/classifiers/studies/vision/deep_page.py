"""What a page says about classifiers of several layers, wherever they were trained."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from jaxbil.classifiers.analyses.narrowing import ranks_at
from jaxbil.classifiers.figures.over_training import draw_bonds
from jaxbil.classifiers.figures.regimes import error_axis
from jaxbil.classifiers.studies.images_page import baseline, example_noun
from jaxbil.classifiers.studies.vision.deep import HEADLINE_SHARE, DeepRecord, PicturedTrees
from jaxbil.classifiers.studies.vision.page_parts import (
    accuracy_clause,
    band_caption,
    finished_models,
    training_sections,
)
from jaxbil.report.drawing import Figure, colour, curves, gallery, legend, tidy
from jaxbil.report.page import Chooser, Element, Picture, Section, Table, TreeWalker, counted, spread
from jaxbil.storage import records
from jaxbil.study.runs import Runs

_PACKED = ("weights", "pictures", "ends", "examples", "offsets", "activations", "terms", "rests")  # as stored
_METHODS = {"bond_spectra": "Bond spectra", "layer_svd": "Per-layer SVD", "activation_pca": "PCA of activations"}
_SEED_COSINE = (
    "The cosine of two seeds' coefficients, written out over inputs with the mean and covariance of the "
    "training data. At 1 the nets compute the same up to a factor, but nets that agree may still score low."
)


def opening(runs: Runs) -> list[str]:
    """About the regime at which the page's menus start. At least one model must have finished."""
    record = runs.record(DeepRecord)
    place, models = _menu(runs, record)[0]
    means = models.mean(numeric_only=True)
    widths = np.isfinite(record.spectra[models.index[0]]).sum(1)
    sentences = [
        f"{accuracy_clause(runs, models)}; {baseline(runs.results['data'])}.",
        f"Narrowed from the weights alone to {HEADLINE_SHARE:.0%} of the dimensions between its layers "
        f"({_listed(ranks_at(HEADLINE_SHARE, widths))} of {_listed(widths)}), "
        f"{'it' if len(models) == 1 else 'a model'} gets {means['narrowed_bond_spectra']:.1%}. At the same ranks, "
        f"per-layer SVD gets {means['narrowed_layer_svd']:.1%}, and PCA of the activations, which needs data, gets "
        f"{means['narrowed_activation_pca']:.1%}.",
    ]
    if record.trees is not None:
        sentences.append(_tree_scores(runs, record, record.trees, place))
    return sentences


def _tree_scores(runs: Runs, record: DeepRecord, trees: PicturedTrees, place: int) -> str:
    """Of the very tree that the page shows, which is smaller than the largest that was measured."""
    index = record.pictured[place]
    sizes, accuracies = record.tree_sizes[index], record.tree_accuracy[index]
    shown = _branches_shown(trees, place)
    whole = runs.table["accuracy"][index]
    leaves = "weighted sum" if "features" in runs.results["data"] else "picture"
    text = (
        f"The tree shown for “{_name(runs.table.loc[[index]])}” has {counted(int(sizes[shown]), leaves)} for each "
        f"class. By itself it gets {accuracies[shown]:.1%}, where its whole net gets {whole:.1%}"
    )
    if trees.has_linear[place]:
        text += f" and the net's linear part alone {accuracies[0]:.1%}"
    elif sizes[shown] > 1:
        text += f" and a single {leaves} {accuracies[1]:.1%}"
    if sizes[-1] > sizes[shown]:
        text += f". A tree of {sizes[-1]:,.0f}, which is not shown, gets {accuracies[-1]:.1%}"
    return f"{text}."


def _branches_shown(trees: PicturedTrees, place: int) -> int:
    return int(trees.children[place]) - int(trees.has_linear[place])


def scores(rows: pd.DataFrame) -> dict[str, str]:
    """The cells of a summary's row."""
    narrowed = {name: rows[f"narrowed_{method}"] for method, name in _METHODS.items()}
    return {
        "Accuracy, %": spread(100 * rows["accuracy"]),
        **{f"At {HEADLINE_SHARE:.0%}: {name}": spread(100 * accuracies) for name, accuracies in narrowed.items()},
    }


def sections(runs: Runs, summary: pd.DataFrame) -> list[Section]:
    record = runs.record(DeepRecord)
    about = (
        "A bond is the vector after the embedding, or after a layer. Its spectrum tells how much each of its "
        "directions adds to the net's coefficients, given all the layers below and above. Here every bond keeps the "
        "same share of its dimensions, with no further training. Per-layer SVD cuts each weight matrix to that rank by "
        "itself, and leaves a residual path whole. PCA goes by the variance on training data. The table gives test "
        "accuracies in per cent."
    )

    def narrowing(name: str, place: int, rows: pd.DataFrame) -> Picture:
        caption = f"The eigenvalues leave out the constant coordinate, and start at 1. {band_caption(runs)}"
        return Picture(f"narrowing_{name}", _narrowing_figure(record, rows), caption)

    return [
        *_tree_sections(runs, record),
        Section("Narrowing the net", about, [Table(summary), _by_regime(runs, record, narrowing)]),
        *training_sections(runs, record.over_training, "coefficients", _SEED_COSINE),
    ]


def _tree_sections(runs: Runs, record: DeepRecord) -> list[Section]:
    trees = record.trees
    data = runs.results["data"]
    layers = runs.results["model"]["layers"]
    if trees is None:
        about = f"With {layers} layers, even the smallest tree has {2**layers:,} leaves a class, so none is shown."
        return [Section("Class trees", about, [])]

    def size(name: str, place: int, rows: pd.DataFrame) -> Picture:
        counts = f"{int(not trees.has_linear[place])} to {record.tree_sizes.shape[1] - 1}"
        caption = f"The points have from {counts} eigenvectors under each node. {band_caption(runs)}"
        shown = record.tree_sizes[record.pictured[place], _branches_shown(trees, place)]
        return Picture(f"tree_size_{name}", _tree_size_figure(record, rows, shown), caption)

    def pictures(name: str, place: int, rows: pd.DataFrame) -> Picture:
        first = "linear part" if trees.has_linear[place] else "first eigenvector"
        caption = f"For {_name(rows)}. In the layers that a row does not name, it follows the {first}."
        figure = _leaves_figure(trees, place, layers, data["image_shape"], data["classes"])
        return Picture(f"pictures_{name}", figure, caption)

    about_size = "The classifier when each class is computed from its tree alone, from the leaves up."
    about_pictures = "A few leaves of every class's tree, side by side."
    overview = [] if "features" in data else [Section("Pictures", about_pictures, [_by_regime(runs, record, pictures)])]
    return [
        Section("Class trees", _about_trees(data, bool(trees.has_linear[0])), [_walker(runs, record, trees)]),
        *overview,
        Section("Size of the class trees", about_size, [_by_regime(runs, record, size)]),
    ]


def _about_trees(data: dict[str, Any], has_linear: bool) -> str:
    linear = " A linear part, from biases or a residual connection, adds its weight times its value." * has_linear
    leaves = "weighted sums of the standardised columns, listed with their largest weights scaled to 1."
    if "features" not in data:
        colours = "red where positive and blue where negative"
        if len(data["image_shape"]) == 3:
            colours = "in which grey is zero and each channel is brighter where positive"
        leaves = (
            f"pictures, {colours}, whose value is their overlap with the image. "
            "A node above them shows the mean of the test images on which it is lowest, and highest."
        )
    return (
        "A class's logit is a sum over eigenvectors of the last layer, each of which adds its eigenvalue times its "
        f"value squared.{linear} Each of these is such a sum in the layer below. The nodes of layer 1 are {leaves} "
        "Click a node to open it, or choose a prediction to explain."
    )


def _walker(runs: Runs, record: DeepRecord, trees: PicturedTrees) -> TreeWalker:
    data = runs.results["data"]
    models = []
    arrays = records.to_arrays(trees)
    packs = {}
    for option, (place, rows) in enumerate(_menu(runs, record)):
        examples = pd.DataFrame({name: arrays[name][place] for name in ("index", "label", "predicted")})
        score = _tree_scores(runs, record, trees, place)
        models.append({"name": _name(rows), "score": score, "examples": examples.to_dict("records")})
        packs[f"tree-{option}"] = {name: arrays[name][place] for name in _PACKED}
    facts = {
        "models": models,
        "layers": runs.results["model"]["layers"],
        "children": int(trees.children[0]),
        "has_linear": bool(trees.has_linear[0]),
        "noun": example_noun(data).removesuffix("s"),
        **{key: data.get(key) for key in ("classes", "image_shape", "features")},
    }
    return TreeWalker(facts, packs)


def _listed(widths: Iterable[int]) -> str:
    texts = list(map(str, widths))
    return texts[0] if len(set(texts)) == 1 else "/".join(texts)


def _name(rows: pd.DataFrame) -> str:
    """Of the one model of a regime whose trees are shown."""
    first = rows.iloc[0]
    return f"{first['regime']}, seed {first['seed']}" if "seed" in rows else first["regime"]


def _menu(runs: Runs, record: DeepRecord) -> list[tuple[int, pd.DataFrame]]:
    """Each pictured model's place, and the models of its regime. The last regime comes first, as for one layer."""
    regimes = runs.table.loc[record.pictured, "regime"]
    return [(place, finished_models(runs, regime)) for place, regime in enumerate(regimes)][::-1]


def _by_regime(runs: Runs, record: DeepRecord, picture: Callable[[str, int, pd.DataFrame], Picture]) -> Element:
    pictures = {}
    for place, rows in _menu(runs, record):
        regime = rows["regime"].iloc[0]
        pictures[regime] = picture(f"{place}_{regime}", place, rows)
    if len(pictures) == 1:
        return pictures.popitem()[1]
    return Chooser({"Regime": list(pictures)}, {(option,): [each] for option, each in enumerate(pictures.values())})


def _narrowing_figure(record: DeepRecord, rows: pd.DataFrame) -> Figure:
    """The test error against the dimensions kept, beside the spectra that choose them."""
    figure = Figure(10, 3.9)
    errors, spectra = figure.subplots(1, 2)
    for place, (method, name) in enumerate(_METHODS.items()):
        _draw_errors(errors, 100 * record.shares, getattr(record.narrowing, method)[rows.index], name, place)
    errors.axvline(100 * HEADLINE_SHARE, color="grey", linewidth=0.6)
    _label_errors(errors, rows, "Narrowing every bond", "Dimensions kept, %")
    draw_bonds(spectra, record.spectra[rows.index].swapaxes(0, 1))
    return figure


def _tree_size_figure(record: DeepRecord, rows: pd.DataFrame, shown: float) -> Figure:
    figure = Figure(6.5, 3.7)
    axes = figure.subplots()
    _draw_errors(axes, record.tree_sizes[rows.index], record.tree_accuracy[rows.index], "The tree alone", 0)
    axes.axvline(shown, color="grey", linewidth=0.6, label="The size that is shown above")
    _label_errors(axes, rows, "Test error against the size of the class trees", "Leaves for each class")
    return figure


def _leaves_figure(trees: PicturedTrees, place: int, layers: int, image_shape: list[int], classes: list[str]) -> Figure:
    """The leaf under every first child, and those whose paths take the second child in one layer."""
    children = int(trees.children[place])
    first, second = ("linear", "eigenvector 1") if trees.has_linear[place] else ("eigenvector 1", "eigenvector 2")
    leaves = {f"{first}\nthroughout": 0}
    if children > 1:
        leaves.update({f"{second}\nin layer {layer + 1}": children**layer for layer in range(layers)})
    pictures = trees.pictures[place][:, list(leaves.values())].swapaxes(0, 1).astype(float)
    return gallery(pictures.reshape(len(leaves), len(classes), *image_shape), leaves, classes)


def _draw_errors(axes: Axes, x: np.ndarray, accuracies: np.ndarray, label: str, place: int) -> None:
    points = pd.DataFrame({"x": np.broadcast_to(x, accuracies.shape).ravel(), "error": 100 - 100 * accuracies.ravel()})
    curves(axes, points.dropna(), "x", "error", label=label, color=colour(place))


def _label_errors(axes: Axes, rows: pd.DataFrame, title: str, x: str) -> None:
    axes.axhline(100 - 100 * rows["accuracy"].mean(), color="black", linestyle=":", label="The whole net")
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    error_axis(axes)
    tidy(axes, title, x, "Test error, %")
    legend(axes)
