"""Classifiers of several layers: their training task, their narrowing and class trees, and the trees as arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import optax
import pandas as pd
from flax import nnx

from jaxbil.classifiers.analyses.narrowing import Narrowing, narrowing
from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.classifiers.analyses.predictions import most_mistaken
from jaxbil.classifiers.datasets.dataset import UNIT_VARIANCE, Dataset
from jaxbil.classifiers.studies.config import ImageSettings
from jaxbil.classifiers.studies.images import classifier_task, stacked_with, training_sample
from jaxbil.classifiers.studies.models import Models
from jaxbil.runtime.resources import release_free_memory
from jaxbil.sweep.task import Hyper, Task
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.chains.chain import bond_spectra
from jaxbil.tensor.chains.class_tree import ClassTree, class_tree

HEADLINE_SHARE = 0.3  # of each bond's dimensions, at which the run's table gives the accuracy

_SHARES = (0.02, 0.05, 0.1, 0.15, 0.2, HEADLINE_SHARE, 0.5, 0.7, 1.0)
_PCA_SAMPLE = 10_000

_MOST_BRANCHES_MEASURED = 12
_MOST_BRANCHES_PICTURED = 5
_MOST_LEAVES = 1024  # of a class
# In all the pictures of one model.
_NUMBERS_MEASURED = 8_000_000
_NUMBERS_PICTURED = 2_100_000
_EXTREME_SHARE = 0.02  # of the test images, at a node's lowest values, and at its highest
_EXTREME_SAMPLE = 2500
_MOST_CLASSES_EXPLAINED = 10
_MISTAKES_EXPLAINED = 3
_BRIGHTEST = 127


@dataclasses.dataclass(frozen=True)
class PicturedTrees:
    """Class trees with their nodes in one row: the class is node 0, and the children of n start at `n * children + 1`.

    Each array starts with an axis for the pictured models. Images are whole numbers up to 127, each on its own scale.

    Attributes:
        children: how many each node has, of which the first is its linear part if `has_linear`.
        weights: [classes, nodes]. A node that the tree lacks has zero.
        pictures: [classes, leaves, inputs].
        extremes: [classes, inner nodes, 2, inputs], the mean test images at a node's lowest and highest values.
        index, label, predicted, examples: of the test examples that are explained. A table's rows stay floats.
        offsets, activations, terms, rests: as in `TreeExplanation`. The last three are [examples, classes, nodes].
    """

    children: np.ndarray
    has_linear: np.ndarray
    weights: np.ndarray
    pictures: np.ndarray
    extremes: np.ndarray
    index: np.ndarray
    label: np.ndarray
    predicted: np.ndarray
    examples: np.ndarray
    offsets: np.ndarray
    activations: np.ndarray
    terms: np.ndarray
    rests: np.ndarray

    STORED_AS: ClassVar = {"extremes": "ends"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepRecord:
    """`history`, `spectra`, `narrowing`, `tree_sizes` and `tree_accuracy` have a row per model, NaN if it diverged.

    Attributes:
        spectra: [models, bonds, widest], without the constant coordinate.
        shares: of each bond's dimensions, for the columns of `narrowing`.
        tree_sizes, tree_accuracy: with 0, 1, 2, ... eigenvectors under each node. With 0, only a linear part is left.
        pictured: the models that `trees` holds.
        over_training: for a run that kept weights.
    """

    history: dict[str, np.ndarray]
    spectra: np.ndarray
    shares: np.ndarray
    narrowing: Narrowing
    tree_sizes: np.ndarray
    tree_accuracy: np.ndarray
    pictured: np.ndarray
    trees: PicturedTrees | None = None
    over_training: TrainingSpectra | None = None

    STORED_AS: ClassVar = {"pictured": "shown"}


def deep_task(config: ImageSettings, data: Dataset, layers: int, *, noisy: bool, bias: bool = False) -> Task:
    """Each layer squares the scale of its input, so a plain stack starts at zero or overflows.

    A norm would mend that, but is no polynomial. Here each layer adds to its input, and starts by adding nothing.
    """

    def create(rngs: nnx.Rngs) -> BilinearMLP:
        model = BilinearMLP(
            data.train.x.shape[1], len(data.classes), width=config.width, layers=layers, bias=bias, rngs=rngs
        )
        weights = model.weights()
        for name in weights:
            if name.startswith("blocks."):
                weights[name] = weights[name].at[config.width :].set(0)  # the right half
        return rebuild(weights)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        # At this degree one outlying example can give a gradient that Adam would remember for the rest of the run.
        return optax.chain(optax.clip_by_global_norm(1), task.optimizer(hyper))

    rebuild = functools.partial(BilinearMLP.from_weights, residual=True)
    task = classifier_task(config, len(data.train.y), create, rebuild, noisy)
    return dataclasses.replace(task, optimizer=optimizer)


class Measured(NamedTuple):
    """What is kept of one model, as in `DeepRecord`. `narrowing` has a row for each field of `Narrowing`."""

    predictions: np.ndarray
    spectra: np.ndarray
    narrowing: np.ndarray
    tree_sizes: np.ndarray
    tree_accuracy: np.ndarray


def measure(models: Models, data: Dataset, layers: int) -> tuple[pd.DataFrame, DeepRecord]:
    """One model at a time, since a chain is read in float64 on the host."""
    branches = _branches_to_measure(layers, data)
    new_trees: dict[int, ClassTree] = {}

    def tree_of(index: int) -> ClassTree:
        return class_tree(models.model(index).chain(), branches, covariance=UNIT_VARIANCE)

    def of_model(index: int) -> tuple[int, Measured]:
        tree = tree_of(index) if branches else None
        if tree is not None and index in models.pictured:
            new_trees[index] = tree.prune(_branches_to_picture(layers, data))
        return index, _measured(models.model(index), tree, branches, data)

    found = models.measured(Measured, lambda rows: map(of_model, rows))
    no_curve = np.full(1 + branches, np.nan)
    no_narrowing = np.full((len(Narrowing._fields), len(_SHARES)), np.nan)
    diverged = Measured(np.empty(0), np.empty((layers + 1, 0)), no_narrowing, no_curve, no_curve)
    rows = [found.get(index, diverged) for index in models.table.index]
    curves = Narrowing(*np.stack([row.narrowing for row in rows], 1))

    accuracies = {index: {"accuracy": np.mean(each.predictions == data.test.y)} for index, each in found.items()}
    table = models.with_measures(accuracies, ["accuracy"])
    for name, curve in curves._asdict().items():
        table[f"narrowed_{name}"] = curve[:, _SHARES.index(HEADLINE_SHARE)]

    examples = _examples([found[index].predictions for index in models.pictured], data.test.y)
    trees = [
        _pictured_tree(new_trees.get(index) or tree_of(index), examples, found[index].predictions, data)
        for index in (models.pictured if branches else ())
    ]
    record = DeepRecord(
        history={},
        spectra=stacked_with(np.nan, [row.spectra for row in rows]),
        shares=np.array(_SHARES),
        narrowing=curves,
        tree_sizes=np.stack([row.tree_sizes for row in rows]),
        tree_accuracy=np.stack([row.tree_accuracy for row in rows]),
        pictured=np.array(models.pictured, int),
        trees=PicturedTrees(*map(np.stack, zip(*map(dataclasses.astuple, trees), strict=True))) if trees else None,
    )
    return table, record


def _measured(model: BilinearMLP, tree: ClassTree | None, branches: int, data: Dataset) -> Measured:
    x, y = data.test
    curve = pd.DataFrame({"size": [np.nan], "accuracy": [np.nan]})
    if tree is not None:
        # A narrow bond ends the curve early, and a larger tree would then be the same tree.
        curve = tree.accuracies(x, y).set_index("branches").reindex(range(1 + branches)).ffill()
    spectra = bond_spectra(model.chain(), constant=False, covariance=UNIT_VARIANCE)
    release_free_memory()
    return Measured(
        predictions=np.asarray(model(x)).argmax(-1),
        spectra=stacked_with(np.nan, [np.asarray(values, float) for values in spectra]),
        narrowing=np.array(narrowing(model, _SHARES, training_sample(data, _PCA_SAMPLE), data.test), float),
        tree_sizes=curve["size"].to_numpy(float),
        tree_accuracy=curve["accuracy"].to_numpy(float),
    )


def _branches_to_picture(layers: int, data: Dataset) -> int:
    return _most_branches(layers, data, _MOST_BRANCHES_PICTURED, _NUMBERS_PICTURED)


def _branches_to_measure(layers: int, data: Dataset) -> int:
    """The eigenvectors under each node, or 0 if even one would make too large a tree."""
    return _most_branches(layers, data, _MOST_BRANCHES_MEASURED, _NUMBERS_MEASURED) if 2**layers <= _MOST_LEAVES else 0


def _pictured_tree(tree: ClassTree, index: np.ndarray, predictions: np.ndarray, data: Dataset) -> PicturedTrees:
    """Of one model, so without the first axis. `index` lists the test examples to explain."""
    layers = len(tree.weights)
    branches = _branches_to_picture(layers, data)
    children = tree.has_linear + branches
    tree = tree.prune(branches)
    root = np.zeros(tree.chain.n_outputs)

    def in_a_row(levels: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([_flat(level, depth, children) for depth, level in enumerate(levels)], 1, dtype="float32")

    explained = [tree.explain(data.test.x[example]) for example in index]
    return PicturedTrees(
        children=np.array(children),
        has_linear=np.array(tree.has_linear),
        weights=in_a_row([root, *tree.weights]),
        pictures=_quantised(_flat(tree.pictures, layers, children)),
        extremes=_extremes(tree, children, data),
        index=index,
        label=data.test.y[index],
        predicted=predictions[index],
        examples=data.test.x[index] if data.features else _quantised(data.test.x[index]),
        offsets=tree.offsets,
        activations=np.stack([in_a_row([each.logits - each.offsets, *each.activations]) for each in explained]),
        terms=np.stack([in_a_row([root, *each.terms]) for each in explained]),
        rests=np.stack([in_a_row(each.rests) for each in explained]),
    )


def _examples(predictions: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """The first example of each class, then some mistakes. All models get the same, so that they can be compared."""
    firsts = np.unique(labels, return_index=True)[1][:_MOST_CLASSES_EXPLAINED]
    mistakes = most_mistaken([answers == labels for answers in predictions], firsts)
    return np.concatenate([firsts, mistakes[:_MISTAKES_EXPLAINED]])


def _most_branches(layers: int, data: Dataset, limit: int, most_numbers: int) -> int:
    """As many branches as fit, and at least one."""
    leaves = min(_MOST_LEAVES, most_numbers // (len(data.classes) * data.test.x.shape[1]))
    return max((count for count in range(1, limit + 1) if (1 + count) ** layers <= leaves), default=1)


def _flat(level: np.ndarray, depth: int, children: int) -> np.ndarray:
    """[classes, nodes, ...], with zeros where a narrow bond gave fewer children."""
    padding = [(0, children - size if 0 < axis <= depth else 0) for axis, size in enumerate(level.shape)]
    return np.pad(level, padding).reshape(len(level), children**depth, *level.shape[1 + depth :])


def _extremes(tree: ClassTree, children: int, data: Dataset) -> np.ndarray:
    if data.features:
        return np.zeros(0, np.int8)
    x = data.test.x[:: 1 + len(data.test.x) // _EXTREME_SAMPLE]
    count = max(1, round(_EXTREME_SHARE * len(x)))
    levels = []
    for depth, activations in enumerate(tree.activations(x)[:-1], 1):
        places = activations.argsort(0).argsort(0)
        chosen = np.stack([places < count, places >= len(x) - count], -1)
        levels.append(_quantised(_flat(np.tensordot(chosen.astype(np.float32), x, (0, 0)), depth, children)))
    return np.concatenate(levels, 1)


def _quantised(images: np.ndarray) -> np.ndarray:
    largest = np.abs(images).max(-1, keepdims=True)
    return np.round(_BRIGHTEST * images / np.where(largest > 0, largest, 1)).astype(np.int8)
