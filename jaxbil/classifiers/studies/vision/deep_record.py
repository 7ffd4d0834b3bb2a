"""The numbers behind the page on deep classifiers. docs/runs.md gives their shapes."""

import dataclasses

import numpy as np

from jaxbil.classifiers.analyses.narrowing import Narrowing
from jaxbil.classifiers.analyses.over_training import TrainingSpectra

HEADLINE_SHARE = 0.3  # of each bond's dimensions, at which the run's table gives the accuracy


@dataclasses.dataclass(frozen=True)
class ShownTrees:
    """Class trees with their nodes in one row: the class is node 0, and the children of n start at `n * children + 1`.

    Each array starts with an axis for the shown models. Images are whole numbers up to 127, each on its own scale.

    Attributes:
        children: how many each node has, of which the first is its linear part if `has_linear`.
        weights: [classes, nodes]. A node that the tree lacks has zero.
        pictures: [classes, leaves, inputs].
        ends: [classes, inner nodes, 2, inputs], the mean test images at a node's lowest and highest values.
        index, label, predicted, examples: of the test examples that are explained. A table's rows stay floats.
        offsets, activations, terms, rests: as in `TreeExplanation`. The last three are [examples, classes, nodes].
    """

    children: np.ndarray
    has_linear: np.ndarray
    weights: np.ndarray
    pictures: np.ndarray
    ends: np.ndarray
    index: np.ndarray
    label: np.ndarray
    predicted: np.ndarray
    examples: np.ndarray
    offsets: np.ndarray
    activations: np.ndarray
    terms: np.ndarray
    rests: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepRecord:
    """`history`, `spectra`, `narrowing`, `tree_sizes` and `tree_accuracy` have a row per model, NaN if it diverged.

    Attributes:
        spectra: [models, bonds, widest], without the constant coordinate.
        shares: of each bond's dimensions, for the columns of `narrowing`.
        tree_sizes, tree_accuracy: with 0, 1, 2, ... eigenvectors under each node. With 0, only a linear part is left.
        shown: the models that `trees` holds.
        over_training: for a run that kept weights.
    """

    history: dict[str, np.ndarray]
    spectra: np.ndarray
    shares: np.ndarray
    narrowing: Narrowing
    tree_sizes: np.ndarray
    tree_accuracy: np.ndarray
    shown: np.ndarray
    trees: ShownTrees | None = None
    over_training: TrainingSpectra | None = None
