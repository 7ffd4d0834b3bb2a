"""A chain in float64, with every bond measured from its value at the mean input.

A layer is then `slope @ u + out @ ((left @ u) * (right @ u))`, with no constant. So the constant coordinate that
carries the biases through the tree is never stored, and never has to be subtracted from a Gram matrix.
"""

import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_floats, as_python
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.interaction import Interaction

_ROUNDING = 1e-4  # of a covariance, far above that of a sum in float32


class Layer(NamedTuple):
    """`slope` is the Jacobian at the centre, or None where that is zero."""

    left: np.ndarray
    right: np.ndarray
    out: np.ndarray
    slope: np.ndarray | None


class Inputs(NamedTuple):
    """The distribution of the inputs. None stands for a mean of zero, and a number for a multiple of the identity."""

    mean: np.ndarray | None
    covariance: np.ndarray | float


class Centred:
    """Layers are widened one at a time, on request, since a wide one takes much memory in float64.

    Attributes:
        centres: each bond's value at the mean input.
        output: the chain's output there.
        is_affine: whether the tree has a constant coordinate.
    """

    def __init__(self, chain: Chain, inputs: Inputs, name: str = "chain") -> None:
        require_finite(chain, name)
        self.chain = chain
        self.inputs = inputs
        self.embed = _wide(chain.embed)
        self.head = _wide(chain.head)
        terms = [inputs.mean, chain.embed_bias, chain.head_bias, *((f.linear, f.constant) for f in chain.layers)]
        self.is_affine = bool(jax.tree.leaves(terms))

        start = np.zeros(len(self.embed)) if inputs.mean is None else self.embed @ inputs.mean
        self.centres = [_plus(start, chain.embed_bias)]
        for form in chain.layers:
            self.centres.append(_value(form, self.centres[-1]))
        self.output = _plus(self.head @ self.centres[-1], chain.head_bias)

    def layer(self, place: int) -> Layer:
        form = self.chain.layers[place]
        centre = self.centres[place]
        left, right, out = map(_wide, (form.left, form.right, form.out))
        slope = None if form.linear is None else _wide(form.linear)
        if centre.any():
            slope = _plus(out @ ((right @ centre)[:, None] * left + (left @ centre)[:, None] * right), slope)
        return Layer(left, right, out, slope)

    def embedded_gram(self, other: "Centred") -> np.ndarray:
        """The covariance between the first bonds of the two chains."""
        if np.ndim(self.inputs.covariance) == 0:
            return self.inputs.covariance * (self.embed @ other.embed.T)
        return self.embed @ self.inputs.covariance @ other.embed.T


def as_distribution(width: int, mean: Any, covariance: Any) -> Inputs:
    """The covariance may be singular, as that of images with a blank border is."""
    if mean is not None:
        mean = _checked("mean", mean, inputs=width)
    if covariance is None:
        return Inputs(mean, 1.0)
    if isinstance(variance := as_python(covariance), numbers.Real):
        if not 0 < float(variance) < np.inf:
            raise InputError(f"As one number, covariance is every input's variance, above zero; got {covariance!r}.")
        return Inputs(mean, float(variance))
    covariance = _checked("covariance", covariance, rows=width, columns=width)
    # Judged with a unit diagonal, so that the inputs' units do not matter.
    sizes = np.sqrt(np.abs(np.diag(covariance)))
    sizes[sizes == 0] = 1
    unit = covariance / np.outer(sizes, sizes)
    values = np.linalg.eigvalsh(unit)
    if np.abs(unit - unit.T).max() > _ROUNDING or values[0] < -_ROUNDING * values[-1]:
        raise InputError(
            "covariance must be symmetric, with no negative eigenvalue. For rows of inputs x, pass np.cov(x.T)."
        )
    return Inputs(mean, (covariance + covariance.T) / 2)


def _checked(name: str, value: Any, **axes: int) -> np.ndarray:
    as_floats(name, value, **axes)
    array = _wide(value)  # from the value itself, which may hold more digits than JAX keeps
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity. Is it taken over no inputs, or over missing values?")
    return array


def require_finite(chain: Chain, name: str) -> None:
    for path, leaf in jax.tree_util.tree_leaves_with_path(chain):
        if isinstance(leaf, jax.core.Tracer):
            raise InputError(f"{name} is being traced. Call this outside jit, vmap and grad.")
        if not np.isfinite(np.asarray(leaf)).all():
            raise InputError(f"{name}{jax.tree_util.keystr(path)} holds NaN or infinity. Did its training diverge?")


def _value(form: Interaction, x: np.ndarray) -> np.ndarray:
    if not x.any():
        return _plus(np.zeros(form.n_outputs), form.constant)
    value = _wide(form.out) @ ((_wide(form.left) @ x) * (_wide(form.right) @ x))
    return _plus(value if form.linear is None else value + _wide(form.linear) @ x, form.constant)


def _plus(array: np.ndarray, term: Any) -> np.ndarray:
    return array if term is None else array + _wide(term)


def _wide(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float64)
