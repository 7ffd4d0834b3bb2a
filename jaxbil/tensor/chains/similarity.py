"""The similarity of two whole models, from their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxbil.errors import InputError, NotQuadraticError
from jaxbil.tensor.chains.centred import Centred, Layer, at_unit_size
from jaxbil.tensor.chains.chain import as_chain
from jaxbil.tensor.chains.passes import hidden_gram, next_gram, reading, require_in_range, threads_for

T = TypeVar("T")


def function_similarity(a: Any, b: Any, *, mean: Any = None, covariance: Any = None) -> float:
    """The cosine `E[a(x) @ b(x)] / sqrt(E|a(x)|² E|b(x)|²)` of two models of one layer, for Gaussian x.

    It is exact, counts biases and residual paths, and is NaN if a model is zero. Each model is an `Interaction`,
    a `Chain` or a bilinear model. `mean` and `covariance` are as for `bond_spectra`.

    >>> from jaxbil import Interaction
    >>> first, second = Interaction([[1, 0]], [[1, 0]], [[1]]), Interaction([[0, 1]], [[0, 1]], [[1]])
    >>> round(function_similarity(first, second), 3)  # E[x² y²] / E[x⁴]
    0.333
    """
    first, second = _centred_pair(a, b, mean, covariance)
    for name, model in (("The first model", first), ("The second model", second)):
        if (depth := len(model.chain.layers)) > 1:
            raise NotQuadraticError(
                f"{name} has {depth} layers, and the similarity of functions is exact only for one. "
                "Use tree_similarity."
            )
    with threads_for(first.chain, second.chain):
        return _cosine_by(expected_product, OneLayer.of(first), OneLayer.of(second))


def tree_similarity(a: Any, b: Any, *, mean: Any = None, covariance: Any = None) -> float:
    """The cosine of the trees of two chains, or models, of equal depth and any widths. It is NaN if a tree is zero.

    At 1, the two compute the same function up to a factor. Beyond one layer the reverse does not hold, since
    different trees can give one polynomial. `mean` and `covariance` are as for `bond_spectra`.
    """
    first, second = _centred_pair(a, b, mean, covariance)
    depths = [len(model.chain.layers) for model in (first, second)]
    if depths[0] != depths[1]:
        raise InputError(
            f"Trees compare only at equal depth; got {depths[0]} and {depths[1]} layers. "
            "Compare such models by their outputs on data."
        )
    with threads_for(first.chain, second.chain):
        return _cosine_by(tree_product, first, second)


def _centred_pair(a: Any, b: Any, mean: Any, covariance: Any) -> tuple[Centred, Centred]:
    a = as_chain(a, "a")
    b = as_chain(b, "b")
    if (a.n_inputs, a.n_outputs) != (b.n_inputs, b.n_outputs):
        raise InputError(
            f"Similarity needs models with the same inputs and outputs; a maps {a.n_inputs} to {a.n_outputs}, "
            f"and b {b.n_inputs} to {b.n_outputs}. Compare them in the input basis."
        )
    with threads_for(a, b):
        first = at_unit_size(a, mean, covariance, "a", constant=True)
        return first, at_unit_size(b, mean, covariance, "b", constant=True)


@np.errstate(over="ignore", invalid="ignore")  # `cosine` reports it
def tree_product(a: Centred, b: Centred) -> float:
    gram = a.embedded_gram(b)
    for place in range(len(a.chain.layers)):
        gram = next_gram(reading(a.layer(place), gram), b.layer(place))
    return a.output @ b.output + np.sum((a.head @ gram) * b.head)


class OneLayer(NamedTuple):
    """A model's `layer` with the head folded in, and its expected output. They serve every product that it is in."""

    model: Centred
    layer: Layer
    mean: np.ndarray

    @classmethod
    def of(cls, model: Centred) -> "OneLayer":
        layer = model.layer(0)
        slope = None if layer.slope is None else model.head @ layer.slope
        layer = layer._replace(out=model.head @ layer.out, slope=slope)
        traces = np.sum((layer.left @ model.embedded_gram(model)) * layer.right, 1)
        return cls(model, layer, model.output + layer.out @ traces)


def expected_product(a: OneLayer, b: OneLayer) -> float:
    """`E[a(x) @ b(x)]`, by Isserlis' theorem: the means' product, and the covariances of like parts."""
    first, second = reading(a.layer, a.model.embedded_gram(b.model)), b.layer
    linear = 0 if first.slope is None or second.slope is None else np.sum(first.slope * second.slope)
    quadratic = 2 * np.sum(hidden_gram(first, second) * (first.out.T @ second.out))
    return a.mean @ b.mean + linear + quadratic


def _cosine_by(product: Callable[[T, T], float], a: T, b: T) -> float:
    return cosine(*(product(*pair) for pair in ((a, b), (a, a), (b, b))))


def cosine(product: float, first_square: float, second_square: float) -> float:
    require_in_range(np.array([product, first_square, second_square]))
    if min(first_square, second_square) <= 0:
        return float("nan")
    return float(np.clip(product / np.sqrt(first_square) / np.sqrt(second_square), -1, 1))
