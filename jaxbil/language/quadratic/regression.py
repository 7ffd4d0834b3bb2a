"""The second step of a fit: the MLP's output regressed on all units' quadratic terms and on its input at once.

The tokens pass once, and leave only sums of products, whose size does not depend on their number.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language.model.parts import Feedforward, part
from jaxbil.language.quadratic.approximation import Affine, Approximation
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.interaction import Interaction

TOKENS = 4096

_BAND_ROWS = 512
# As shares of each regressor's variance. The quadratic's shrinks as the tokens grow, down to what float32 sums allow.
_RIDGE = 2.0
LEAST_RIDGE = 1e-5


# The first step of a fit: each hidden unit alone as a quadratic of its own gate and up projection.
#
# With both centred, a unit is regressed on gate², gate x up, gate, up and 1. Five numbers a unit need few tokens.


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


@part
class Sums:
    """Products of the columns [terms, inputs, 1, outputs], in `bands` of rows that start at the diagonal.

    The bands skip most of the symmetric half, and have no rows for the outputs.
    """

    units: Units
    bands: dict[str, Array]


def unknowns(mlp: Feedforward) -> int:
    """How many numbers are fitted for each output."""
    inputs, hidden, _ = _sizes(mlp)
    return hidden + inputs + 1


def sums_bytes(mlp: Feedforward) -> int:
    return 4 * sum(rows * columns for rows, columns in _band_shapes(mlp).values())


def empty_sums(mlp: Feedforward, units: Units) -> Sums:
    return Sums(units, {name: jnp.zeros(shape, units.square.dtype) for name, shape in _band_shapes(mlp).items()})


def add_tokens(
    sums: Sums, counted: Array, x: Array, y: Array, gate: Array | None = None, up: Array | None = None
) -> Sums:
    """The given `sums` are used up. A quadratic MLP needs no `gate` or `up`, since only its baselines are fitted."""
    return Sums(sums.units, _add(sums.bands, sums.units, counted, x, y, gate, up))


@functools.partial(jax.jit, donate_argnames="bands")
def _add(
    bands: dict[str, Array], units: Units, counted: Array, x: Array, y: Array, gate: Array | None, up: Array | None
) -> dict[str, Array]:
    terms = [] if gate is None else [units.terms(gate, up) - units.term_mean]
    columns = jnp.concatenate([*terms, x - units.input_mean, jnp.ones_like(x[..., :1]), y - units.output_mean], -1)
    columns = jnp.where(counted[..., None], columns, 0).reshape(counted.size, -1).T
    # Each band is built from square tiles. XLA copies every slice, and the tiles share theirs.
    starts = sorted(bands, key=int)
    slices = jnp.split(columns, [int(start) + len(bands[start]) for start in starts])
    added = {}
    for number, start in enumerate(starts):
        tiles = [einsum("it,jt->ij", slices[number], later) for later in slices[number:]]
        added[start] = bands[start] + jnp.concatenate(tiles, axis=1)
    return added


def solve(mlp: Feedforward, sums: Sums, exact: Interaction | None = None) -> Approximation:
    """With the `exact` form of a quadratic MLP, only the baselines are solved for."""
    inputs, hidden, _ = _sizes(mlp)
    units = jax.tree.map(lambda array: np.asarray(array, np.float64), sums.units)
    tokens, means, covariance = _centred(sums)
    regressors = hidden + inputs
    outputs = slice(regressors + 1, None)  # after the column of ones
    linear_only = slice(hidden, regressors)
    input_mean = units.input_mean + means[linear_only]
    output_mean = units.output_mean + means[outputs]
    dtype = sums.units.square.dtype

    weight = ridge(covariance[linear_only, linear_only], covariance[linear_only, outputs], LEAST_RIDGE).T
    linear = Affine(jnp.asarray(weight, dtype), jnp.asarray(output_mean - weight @ input_mean, dtype))
    if exact is not None:
        return Approximation(exact, linear, jnp.asarray(output_mean, dtype))

    gate, up = (0.0 if side is None else np.asarray(side, np.float64) for side in mlp.matrices())
    down = np.asarray(mlp.down.matrix, np.float64)
    # The ridge pulls towards the model's own down projection, which holds on any text, and not towards zero.
    prior = np.hstack([down, down @ (units.gate_slope[:, None] * gate + units.up_slope[:, None] * up)]).T
    strength = max(LEAST_RIDGE, _RIDGE * regressors / tokens)
    weights = ridge(covariance[:, :regressors], covariance[:, outputs], strength, prior)
    out = weights[:hidden].T
    slope = weights[hidden:].T

    # So far the terms are those of x less its rough mean. Multiplied out, they are a form of x itself.
    right = units.square[:, None] * gate + units.product[:, None] * up
    left_shift = gate @ units.input_mean
    right_shift = right @ units.input_mean
    shifted = slope - out @ (right_shift[:, None] * gate + left_shift[:, None] * right)
    constant = output_mean - slope @ input_mean + out @ (left_shift * right_shift - units.term_mean - means[:hidden])
    form = Interaction(*(jnp.asarray(array, dtype) for array in (gate, right, out, shifted, constant)))
    return Approximation(form, linear, jnp.asarray(output_mean, dtype))


def _centred(sums: Sums) -> tuple[float, np.ndarray, np.ndarray]:
    """The number of tokens, every column's mean, and the covariance of the regressors with every column."""
    rows = sum(map(len, sums.bands.values()))
    products = np.empty((rows, sums.bands["0"].shape[1]))
    for name, band in sums.bands.items():
        if not np.isfinite(band).all():
            raise InputError("The MLP's activations hold NaN or infinity, or overflow when squared. Check its weights.")
        start = int(name)
        end = start + len(band)
        products[start:end, start:] = band
        products[end:, start:end] = products[start:end, end:rows].T
    ones = rows - 1
    tokens = products[ones, ones]
    means = products[ones] / tokens
    covariance = products[:ones]
    for row, mean in zip(covariance, means, strict=False):  # in place, since the matrix is large
        row /= tokens
        row -= mean * means
    return tokens, means, covariance


