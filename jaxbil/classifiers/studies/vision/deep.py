"""How large a class tree to measure and to show, and a tree as the arrays of the page."""

from collections.abc import Sequence

import numpy as np

from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.studies.vision.deep_record import ShownTrees
from jaxbil.tensor.chains.class_tree import ClassTree

_MOST_BRANCHES_MEASURED = 12
_MOST_BRANCHES_SHOWN = 5
_MOST_LEAVES = 1024  # of a class
# In all the pictures of one model.
_NUMBERS_MEASURED = 8_000_000
_NUMBERS_SHOWN = 2_100_000
_END_SHARE = 0.02  # of the test images, at either end of a node
_END_SAMPLE = 2500
_MOST_CLASSES_EXPLAINED = 10
_MISTAKES_EXPLAINED = 3
_FULL = 127


def branches_to_measure(layers: int, data: Dataset) -> int:
    """The eigenvectors under each node, or 0 if even one would make too large a tree."""
    return _fitting(layers, data, _MOST_BRANCHES_MEASURED, _NUMBERS_MEASURED) if 2**layers <= _MOST_LEAVES else 0


def shown_tree(tree: ClassTree, predictions: np.ndarray, data: Dataset) -> ShownTrees:
    """Of one model, so without the first axis."""
    layers = len(tree.weights)
    branches = _fitting(layers, data, _MOST_BRANCHES_SHOWN, _NUMBERS_SHOWN)
    children = tree.has_linear + branches
    tree = tree.prune(branches)
    root = np.zeros(tree.chain.n_outputs)

    def in_a_row(levels: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([_flat(level, depth, children) for depth, level in enumerate(levels)], 1, dtype="float32")

    index = _examples(predictions, data.test.y)
    explained = [tree.explain(data.test.x[example]) for example in index]
    return ShownTrees(
        children=np.array(children),
        has_linear=np.array(tree.has_linear),
        weights=in_a_row([root, *tree.weights]),
        pictures=_quantised(_flat(tree.pictures, layers, children)),
        ends=_ends(tree, children, data),
        index=index,
        label=data.test.y[index],
        predicted=predictions[index],
        examples=data.test.x[index] if data.features else _quantised(data.test.x[index]),
        offsets=tree.offsets,
        activations=np.stack([in_a_row([each.logits - each.offsets, *each.activations]) for each in explained]),
        terms=np.stack([in_a_row([root, *each.terms]) for each in explained]),
        rests=np.stack([in_a_row(each.rests) for each in explained]),
    )


def _examples(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The first example of each class, then the model's first other mistakes. All models get equally many."""
    firsts = np.unique(labels, return_index=True)[1][:_MOST_CLASSES_EXPLAINED]
    others = np.delete(np.arange(len(labels)), firsts)
    mistakes_first = others[np.argsort(predictions[others] == labels[others], kind="stable")]
    return np.concatenate([firsts, mistakes_first[:_MISTAKES_EXPLAINED]])


def _fitting(layers: int, data: Dataset, most_branches: int, most_numbers: int) -> int:
    """As many branches as fit, and at least one."""
    leaves = min(_MOST_LEAVES, most_numbers // (len(data.classes) * data.test.x.shape[1]))
    return max((count for count in range(1, most_branches + 1) if (1 + count) ** layers <= leaves), default=1)


def _flat(level: np.ndarray, depth: int, children: int) -> np.ndarray:
    """[classes, nodes, ...], with zeros where a narrow bond gave fewer children."""
    padding = [(0, children - size if 0 < axis <= depth else 0) for axis, size in enumerate(level.shape)]
    return np.pad(level, padding).reshape(len(level), children**depth, *level.shape[1 + depth :])


def _ends(tree: ClassTree, children: int, data: Dataset) -> np.ndarray:
    if data.features:
        return np.zeros(0, np.int8)
    x = data.test.x[:: 1 + len(data.test.x) // _END_SAMPLE]
    count = max(1, round(_END_SHARE * len(x)))
    levels = []
    for depth, activations in enumerate(tree.activations(x)[:-1], 1):
        places = activations.argsort(0).argsort(0)
        chosen = np.stack([places < count, places >= len(x) - count], -1)
        levels.append(_quantised(_flat(np.tensordot(chosen.astype(np.float32), x, (0, 0)), depth, children)))
    return np.concatenate(levels, 1)


def _quantised(images: np.ndarray) -> np.ndarray:
    largest = np.abs(images).max(-1, keepdims=True)
    return np.round(_FULL * images / np.where(largest > 0, largest, 1)).astype(np.int8)
