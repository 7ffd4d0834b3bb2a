"""A fitted MLP with the two baselines that it is judged against."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.language.model.parts import part
from jaxbil.language.outliers import NO_LIMITS, Outliers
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
    """The quadratic `form`, the best `linear` map, and the `mean` output, all from the same tokens.

    `outliers` are those that were left out. A stored fit that counted them has none, and cannot be measured.
    """

    form: Interaction
    linear: Affine
    mean: Array
    outliers: Outliers | None = None

    @property
    def limits(self) -> np.ndarray:
        return NO_LIMITS if self.outliers is None else np.asarray(self.outliers.limits)

    def stand_in(self, name: str) -> Interaction | Affine:
        if name == "mean":
            return Affine(np.zeros_like(self.linear.weight), self.mean)  # type: ignore[arg-type]
        return self.form if name == "quadratic" else self.linear


@part
class Replace:
    """The change of `mlp-raw` that puts the stand-in in the MLP's place."""

    stand_in: Interaction | Affine

    def __call__(self, value: Array, earlier: Mapping[str, Array]) -> Array:
        return self.stand_in(earlier["mlp-in"])


@dataclasses.dataclass
class ErrorSums:
    """The squared errors of an approximation's stand-ins, and the true output's variance, from a stream."""

    approximation: Approximation
    tokens: int = 0
    squares: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(len(STAND_INS)))
    offset: np.ndarray | float = 0.0

    def add(self, x: Array, y: Array, counted: Array) -> None:
        fit = self.approximation
        squares, offset, tokens = jax.device_get(_errors(fit.form, fit.linear, fit.mean, x, y, counted))
        self.tokens += int(tokens)
        self.squares += squares
        self.offset = self.offset + offset.astype(np.float64)

    def unexplained(self) -> dict[str, float]:
        """Each stand-in's squared error as a share of the variance about these tokens' own mean."""
        variance = self.squares[-1] - np.sum(self.offset**2) / max(1, self.tokens)
        shares = self.squares / (variance if variance > 0 else np.nan)
        return {f"unexplained{ending}": float(share) for ending, share in zip(STAND_INS.values(), shares, strict=True)}


@jax.jit
def _errors(
    form: Interaction, linear: Affine, mean: Array, x: Array, y: Array, counted: Array
) -> tuple[Array, Array, Array]:
    predictions = (form(x), linear(x), mean)
    errors = [jnp.where(counted[..., None], y - predicted, 0).reshape(-1, y.shape[-1]) for predicted in predictions]
    return jnp.stack([jnp.sum(error**2) for error in errors]), errors[-1].sum(0), counted.sum()
