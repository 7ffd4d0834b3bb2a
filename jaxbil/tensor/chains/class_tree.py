"""Each output of a deep net, read from the top down as a tree of eigenvectors."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.errors import InputError
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.arrays import as_count, as_floats, as_inputs, as_labels, einsum
from jaxbil.tensor.chains.centred import Centred, Layer, at_unit_size
from jaxbil.tensor.chains.chain import Chain, as_chain
from jaxbil.tensor.chains.passes import bases, threads_for, whitened_layers
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction

_NUMBERS_AT_ONCE = 2**22
_MOST_LEVELS = 30  # each is an axis of its arrays


class TreeExplanation(NamedTuple):
    """One input's way through the trees. The lists have an entry for each level, from the top, shaped as its weights.

    A node's activation is the sum of its children's terms and of its rest. So is a logit, with `offsets` added.

    Attributes:
        logits: the chain's own, [outputs].
        offsets: the logits at the mean input.
        activations: each node's exact value in the chain.
        terms: what each node adds to its parent: its weight times its activation, which is squared in an eigenvector.
        rests: what the eigenvectors that the tree leaves out add to each parent. So these have one axis fewer.
    """

    logits: np.ndarray
    offsets: np.ndarray
    activations: list[np.ndarray]
    terms: list[np.ndarray]
    rests: list[np.ndarray]

    def __repr__(self) -> str:
        return f"TreeExplanation(outputs={len(self.logits)}, levels={len(self.terms)})"

    def path(self, output: int) -> tuple[int, ...]:
        """From that output down to a picture, through the child with the largest |term| at each level."""
        if output not in range(len(self.logits)):
            raise InputError(f"Choose an output from 0 to {len(self.logits) - 1}; got {output!r}.")
        path: tuple[int, ...] = (int(output),)
        for terms in self.terms:
            path += (int(np.abs(terms[path]).argmax()),)
        return path


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClassTree:
    """For each output, its eigenvectors in the last layer, theirs in the layer below, and so on down to the input.

    A node is a direction of a bond, and is zero at the mean input. Its value is about the sum over its children of
    `weight * child ** 2`. If `has_linear`, its child 0 is instead its linear part, and adds `weight * child`.
    The path `(output, i, j, ...)` addresses a node: `weights[1][3, 0, 2]` is that of child 2 of child 0 of output 3.

    Attributes:
        weights: for each level from the top, [outputs, children, ..., children]. An eigenvector's is its eigenvalue.
        readers: for each level, the rows that read its nodes from the bond below their layer. The last level's read
            the input itself, and are the `pictures`.
        has_linear: whether the chain has a bias or a residual path, or a mean was given.
        chain, mean: what it was made from.
        offsets: the outputs at the mean input.
    """

    weights: list[np.ndarray]
    readers: list[np.ndarray]
    has_linear: bool
    chain: Chain
    mean: np.ndarray
    offsets: np.ndarray

    @property
    def pictures(self) -> np.ndarray:
        """The leaves, [outputs, children, ..., children, inputs]."""
        return self.readers[-1]

    @property
    def size(self) -> int:
        """How many pictures each output has."""
        return math.prod(self.weights[-1].shape[1:])

    def __repr__(self) -> str:
        outputs, *children = self.weights[-1].shape
        return f"ClassTree(outputs={outputs}, children={tuple(children)}, inputs={self.chain.n_inputs})"

    def __call__(self, x: Any) -> np.ndarray:
        """The outputs as the tree alone computes them, from its pictures up. With every branch, this is `chain(x)`."""
        x = np.asarray(as_inputs(x, self.chain.n_inputs))
        outputs = np.concatenate([self._from_leaves(leaves) for leaves in self._leaves(x.reshape(-1, x.shape[-1]))])
        return outputs.reshape(*x.shape[:-1], self.chain.n_outputs)

    def accuracies(self, x: Any, y: Any) -> pd.DataFrame:
        """The `accuracy` on `x`, `y` for each number of `branches` up to the tree's, with the `size` of that tree."""
        x = np.asarray(as_floats("x", x, examples=None, inputs=self.chain.n_inputs))
        y = as_labels(y, len(x), self.chain.n_outputs)
        branches = 1 + np.arange(max(self.weights[-1].shape[1:])) - self.has_linear
        trees = [self.prune(count) for count in branches]
        parts = [[tree._from_leaves(leaves).argmax(-1) for tree in trees] for leaves in self._leaves(x)]
        accuracy = np.mean(np.hstack(parts) == y, axis=1)
        return pd.DataFrame({"branches": branches, "size": [tree.size for tree in trees], "accuracy": accuracy})

    def prune(self, branches: int) -> "ClassTree":
        """The tree with at most that many eigenvectors under each node. With 0, the linear path alone is left."""
        children = self.has_linear + (0 if self.has_linear and branches == 0 else as_count("branches", branches))

        def pruned(levels: list[np.ndarray]) -> list[np.ndarray]:
            return [array[(slice(None), *[slice(children)] * depth)] for depth, array in enumerate(levels, 1)]

        return dataclasses.replace(self, weights=pruned(self.weights), readers=pruned(self.readers))

    def explain(self, x: Any) -> TreeExplanation:
        """How the single input `x` moves each node, and through it each output."""
        x = as_floats("x", x, inputs=self.chain.n_inputs)
        if not np.isfinite(x).all():
            raise InputError("x holds NaN or infinity. Fill in its missing values.")
        logits = np.asarray(self.chain(x), np.float64)
        activations = [values[0] for values in self.activations(x[None])]
        terms = [self._terms(*level) for level in zip(self.weights, activations, strict=True)]
        parents = [logits - self.offsets, *activations[:-1]]
        rests = [parent - its_terms.sum(-1) for parent, its_terms in zip(parents, terms, strict=True)]
        return TreeExplanation(logits, self.offsets, activations, terms, rests)

    def activations(self, x: Any) -> list[np.ndarray]:
        """For each level, the exact value of each node on the rows of `x`: [examples, outputs, children, ...]."""
        rows = np.vstack([self.mean, as_floats("x", x, examples=None, inputs=self.chain.n_inputs)])
        # The first layer's nodes read the input, in place of its embedding.
        bonds = [rows, *(np.asarray(bond, np.float64) for bond in self.chain.activations(rows)[1:-1])]
        levels = zip(self.readers, reversed(bonds), strict=True)
        return [np.tensordot(bond[1:] - bond[0], readers, (1, -1)) for readers, bond in levels]

    def _leaves(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The leaves' values, for some rows at a time."""
        pictures = as_floats("pictures", self.pictures)
        at_once = max(1, _NUMBERS_AT_ONCE // self.weights[-1].size)
        for start in range(0, len(rows) or 1, at_once):
            yield np.asarray(einsum("ni,...i->n...", rows[start : start + at_once] - self.mean, pictures))

    def _from_leaves(self, values: np.ndarray) -> np.ndarray:
        """The values may be those of a larger tree, from which this one was pruned."""
        values = values[(slice(None), *map(slice, self.weights[-1].shape))]
        for weights in reversed(self.weights):
            values = self._terms(weights, values).sum(-1)
        return values + self.offsets

    def _terms(self, weights: np.ndarray, activations: np.ndarray) -> np.ndarray:
        terms = weights * activations
        terms[..., self.has_linear :] *= activations[..., self.has_linear :]
        return terms


def class_tree(chain: Chain, branches: int = 4, *, mean: Any = None, covariance: Any = None) -> ClassTree:
    """Decompose each output in the last layer, and each of its `branches` leading eigenvectors in the layer below.

    Each bond is taken in coordinates in which the tree below it is orthonormal. So the result does not depend on
    the net's own coordinates. `mean` and `covariance` are as for `bond_spectra`.

    >>> square = Interaction([[1]], [[1]], [[1]])
    >>> tree = class_tree(Chain([[0.6, 0.8]], [square, square], [[1]]))
    >>> tree.pictures.round(3).tolist()
    [[[[0.6, 0.8]]]]
    """
    chain = as_chain(chain, "chain")
    branches = as_count("branches", branches)
    if len(chain.layers) > _MOST_LEVELS:
        raise InputError(f"A class tree has at most {_MOST_LEVELS} layers; got {len(chain.layers)}. Use bond_spectra.")
    with threads_for(chain):
        return _from_the_top(chain, at_unit_size(chain, mean, covariance), branches)


def _from_the_top(chain: Chain, centred: Centred, branches: int) -> ClassTree:
    found = bases(centred)
    if not all(len(basis.pivots) for basis in found):
        raise InputError("No input moves the chain's outputs, so they have no tree. Is one of its layers zero?")
    children = [centred.is_affine + min(branches, len(basis.pivots)) for basis in found[:-1]]
    leaves = chain.n_outputs * math.prod(children)
    require_memory(
        8 * leaves * (chain.n_inputs + 3 * chain.widths[0]), f"A tree of {leaves:,} pictures", "Lower branches."
    )

    weights = []
    readers = []
    directions = centred.head @ found[-1].root
    for layer, below in zip(whitened_layers(centred, found), reversed(found[:-1]), strict=True):
        parents = directions.reshape(-1, directions.shape[-1])
        values, vectors = _children(layer, parents, min(branches, len(below.pivots)), centred.is_affine)
        shape = (*directions.shape[:-1], values.shape[1])
        weights.append(values.reshape(shape))
        readers.append(below.reader(vectors.reshape(-1, vectors.shape[-1])).reshape(*shape, -1))
        directions = vectors.reshape(*shape, -1)
    readers[-1] = readers[-1] @ centred.embed
    origin = np.zeros(chain.n_inputs) if centred.inputs.mean is None else centred.inputs.mean
    return ClassTree(weights, readers, centred.is_affine, chain, np.asarray(origin), centred.output)


def _children(layer: Layer, parents: np.ndarray, count: int, has_linear: bool) -> tuple[np.ndarray, np.ndarray]:
    """The weights [parents, children] and unit directions of each parent's children."""
    # Scaled in float64, since whitened factors may lie outside the range of the solver's float32.
    left_lengths, left = _lengths_and_units(layer.left)
    right_lengths, right = _lengths_and_units(layer.right)
    sizes, out = _lengths_and_units(parents @ layer.out * left_lengths * right_lengths)
    spectrum = decompose(Interaction(left, right, out), count, progress=False)
    values = np.asarray(spectrum.values) * sizes[:, None]
    vectors = np.asarray(spectrum.vectors, np.float64)
    if not has_linear:
        return values, vectors
    slopes = np.zeros_like(vectors[:, 0]) if layer.slope is None else parents @ layer.slope
    lengths, directions = _lengths_and_units(slopes)
    return np.column_stack([lengths, values]), np.concatenate([directions[:, None], vectors], axis=1)


def _lengths_and_units(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(rows, axis=1)
    return lengths, rows / np.where(lengths > 0, lengths, 1)[:, None]
