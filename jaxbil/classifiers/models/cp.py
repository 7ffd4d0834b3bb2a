"""The CP classifier: a bilinear layer of few factors, between an embedding and a head."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxbil.errors import InputError, suggest
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.arrays import as_count, as_floats, as_inputs, einsum
from jaxbil.tensor.interaction import Interaction

VARIANTS = ("fixed", "lambda", "gated")
_CUT = 0.05


class CPModel(nnx.Module):
    """`head @ out @ (scales * (left @ h) * (right @ h))` with `h = embed @ x`, and `rank` factors.

    "fixed" learns its scales freely. "lambda" and "gated" use unit rows of `left` and `right`; "lambda" zeroes
    a scale under 5% of the largest, and "gated" multiplies each by a gate that can close.

    >>> CPModel(784, 10, rank=8, rngs=nnx.Rngs(0)).interaction()
    Interaction(inputs=784, hidden=8, outputs=10)
    """

    def __init__(
        self, n_inputs: int, n_outputs: int, *, rank: int, width: int = 256, variant: str = "fixed", rngs: nnx.Rngs
    ) -> None:
        for name, size in {"n_inputs": n_inputs, "n_outputs": n_outputs, "rank": rank, "width": width}.items():
            as_count(name, size)
        if variant not in VARIANTS:
            raise InputError(f"Unknown variant {variant!r}. {suggest(variant, VARIANTS)}")
        count = int(width) * (int(n_inputs) + int(n_outputs) + 3 * int(rank))
        require_memory(4 * count, f"A model of {count:,} weights", "Lower width or rank.")
        deviation = 0.02 if variant == "fixed" else (width**2 * rank) ** (-1 / 6)
        linear = {"embed.weight": (width, n_inputs), "head.weight": (n_outputs, width)}
        factors = {"left": (rank, width), "right": (rank, width), "out": (width, rank)}
        self._adopt(
            {
                **{name: jax.random.uniform(rngs.params(), s, minval=-1) * s[1] ** -0.5 for name, s in linear.items()},
                **{name: deviation * jax.random.normal(rngs.params(), shape) for name, shape in factors.items()},
                "lambda" if variant == "lambda" else "scale": jnp.ones(rank),
                **({"gate": jnp.full(rank, 5.0)} if variant == "gated" else {}),
            }
        )

    @classmethod
    def from_weights(cls, weights: Mapping[str, Any]) -> "CPModel":
        """A model from what `weights()` returns. The names tell the variant."""
        model = nnx.eval_shape(lambda: cls(1, 1, rank=1, rngs=nnx.Rngs(0)))
        model._adopt(weights)
        return model

    def _adopt(self, weights: Mapping[str, Any]) -> None:
        self.variant = "gated" if "gate" in weights else "lambda" if "lambda" in weights else "fixed"
        scales = {"fixed": ["scale"], "lambda": ["lambda"], "gated": ["scale", "gate"]}[self.variant]
        if set(weights) != set(names := ["embed.weight", "left", "right", "out", "head.weight", *scales]):
            raise InputError(f"A {self.variant} CP model has the weights {', '.join(names)}; got {', '.join(weights)}.")
        rank, width = as_floats("left", weights["left"], rank=None, width=None).shape
        axes: dict[str, dict[str, int | None]] = {
            "embed.weight": {"width": width, "inputs": None},
            "head.weight": {"outputs": None, "width": width},
            "out": {"width": width, "rank": rank},
            **{name: {"rank": rank, "width": width} for name in ("left", "right")},
            **{name: {"rank": rank} for name in scales},
        }
        self.params = nnx.Dict({name: nnx.Param(as_floats(name, weights[name], **axes[name])) for name in names})

    def weights(self) -> dict[str, Array]:
        return {name: param.get_value() for name, param in self.params.items()}

    def scales(self) -> Array:
        """Each factor's scale, which is exactly zero if it is pruned."""
        weights = self.weights()
        if self.variant == "lambda":
            sizes = jnp.abs(weights["lambda"])
            return jnp.where(sizes < _CUT * sizes.max(), 0, weights["lambda"])
        if self.variant == "gated":
            return weights["scale"] * jnp.clip(1.1 * jax.nn.sigmoid(weights["gate"]) - _CUT, 0, 1)
        return weights["scale"]

    def penalty(self) -> Array:
        """What training pushes down to prune: the L1 norm of the scales, or the open gates."""
        weights = self.weights()
        if self.variant == "lambda":
            return jnp.abs(weights["lambda"]).sum()
        return jax.nn.sigmoid(weights["gate"]).sum() if self.variant == "gated" else jnp.zeros(())

    def __call__(self, x: Any) -> Array:
        weights = self.weights()
        x = as_inputs(x, weights["embed.weight"].shape[1])
        # The embedding folds into the few factors first, which spares multiplying the whole batch by it.
        sides = einsum("rw,wi->ri", self._sides(), weights["embed.weight"])
        both = einsum("ri,bi->rb", sides, x.reshape(-1, x.shape[-1]))
        out = einsum("ow,wr->or", weights["head.weight"], weights["out"]) * self.scales()
        logits = einsum("or,rb->ob", out, jnp.multiply(*jnp.split(both, 2)))
        return logits.T.reshape(*x.shape[:-1], -1)

    def interaction(self, basis: str = "input") -> Interaction:
        """The model as a quadratic function of its input, or with `basis="embed"` of `embed @ x`."""
        if basis not in ("input", "embed"):
            raise InputError(f"Unknown basis {basis!r}. {suggest(basis, ['input', 'embed'])}")
        weights, (left, right) = self.weights(), jnp.split(self._sides(), 2)
        before = weights["embed.weight"] if basis == "input" else None
        return Interaction(left, right, weights["out"] * self.scales()).compose(
            before=before, after=weights["head.weight"]
        )

    def _sides(self) -> Array:
        both = jnp.concatenate([self.weights()[side] for side in ("left", "right")])
        return both if self.variant == "fixed" else both / jnp.linalg.norm(both, axis=1, keepdims=True)
