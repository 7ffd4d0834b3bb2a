"""The bilinear classifier: an embedding, bilinear blocks and a head."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxbil.errors import InputError, NotQuadraticError, suggest
from jaxbil.models.bilinear import check_gate, gated, layer_interaction
from jaxbil.tensor.arrays import as_count, as_floats, as_inputs, einsum
from jaxbil.tensor.interaction import Interaction


class BilinearMLP(nnx.Module):
    """`head @ ((left @ h) * (right @ h))` with `h = embed @ x`, initialised as PyTorch's Linear layers are.

    `bias` adds biases to left and right, `residual` adds each block's input to its output, and `gate`
    applies "relu", "silu" or "gelu" to the left half.

    >>> model = BilinearMLP(784, 10, width=32, rngs=nnx.Rngs(0))
    >>> model.interaction()
    Interaction(inputs=784, hidden=32, outputs=10)
    """

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        *,
        width: int = 256,
        layers: int = 1,
        bias: bool = False,
        residual: bool = False,
        gate: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = {"n_inputs": n_inputs, "n_outputs": n_outputs, "width": width, "layers": layers}
        for name, size in sizes.items():
            as_count(name, size)

        def uniform(fan_in: int, *shape: int) -> Array:
            return jax.random.uniform(rngs.params(), shape, minval=-1, maxval=1) * fan_in**-0.5

        weights = {
            "embed.weight": uniform(n_inputs, width, n_inputs),
            "head.weight": uniform(width, n_outputs, width),
        }
        for layer in range(layers):
            weights[f"blocks.{layer}.weight"] = uniform(width, 2 * width, width)
            if bias:
                weights[f"blocks.{layer}.bias"] = uniform(width, 2 * width)
        self._adopt(weights, residual, gate)

    @classmethod
    def from_weights(
        cls, weights: Mapping[str, Any], *, residual: bool = False, gate: str | None = None
    ) -> "BilinearMLP":
        """A model from arrays in PyTorch's [out, in] orientation.

        The names are `embed.weight`, `blocks.N.weight` (left rows, then right rows), optionally
        `blocks.N.bias`, and `head.weight`.
        """
        model = nnx.eval_shape(lambda: cls(1, 1, rngs=nnx.Rngs(0)))
        model._adopt(weights, residual, gate)
        return model

    def _adopt(self, weights: Mapping[str, Any], residual: bool, gate: str | None) -> None:
        check_gate(gate)
        if not isinstance(weights, Mapping):
            raise InputError(f"weights must be a dict of arrays by name; got {type(weights).__name__}.")
        unread = dict(weights)

        def take(name: str, **axes: int | None) -> nnx.Param:
            if name not in unread:
                raise InputError(f"The weights lack {name!r}; they hold {', '.join(weights) or 'nothing'}.")
            return nnx.Param(as_floats(name, unread.pop(name), **axes))

        self.embed = take("embed.weight", width=None, inputs=None)
        width = self.embed.shape[0]
        blocks: list[_Block] = []
        while not blocks or f"blocks.{len(blocks)}.weight" in unread:
            name = f"blocks.{len(blocks)}"
            weight = take(f"{name}.weight", rows=2 * width if residual else None, width=width)
            rows = weight.shape[0]
            if rows % 2:
                raise InputError(f"{name}.weight must hold left rows, then as many right rows; got {rows}.")
            blocks.append(_Block(weight, take(f"{name}.bias", rows=rows) if f"{name}.bias" in unread else None))
            width = rows // 2
        self.blocks = nnx.List(blocks)
        self.head = take("head.weight", outputs=None, width=width)
        self.residual, self.gate = residual, gate
        if unread:
            raise InputError(f"A bilinear MLP has no place for the weights {', '.join(unread)}.")

    def weights(self) -> dict[str, Array]:
        """The arrays that `from_weights` takes."""
        weights = {"embed.weight": self.embed[...], "head.weight": self.head[...]}
        for layer, block in enumerate(self.blocks):
            weights[f"blocks.{layer}.weight"] = block.weight[...]
            if block.bias is not None:
                weights[f"blocks.{layer}.bias"] = block.bias[...]
        return weights

    def __call__(self, x: Any) -> Float[Array, "... outputs"]:
        x = as_inputs(x, self.embed.shape[1])
        # Examples run along the last axis, so that no gradient needs a transposed activation.
        h = einsum("wi,bi->wb", self.embed[...], x.reshape(-1, x.shape[-1]))
        for block in self.blocks:
            both = _matmul(block.weight[...], h)
            left, right = jnp.split(both if block.bias is None else both + block.bias[...][:, None], 2)
            product = gated(self.gate, left) * right
            h = h + product if self.residual else product
        return _matmul(self.head[...], h).T.reshape(*x.shape[:-1], self.head.shape[0])

    def interaction(self, basis: str = "input") -> Interaction:
        """The whole model as a quadratic function of its input, or with `basis="embed"` of `embed @ x`."""
        if basis not in ("input", "embed"):
            raise InputError(f"Unknown basis {basis!r}. {suggest(basis, ['input', 'embed'])}")
        if len(self.blocks) > 1:
            raise NotQuadraticError(
                f"This model has {len(self.blocks)} bilinear layers, so it is a polynomial of degree "
                f"{2 ** len(self.blocks)}, not a quadratic. Only a model with layers=1 has an interaction."
            )
        block, head = self.blocks[0], self.head[...]
        form = layer_interaction(block.weight[...], None if block.bias is None else block.bias[...], head, self.gate)
        if self.residual:
            form = Interaction(
                form.left, form.right, head, head if form.linear is None else form.linear + head, form.constant
            )
        return form if basis == "embed" else form.compose(before=self.embed[...])


class _Block(nnx.Module):
    def __init__(self, weight: nnx.Param, bias: nnx.Param | None) -> None:
        self.weight = weight
        self.bias = nnx.data(bias)


@jax.custom_jvp
def _matmul(weight: Array, h: Array) -> Array:
    return einsum("oi,ib->ob", weight, h)


@_matmul.defjvp
def _matmul_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # XLA's fast CPU kernel takes no transposed left operand, which the gradient of h would be.
    # The barrier makes XLA transpose the small weight in memory instead.
    (weight, h), (d_weight, d_h) = primals, tangents
    transposed = jax.lax.optimization_barrier(weight.T)
    product = einsum("oi,ib->ob", weight, h)
    return product, einsum("oi,ib->ob", d_weight, h) + einsum("io,ib->ob", transposed, d_h)
