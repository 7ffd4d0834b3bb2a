"""Scores that single out circuits, from the weights alone."""

from typing import Any

import numpy as np
import pandas as pd

from jaxbil.tensor.arrays import as_floats, einsum
from jaxbil.tensor.closed_form import frobenius_norm
from jaxbil.tensor.interaction import Interaction, read_out
from jaxbil.tensor.spectrum import Spectrum

SCORES = ("strength", "product_score", "and_score")


def scores(form: Interaction, spectrum: Spectrum) -> pd.DataFrame:
    """A row per output. A zero matrix has no scores but its strength.

    `and_score` is the study's Eq. 9, which peaks at rank one and gives a pure product 0.5.
    `product_score` is 1 only for a product of two orthogonal directions, and 0 at rank one.

    >>> from jaxbil import decompose
    >>> product = Interaction([[1, 0, 0]], [[0, 1, 0]], [[2]])
    >>> scores(product, decompose(product)).round(4)[list(SCORES)].values.tolist()
    [[2.0, 1.0, 0.5]]
    """
    first, second = np.asarray(spectrum.values[:, :2], np.float64).T
    squared_norm = np.asarray(frobenius_norm(form), np.float64) ** 2
    squared_norm[squared_norm == 0] = np.nan
    strength = np.abs(first) + np.abs(second)
    # The sign of an eigenvalue at rounding level means nothing.
    opposed = (first * second < 0) & (np.abs(second) > 1e-5 * np.abs(first))
    columns = {
        "lambda_1": first,
        "lambda_2": second,
        "strength": strength,
        "and_score": opposed * np.abs(first) / np.where(strength > 0, strength, np.nan),
        "product_score": opposed * 2 * np.abs(first * second) / squared_norm,
        "top2_share": (first**2 + second**2) / squared_norm,
        "converged": np.asarray(spectrum.converged).all(1),
    }
    return pd.DataFrame({"feature": np.arange(form.n_outputs), **columns})


def product_terms(form: Interaction, a: Any, b: Any) -> np.ndarray:
    """[outputs]: the coefficient of `s * t` in `form(x + s * a + t * b)`."""
    both = np.stack([as_floats(name, direction, width=form.n_inputs) for name, direction in (("a", a), ("b", b))])
    left, right = (einsum("hi,di->dh", side, both) for side in (form.left, form.right))
    return np.asarray(read_out(form, (left * right[::-1]).sum(0)))


def products(form: Interaction, a: Any, b: Any) -> pd.DataFrame:
    table = pd.DataFrame({"feature": np.arange(form.n_outputs), "product": product_terms(form, a, b)})
    return table.sort_values("product", key=np.abs, ascending=False, kind="stable", ignore_index=True)
