"""What a page says about deep classifiers, wherever they were trained."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.narrowing import ranks_at
from jaxbil.classifiers.studies.images_page import BAND, baseline, example_noun
from jaxbil.classifiers.studies.vision import deep_page_figures
from jaxbil.classifiers.studies.vision.deep_record import HEADLINE_SHARE, DeepRecord, ShownTrees
from jaxbil.classifiers.studies.vision.page import accuracy_clause, finished_models
from jaxbil.report.page import Chooser, Element, Picture, Section, Table, TreeWalker, spread
from jaxbil.study.runs import Runs

_PACKED = ("weights", "pictures", "ends", "examples", "offsets", "activations", "terms", "rests")


def is_deep(runs: Runs) -> bool:
    return runs.results["model"].get("layers", 1) > 1


def opening(runs: Runs) -> list[str]:
    """About the regime at which the page's menus start. At least one model must have finished."""
    record = runs.record(DeepRecord)
    _, models = _regimes(runs, record)[0]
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
        sizes, accuracies = (curve[models.index].mean(0) for curve in (record.tree_sizes, record.tree_accuracy))
        leaves = "weighted sums of columns" if "features" in runs.results["data"] else "pictures"
        tree = f"A tree of {sizes[-1]:,.0f} {leaves} for each class gets {accuracies[-1]:.1%} by itself."
        if record.trees.has_linear[0]:
            sentences.append(f"{tree} The net's linear part alone gets {accuracies[0]:.1%}.")
        else:
            sentences.append(f"{tree} With a single one, it gets {accuracies[1]:.1%}.")
    return sentences


def scores(rows: pd.DataFrame) -> dict[str, str]:
    """The cells of a summary's row."""
    narrowed = {name: rows[f"narrowed_{method}"] for method, name in deep_page_figures.METHODS.items()}
    return {
        "Accuracy, %": spread(100 * rows["accuracy"]),
        **{f"At {HEADLINE_SHARE:.0%}: {name}": spread(100 * accuracies) for name, accuracies in narrowed.items()},
    }


def sections(runs: Runs, summary: pd.DataFrame) -> list[Section]:
    record = runs.record(DeepRecord)
    band = BAND if "seed" in runs.table else ""
    about = (
        "A bond is the vector after the embedding, or after a layer. Its spectrum tells how much each of its "
        "directions adds to the net's coefficients, given all the layers below and above. Here every bond keeps the "
        "same share of its dimensions, with no further training. Per-layer SVD cuts each weight matrix to that rank by "
        "itself, and leaves a residual path whole. PCA goes by the variance on training data. The table gives test "
        "accuracies in per cent."
    )

    def narrowing(name: str, place: int, rows: pd.DataFrame) -> Picture:
        caption = f"The eigenvalues leave out the constant coordinate, and start at 1. {band}"
        return Picture(f"narrowing_{name}", deep_page_figures.narrowing(record, rows), caption)

    return [
        *_tree_sections(runs, record, band),
        Section("Narrowing the net", about, [Table(summary), _by_regime(runs, record, narrowing)]),
    ]


def _tree_sections(runs: Runs, record: DeepRecord, band: str) -> list[Section]:
    trees = record.trees
    data = runs.results["data"]
    layers = runs.results["model"]["layers"]
    if trees is None:
        about = f"With {layers} layers, even the smallest tree has {2**layers:,} leaves a class, so none is shown."
        return [Section("Class trees", about, [])]

    def size(name: str, place: int, rows: pd.DataFrame) -> Picture:
        counts = f"{int(not trees.has_linear[place])} to {record.tree_sizes.shape[1] - 1}"
        caption = f"The points have from {counts} eigenvectors under each node. {band}"
        return Picture(f"tree_size_{name}", deep_page_figures.tree_size(record, rows), caption)

    def pictures(name: str, place: int, rows: pd.DataFrame) -> Picture:
        first = "linear part" if trees.has_linear[place] else "first eigenvector"
        caption = f"For {_name(rows)}. In the layers that a row does not name, it follows the {first}."
        figure = deep_page_figures.first_pictures(trees, place, layers, data["image_shape"], data["classes"])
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


def _walker(runs: Runs, record: DeepRecord, trees: ShownTrees) -> TreeWalker:
    data = runs.results["data"]
    models = []
    packs = {}
    for option, (place, rows) in enumerate(_regimes(runs, record)):
        examples = pd.DataFrame({name: getattr(trees, name)[place] for name in ("index", "label", "predicted")})
        models.append({"name": _name(rows), "examples": examples.to_dict("records")})
        packs[f"tree-{option}"] = {name: getattr(trees, name)[place] for name in _PACKED}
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


def _regimes(runs: Runs, record: DeepRecord) -> list[tuple[int, pd.DataFrame]]:
    """Each shown model's place, and the models of its regime. The last regime comes first, as for one layer."""
    regimes = runs.table.loc[record.shown, "regime"]
    return [(place, finished_models(runs, regime)) for place, regime in enumerate(regimes)][::-1]


def _by_regime(runs: Runs, record: DeepRecord, picture: Callable[[str, int, pd.DataFrame], Picture]) -> Element:
    pictures = {}
    for place, rows in _regimes(runs, record):
        regime = rows["regime"].iloc[0]
        pictures[regime] = picture(f"{place}_{regime}", place, rows)
    if len(pictures) == 1:
        return pictures.popitem()[1]
    return Chooser({"Regime": list(pictures)}, {(option,): [each] for option, each in enumerate(pictures.values())})
