"""The ReLU net that learns Boolean formulas, and one of its outputs as a plain NumPy function."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from flax import nnx
from jax import Array

from jaxbil.boolean.parsing import MOST_VARIABLES
from jaxbil.errors import InputError, suggest
from jaxbil.tensor.arrays import as_floats, as_inputs, einsum

_EMBEDDINGS = ("identity", "hadamard", "random")


class BooleanNet(nnx.Module):
    """`w2 @ relu(w1 @ embedding @ x + b1) + b2`. An output is true where its logit is above zero.

    >>> both = BooleanNet.from_weights([[1, 1]], [-1], [[2]], b2=[-1])
    >>> both([[1, 1], [1, 0]]).tolist()
    [[1.0], [-1.0]]
    """

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.params = nnx.Dict({name: nnx.Param(jnp.asarray(array)) for name, array in weights.items()})

    @classmethod
    def from_weights(
        cls, w1: Any, b1: Any, w2: Any, b2: Any = None, *, embedding: Any = None, middle: tuple[Any, Any] | None = None
    ) -> "BooleanNet":
        """From arrays in PyTorch's [out, in] orientation. `middle` is the weight and bias of a second hidden layer."""
        weights = {"w1": as_floats("w1", w1, hidden=None, inputs=None)}
        hidden, inputs = weights["w1"].shape
        weights["b1"] = as_floats("b1", np.zeros(hidden) if b1 is None else b1, hidden=hidden)
        if embedding is not None:
            weights["embedding"] = as_floats("embedding", embedding, width=inputs, inputs=None)
        if middle is not None:
            weights["w_middle"] = as_floats("middle's weight", middle[0], next=None, hidden=hidden)
            hidden = len(weights["w_middle"])
            weights["b_middle"] = as_floats("middle's bias", middle[1], hidden=hidden)
        w2 = as_floats("w2", w2)
        weights["w2"] = as_floats("w2", w2[None] if w2.ndim == 1 else w2, outputs=None, hidden=hidden)
        if b2 is not None:
            weights["b2"] = as_floats("b2", as_floats("b2", b2).reshape(-1), outputs=len(weights["w2"]))
        return cls(weights)

    def weights(self) -> dict[str, Array]:
        return {name: param.get_value() for name, param in self.params.items()}

    def disentangled(self) -> Array:
        """`w1 @ embedding`, [hidden, inputs]: the first layer over the variables themselves."""
        weights = self.weights()
        return einsum("hw,wi->hi", weights["w1"], weights["embedding"]) if "embedding" in weights else weights["w1"]

    def __call__(self, x: Any) -> Array:
        """Logits, [..., outputs]."""
        weights, first = self.weights(), self.disentangled()
        x = as_inputs(x, first.shape[1])
        # Examples run along the last axis, and the few outputs are plain sums: both suit many small nets at once.
        h = jax.nn.relu(einsum("hi,ib->hb", first, x.reshape(-1, x.shape[-1]).T) + weights["b1"][:, None])
        if "w_middle" in weights:
            h = jax.nn.relu(einsum("mh,hb->mb", weights["w_middle"], h) + weights["b_middle"][:, None])
        logits = jnp.stack([jnp.sum(row[:, None] * h, 0) for row in weights["w2"]], -1) + weights.get("b2", 0)
        return logits.reshape(*x.shape[:-1], len(weights["w2"]))


class Oracle:
    """One output of a net, in NumPy, since searches ask about batches of ever new sizes. `flipped` negates it."""

    def __init__(self, model: BooleanNet, output: int | None = None, flipped: bool = False) -> None:
        if not isinstance(model, BooleanNet):
            raise InputError(
                f"Expected a BooleanNet; got {type(model).__name__}. Call BooleanNet.from_weights(w1, b1, w2)."
            )
        weights = {name: np.asarray(array) for name, array in model.weights().items()}
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise InputError("The net's weights hold NaN or infinity. Did it diverge in training?")
        outputs = len(weights["w2"])
        if (output is None and outputs > 1) or (output or 0) not in range(outputs):
            raise InputError(
                f"The net has {outputs} outputs. Choose one with output=0 to {outputs - 1}; got {output!r}. "
                "If they are the two logits of a softmax, build the net from w2[1] - w2[0] and b2[1] - b2[0]."
            )
        self.w1, self.b1 = np.asarray(model.disentangled()), weights["b1"]
        self.middle = (weights["w_middle"], weights["b_middle"]) if "w_middle" in weights else None
        self.w2, self.b2 = weights["w2"][output or 0], weights.get("b2", np.zeros(outputs))[output or 0]
        self.n_inputs, self.flipped = self.w1.shape[1], flipped
        if self.n_inputs > MOST_VARIABLES:
            raise InputError(
                f"The net has {self.n_inputs:,} inputs, and a formula has at most {MOST_VARIABLES:,} variables. "
                "Drop the columns of w1 that you do not need."
            )

    def hidden(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x.astype(self.w1.dtype) @ self.w1.T + self.b1, 0)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return (self.logits(x) > 0) ^ self.flipped

    def logits(self, x: np.ndarray) -> np.ndarray:
        h = self.hidden(x)
        h = h if self.middle is None else np.maximum(h @ self.middle[0].T + self.middle[1], 0)
        return h @ self.w2 + self.b2

    def require_shallow(self) -> None:
        if self.middle is not None:
            raise InputError("This reads nets with one hidden layer. For two, call cascade.")


def make_embedding(name: str, n_inputs: int, seed: Any = 0) -> np.ndarray:
    """The identity, a Hadamard matrix or a symmetric Gaussian one, with columns of about unit length."""
    if name not in _EMBEDDINGS:
        raise InputError(f"Unknown embedding {name!r}. {suggest(name, _EMBEDDINGS)}")
    if name == "hadamard" and n_inputs & (n_inputs - 1):
        raise InputError(f"A Hadamard embedding needs a power of two as the number of inputs; got {n_inputs}.")
    if name == "random":
        normal = np.random.default_rng(seed).standard_normal((n_inputs, n_inputs), np.float32)
        return (normal + normal.T) / (2 * n_inputs) ** 0.5
    return np.asarray(
        scipy.linalg.hadamard(n_inputs) / n_inputs**0.5 if name == "hadamard" else np.eye(n_inputs), np.float32
    )
