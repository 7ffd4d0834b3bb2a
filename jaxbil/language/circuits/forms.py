"""A form restricted to the inputs that its norm can produce."""

import jax.numpy as jnp
import numpy as np

from jaxbil.language.model.parts import Norm
from jaxbil.tensor.interaction import Interaction

_TINY_GAIN = 1e-30


def within_reach(form: Interaction, norm: Norm) -> Interaction:
    """The same function of the norm's outputs, without the direction in which a LayerNorm's output never moves.

    The weights along that direction change nothing in the model, but would change the eigenpairs.
    """
    if norm.kind != "layer":
        return form
    gain = np.asarray(norm.gained(jnp.ones(form.n_inputs)), np.float64)
    normal = 1 / np.where(gain == 0, _TINY_GAIN, gain)
    normal /= np.linalg.norm(normal)
    bias = np.asarray(norm.affine(jnp.zeros(form.n_inputs)), np.float64)
    fixed = normal * (normal @ bias)  # every input's part along that direction

    left, right, out = (np.asarray(factor, np.float64) for factor in (form.left, form.right, form.out))
    linear = out @ ((left @ fixed)[:, None] * right + (right @ fixed)[:, None] * left)
    if form.linear is not None:
        linear += np.asarray(form.linear)

    def without_normal(rows: np.ndarray) -> np.ndarray:
        return (rows - np.outer(rows @ normal, normal)).astype(form.left.dtype)

    return Interaction(without_normal(left), without_normal(right), form.out, without_normal(linear), form(fixed))