def ridge(
    covariance: np.ndarray, with_outputs: np.ndarray, strength: float, prior: np.ndarray | float = 0.0
) -> np.ndarray:
    """[regressors, outputs], pulled towards `prior`. A regressor that never varies keeps its prior."""
    variances = covariance.diagonal()
    pull = np.where(variances > 0, strength * variances, 1)
    damped = covariance.copy()
    np.fill_diagonal(damped, variances + pull)
    try:
        factor = scipy.linalg.cho_factor(damped.T, overwrite_a=True)  # transposed, it needs no further copy
        return scipy.linalg.cho_solve(factor, with_outputs + pull[:, None] * prior, check_finite=False)
    except scipy.linalg.LinAlgError:  # rounding in the sums outweighs the ridge where regressors are collinear
        if strength > 1:
            raise
        return ridge(covariance, with_outputs, 10 * strength, prior)


def _sizes(mlp: Feedforward) -> tuple[int, int, int]:
    """The inputs, the units whose terms are fitted, and the outputs."""
    outputs, hidden = mlp.down.weight.shape[:: -1 if mlp.down.transposed else 1]
    first = mlp.inputs[0]
    return first.weight.shape[0 if first.transposed else 1], 0 if mlp.is_quadratic else hidden, outputs


def _band_shapes(mlp: Feedforward) -> dict[str, tuple[int, int]]:
    """By each band's first row."""
    rows = unknowns(mlp)
    columns = rows + _sizes(mlp)[2]
    edges = np.linspace(0, rows, min(8, max(1, rows // _BAND_ROWS)) + 1).astype(int).tolist()
    return {str(start): (end - start, columns - start) for start, end in itertools.pairwise(edges)}
