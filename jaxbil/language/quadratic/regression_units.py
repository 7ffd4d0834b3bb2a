"""The first step of a fit: each hidden unit alone as a quadratic of its own gate and up projection.

With both centred, a unit is regressed on gate², gate x up, gate, up and 1. Five numbers a unit need few tokens.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.language.model.parts import Feedforward, part

TOKENS = 4096


@part
class Units:
    """Each unit is near `g * (square * g + product * u) + gate_slope * g + up_slope * u`, plus a constant.

    Here g and u are the gate and the up projection, less their means. Without an up projection, u is 0.
    The other means are rough. They only keep the next step's float32 sums small.
    """

    square: Array
    product: Array
    gate_slope: Array
    up_slope: Array
    gate_mean: Array
    up_mean: Array
    term_mean: Array
    input_mean: Array
    output_mean: Array

    def terms(self, gate: Array, up: Array | None) -> Array:
        """[..., hidden]: the quadratic terms."""
        gate = gate - self.gate_mean
        right = self.square * gate
        return gate * (right if up is None else right + self.product * (up - self.up_mean))


def fit_units(mlp: Feedforward, x: np.ndarray) -> Units:
    """`x` is [tokens, inputs]."""
    moments = jax.tree.map(lambda array: np.asarray(array, np.float64), _moments(mlp, x))
    covariance = moments["covariance"]
    # A pseudo-inverse, since a unit may be dead, or have no up projection.
    inverse = np.linalg.pinv(covariance[:, :4, :4], rtol=1e-5, hermitian=True)
    standard = np.einsum("hij,hj->ih", inverse, covariance[:, :4, 4])
    gate_size, up_size = moments["sizes"]
    square, product, gate_slope, up_slope = standard / [gate_size**2, gate_size * up_size, gate_size, up_size]
    arrays = {
        "square": square,
        "product": product,
        "gate_slope": gate_slope,
        "up_slope": up_slope,
        "term_mean": np.sum(standard[:2] * moments["column_means"][:2], 0),
        **moments["means"],
    }
    return Units(**{name: jnp.asarray(array, x.dtype) for name, array in arrays.items()})


@jax.jit
def _moments(mlp: Feedforward, x: Array) -> dict:
    """Per unit, the covariance of the four regressors, in standard units, and the unit's true value."""
    gate, up = mlp.preactivations(x)
    hidden = mlp.hidden(gate, up)
    up = jnp.zeros_like(gate) if up is None else up
    sizes = [jnp.where(side.std(0) > 0, side.std(0), 1) for side in (gate, up)]
    g = (gate - gate.mean(0)) / sizes[0]
    u = (up - up.mean(0)) / sizes[1]
    columns = [g * g, g * u, g, u, hidden]
    centred = [column - column.mean(0) for column in columns]
    covariance = jnp.array([[(first * second).mean(0) for second in centred] for first in centred[:4]])
    return {
        "covariance": covariance.transpose(2, 0, 1),
        "column_means": jnp.array([column.mean(0) for column in columns]),
        "sizes": sizes,
        "means": {
            "gate_mean": gate.mean(0),
            "up_mean": up.mean(0),
            "input_mean": x.mean(0),
            "output_mean": mlp.down(hidden.mean(0)),
        },
    }
