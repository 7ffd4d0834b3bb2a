"""One output of a net as a plain function, and what it does on single inputs."""

from typing import Any

import numpy as np
import pandas as pd

from jaxbil.boolean.net import BooleanNet
from jaxbil.boolean.parsing import MOST_VARIABLES
from jaxbil.errors import InputError


class Oracle:
    """The weights in NumPy, since searches ask about batches of ever new sizes. `flipped` negates the net."""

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


def execution_trace(model: BooleanNet, x: Any, output: int | None = None) -> pd.DataFrame:
    """A row per neuron for one input. The contributions, with any output bias, add up to the logit."""
    net, x = Oracle(model, output), np.asarray(x)
    net.require_shallow()
    if x.shape != (net.n_inputs,):
        raise InputError(f"x must be one input of {net.n_inputs} values; got {list(x.shape)}.")
    steps = {"dot": net.w1 @ x, "bias": net.b1, "before_relu": net.w1 @ x + net.b1, "after_relu": net.hidden(x)}
    return pd.DataFrame({**steps, "w2": net.w2, "contribution": net.hidden(x) * net.w2}).rename_axis("neuron")
