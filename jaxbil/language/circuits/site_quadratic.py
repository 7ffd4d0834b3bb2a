"""One output as an explicit quadratic function of the MLP's input."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbil.language.circuits.site import Site
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.interaction import readout_of, symmetric_matrices


class Quadratic(NamedTuple):
    """On a token with that `scale`, the output is `scale * (x @ matrix @ x + linear @ x + constant) + offset`."""

    matrix: np.ndarray
    linear: np.ndarray
    constant: float
    offset: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Before the scale and the offset."""
        return np.sum((x @ self.matrix + self.linear) * x, -1) + self.constant

    def gradient(self, x: np.ndarray) -> np.ndarray:
        return 2 * x @ self.matrix + self.linear

    def tangent(self, centre: np.ndarray, x: np.ndarray) -> np.ndarray:
        """With z = x - centre, the function is this plus `z @ matrix @ z`."""
        slope = self.gradient(centre)
        return x @ slope + (self(centre) - centre @ slope)

    def output(self, unscaled: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return scale * unscaled + self.offset


def quadratics(site: Site) -> Callable[[int], Quadratic]:
    """A function from an output's number to its `Quadratic`."""
    form = site.form
    columns = form.left.T
    readout = readout_of(form)
    rows = np.asarray(form.out if readout is None else readout.after)
    linear = np.zeros((form.n_outputs, form.n_inputs), rows.dtype) if form.linear is None else np.asarray(form.linear)
    zeros = np.zeros(form.n_outputs)
    constant = zeros if form.constant is None else np.asarray(form.constant)
    offset = np.asarray(site.outputs.offset) if site.is_scaled else zeros  # or else the constant holds it

    def quadratic(feature: int) -> Quadratic:
        row = rows[feature, None]
        out = row if readout is None else einsum("oi,ih->oh", row, readout.inner)
        matrix = np.asarray(symmetric_matrices(columns, form.right, out))[0]
        return Quadratic(matrix, linear[feature], float(constant[feature]), float(offset[feature]))

    return quadratic
