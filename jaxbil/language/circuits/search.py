"""Scores that single out circuits, from the weights alone."""

from typing import Any

import numpy as np
import pandas as pd

from jaxbil.tensor.arrays import as_floats, einsum
from jaxbil.tensor.closed_form import frobenius_norm
from jaxbil.tensor.factors import Units
from jaxbil.tensor.interaction import Interaction, read_out
from jaxbil.tensor.spectrum import Spectrum

SCORES = ("strength", "product_score", "and_score")
RANDOM_DECOMPOSED = 16


def scores(form: Interaction, spectrum: Spectrum) -> pd.DataFrame:
    """A row per output. A zero matrix has no scores but its strength.

    `and_score` is the reproduction study's Eq. 9, which peaks at rank one and gives a pure product 0.5.
    `product_score` is 1 only for a product of two orthogonal directions, and 0 at rank one.

    >>> from jaxbil import decompose
    >>> product = Interaction([[1, 0, 0]], [[0, 1, 0]], [[2]])
    >>> scores(product, decompose(product)).round(4)[list(SCORES)].values.tolist()
    [[2.0, 1.0, 0.5]]
    """
    columns = _score_columns(spectrum.values, frobenius_norm(form))
    converged = np.asarray(spectrum.converged).all(1)
    return pd.DataFrame({"feature": np.arange(form.n_outputs), **columns, "converged": converged})


def random_direction_scores(mlp: Interaction, lengths: np.ndarray) -> pd.DataFrame:
    """The `scores` that a search finds by chance, among random directions of the output that have these lengths.

    Decomposing them all would take as long as the search itself. So only the `RANDOM_DECOMPOSED` whose matrices have
    the largest norms get a row, and the strongest are nearly always among those.
    """
    directions = np.random.default_rng(0).standard_normal((len(lengths), mlp.n_outputs), np.float32)
    directions *= (lengths / np.linalg.norm(directions, axis=1))[:, None]
    form = mlp.compose(after=directions)
    norms = np.asarray(frobenius_norm(form))
    largest = np.argsort(-norms, kind="stable")[:RANDOM_DECOMPOSED]

    # For so few matrices, compiling a solver would take longer than NumPy does.
    factors = Units(form).factors(largest)
    values = np.stack([np.linalg.eigvalsh(factors.matrix(row)) for row in range(len(largest))])
    values = np.take_along_axis(values, np.argsort(-np.abs(values)), 1) * factors.scale[:, None]
    return pd.DataFrame(_score_columns(values, norms[largest]))


def _score_columns(values: Any, norms: Any) -> dict[str, np.ndarray]:
    """From each matrix's eigenvalues, in descending magnitude, and its Frobenius norm."""
    first, second = np.asarray(values[:, :2], np.float64).T
    squared_norm = np.asarray(norms, np.float64) ** 2
    squared_norm[squared_norm == 0] = np.nan
    strength = np.abs(first) + np.abs(second)
    # The sign of an eigenvalue at rounding level means nothing.
    opposed = (first * second < 0) & (np.abs(second) > 1e-5 * np.abs(first))
    return {
        "lambda_1": first,
        "lambda_2": second,
        "strength": strength,
        "and_score": opposed * np.abs(first) / np.where(strength > 0, strength, np.nan),
        "product_score": opposed * 2 * np.abs(first * second) / squared_norm,
        "top2_share": (first**2 + second**2) / squared_norm,
    }


def product_terms(form: Interaction, a: Any, b: Any) -> np.ndarray:
    """[outputs]: the coefficient of `s * t` in `form(x + s * a + t * b)`."""
    both = np.stack([as_floats(name, direction, width=form.n_inputs) for name, direction in (("a", a), ("b", b))])
    left, right = (einsum("hi,di->dh", side, both) for side in (form.left, form.right))
    return np.asarray(read_out(form, (left * right[::-1]).sum(0)))


def products(form: Interaction, a: Any, b: Any) -> pd.DataFrame:
    table = pd.DataFrame({"feature": np.arange(form.n_outputs), "product": product_terms(form, a, b)})
    return table.sort_values("product", key=np.abs, ascending=False, kind="stable", ignore_index=True)
