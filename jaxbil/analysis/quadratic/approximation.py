"""A fitted MLP with the two baselines that it is judged against."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.lm.block import Edit
from jaxbil.lm.parts import part
from jaxbil.tensor.arrays import as_inputs
from jaxbil.tensor.interaction import Interaction, plus_affine

# The stand-ins for an MLP, each with the ending of its columns, as in `kl_linear`.
STAND_INS = {"quadratic": "", "linear": "_linear", "mean": "_mean"}


@part
class Affine:
    """`weight @ x + constant`."""

    weight: Array
    constant: Array

    def __call__(self, x: Array) -> Array:
        return plus_affine(jnp.zeros(()), as_inputs(x, self.weight.shape[1]), self.weight, self.constant)


@part
class Approximation:
    """The quadratic `form`, the best `linear` map, and the `mean` output, all from the same tokens."""

    form: Interaction
    linear: Affine
    mean: Array

    def stand_in(self, name: str) -> Interaction | Affine:
        if name == "mean":
            return Affine(np.zeros_like(self.linear.weight), self.mean)  # type: ignore[arg-type]
        return self.form if name == "quadratic" else self.linear


@part
class _Replace:
    stand_in: Interaction | Affine

    def __call__(self, value: Array, earlier: Mapping[str, Array]) -> Array:
        return self.stand_in(earlier["mlp-in"])


def replacing(stand_in: Interaction | Affine) -> Edit:
    """The edit that puts it in the MLP's place, on all but each text's first token."""
    return Edit("mlp-raw", _Replace(stand_in))


@dataclasses.dataclass
class ErrorSums:
    """The squared errors of an approximation's stand-ins, and the true output's variance, from a stream."""

    approximation: Approximation
    tokens: int = 0
    squares: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(len(STAND_INS)))
    offset: np.ndarray | float = 0.0

    def add(self, x: Array, y: Array, counted: np.ndarray) -> None:
        squares, offset = jax.device_get(_errors(self.approximation, x, y, counted))
        self.tokens += int(counted.sum())
        self.squares += squares
        self.offset = self.offset + offset.astype(np.float64)

    def unexplained(self) -> dict[str, float]:
        """Each stand-in's squared error as a share of the variance about these tokens' own mean."""
        variance = self.squares[-1] - np.sum(self.offset**2) / self.tokens
        shares = self.squares / (variance if variance > 0 else np.nan)
        return {f"unexplained{ending}": float(share) for ending, share in zip(STAND_INS.values(), shares, strict=True)}


@jax.jit
def _errors(approximation: Approximation, x: Array, y: Array, counted: Array) -> tuple[Array, Array]:
    predictions = (approximation.form(x), approximation.linear(x), approximation.mean)
    errors = [jnp.where(counted[..., None], y - predicted, 0).reshape(-1, y.shape[-1]) for predicted in predictions]
    return jnp.stack([jnp.sum(error**2) for error in errors]), errors[-1].sum(0)
