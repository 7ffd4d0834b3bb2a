"""The bilinear classifier: an embedding, bilinear blocks and a head."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxbil.errors import InputError, NotQuadraticError, suggest
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.activations import check_gate, gated
from jaxbil.tensor.arrays import as_count, as_floats, as_inputs, einsum
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.interaction import Interaction, plus_terms, product_of_affine, shifted

_MOST_LAYERS = 1000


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
            as_count(name, size, _MOST_LAYERS if name == "layers" else None)
        count = int(width) * (int(n_inputs) + int(n_outputs) + 2 * int(layers) * int(width))
        require_memory(4 * count, f"A model of {count:,} weights", "Lower width or layers.")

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

        The names are `embed.weight`, `blocks.N.weight` (left rows, then right rows) and `head.weight`. A block may
        also have `blocks.N.down.weight`, which maps its products to its output. Each weight may have a `.bias`.
        """
        model = nnx.clone(_blank(cls))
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

        def take_if_given(name: str, **axes: int | None) -> nnx.Param | None:
            return take(name, **axes) if name in unread else None

        def take_block(name: str, width: int) -> _Block:
            has_down = f"{name}.down.weight" in unread
            weight = take(f"{name}.weight", rows=2 * width if residual and not has_down else None, width=width)
            rows = weight.shape[0]
            if rows % 2:
                raise InputError(f"{name}.weight must hold left rows, then as many right rows; got {rows}.")
            bias = take_if_given(f"{name}.bias", rows=rows)
            if not has_down:
                return _Block(weight, bias)
            down = take(f"{name}.down.weight", width=width if residual else None, hidden=rows // 2)
            return _Block(weight, bias, down, take_if_given(f"{name}.down.bias", width=down.shape[0]))

        self.embed = take("embed.weight", width=None, inputs=None)
        width = self.embed.shape[0]
        self.embed_bias = nnx.data(take_if_given("embed.bias", width=width))
        blocks: list[_Block] = []
        while not blocks or f"blocks.{len(blocks)}.weight" in unread:
            blocks.append(take_block(f"blocks.{len(blocks)}", width))
            width = blocks[-1].width
        self.blocks = nnx.List(blocks)
        self.head = take("head.weight", outputs=None, width=width)
        self.head_bias = nnx.data(take_if_given("head.bias", outputs=self.head.shape[0]))
        self.residual, self.gate = residual, gate
        if unread:
            raise InputError(f"A bilinear MLP has no place for the weights {', '.join(unread)}.")

    def weights(self) -> dict[str, Array]:
        """The arrays that `from_weights` takes."""
        params = {
            "embed.weight": self.embed,
            "embed.bias": self.embed_bias,
            "head.weight": self.head,
            "head.bias": self.head_bias,
        }
        for layer, block in enumerate(self.blocks):
            params[f"blocks.{layer}.weight"] = block.weight
            params[f"blocks.{layer}.bias"] = block.bias
            params[f"blocks.{layer}.down.weight"] = block.down
            params[f"blocks.{layer}.down.bias"] = block.down_bias
        return {name: param[...] for name, param in params.items() if param is not None}

    def __call__(self, x: Any) -> Float[Array, "... outputs"]:
        x = as_inputs(x, self.embed.shape[1])
        # Examples run along the last axis, so that no gradient needs a transposed activation.
        h = _biased(einsum("wi,bi->wb", self.embed[...], x.reshape(-1, x.shape[-1])), self.embed_bias)
        for block in self.blocks:
            output = block(h, self.gate)
            h = h + output if self.residual else output
        logits = _biased(_matmul(self.head[...], h), self.head_bias)
        return logits.T.reshape(*x.shape[:-1], self.head.shape[0])

    def interaction(self, basis: str = "input") -> Interaction:
        """The whole model as a quadratic function of its input, or with `basis="embed"` of `embed @ x`."""
        if basis not in ("input", "embed"):
            raise InputError(f"Unknown basis {basis!r}. {suggest(basis, ['input', 'embed'])}")
        if len(self.blocks) > 1 and self.gate is None:
            raise NotQuadraticError(
                f"This model has {len(self.blocks)} bilinear layers, so it is a polynomial of degree "
                f"{2 ** len(self.blocks)}, not a quadratic. Only a model with layers=1 has an interaction. "
                "Read this one through model.chain(), with bond_spectra and class_tree, or run `jaxbil report` on it."
            )
        form = self.blocks[0].interaction(self.head[...], self.residual, self.gate)
        if self.embed_bias is not None:
            form = shifted(form, self.embed_bias[...])
        form = plus_terms(form, constant=_value(self.head_bias))
        return form if basis == "embed" else form.compose(before=self.embed[...])

    def chain(self) -> Chain:
        """The whole model as a stack of forms, for any number of layers."""
        layers = [block.interaction(jnp.eye(block.width), self.residual, self.gate) for block in self.blocks]
        return Chain(
            self.embed[...],
            layers,
            self.head[...],
            embed_bias=_value(self.embed_bias),
            head_bias=_value(self.head_bias),
        )


@functools.cache
def _blank(cls: type[BilinearMLP]) -> BilinearMLP:
    """A model without weights. Tracing one takes far longer than copying it."""
    return nnx.eval_shape(lambda: cls(1, 1, rngs=nnx.Rngs(0)))


def as_classifier(chain: Chain) -> BilinearMLP:
    """The same function as a classifier, whose `chain()` has the same tree."""
    weights = {
        "embed.weight": chain.embed,
        "embed.bias": chain.embed_bias,
        "head.weight": chain.head,
        "head.bias": chain.head_bias,
    }
    for layer, form in enumerate(chain.layers):
        weights.update({f"blocks.{layer}.{name}": array for name, array in _block_weights(form).items()})
    return BilinearMLP.from_weights({name: array for name, array in weights.items() if array is not None})


def from_centred_layer(layer: Mapping[str, Any]) -> BilinearMLP:
    """The logits of `left`, `right` and `out` less their mean, which can be saved and exported like any classifier."""
    weights = {
        "embed.weight": np.eye(layer["left"].shape[1], dtype=layer["left"].dtype),
        "blocks.0.weight": np.concatenate([layer["left"], layer["right"]]),
        "head.weight": layer["out"] - layer["out"].mean(0),
    }
    return BilinearMLP.from_weights(weights)


def _block_weights(form: Interaction) -> dict[str, Array | None]:
    if form.linear is None:
        return {"weight": jnp.vstack([form.left, form.right]), "down.weight": form.out, "down.bias": form.constant}
    # The linear term takes a hidden unit for each input, which multiplies that input by a bias of 1.
    identity = jnp.eye(form.n_inputs, dtype=form.left.dtype)
    weight = jnp.vstack([form.left, identity, form.right, 0 * identity])
    return {
        "weight": weight,
        "bias": jnp.zeros(len(weight), weight.dtype).at[-form.n_inputs :].set(1),
        "down.weight": jnp.hstack([form.out, form.linear]),
        "down.bias": form.constant,
    }


class _Block(nnx.Module):
    def __init__(
        self,
        weight: nnx.Param,
        bias: nnx.Param | None,
        down: nnx.Param | None = None,
        down_bias: nnx.Param | None = None,
    ) -> None:
        self.weight = weight
        self.bias = nnx.data(bias)
        self.down = nnx.data(down)
        self.down_bias = nnx.data(down_bias)

    @property
    def width(self) -> int:
        """Of its output."""
        return self.weight.shape[0] // 2 if self.down is None else self.down.shape[0]

    def __call__(self, h: Array, gate: str | None) -> Array:
        left, right = jnp.split(_biased(_matmul(self.weight[...], h), self.bias), 2)
        product = gated(gate, left) * right
        return product if self.down is None else _biased(_matmul(self.down[...], product), self.down_bias)

    def interaction(self, after: Array, residual: bool, gate: str | None) -> Interaction:
        """The form of `after @ block(h)`, with its residual path."""
        if gate is not None:
            raise NotQuadraticError(
                f"This model has a {gate} gate, so it is not quadratic. Only a model with gate=None has an "
                "interaction or a chain."
            )
        out = after if self.down is None else einsum("ow,wh->oh", after, self.down[...])
        form = product_of_affine(self.weight[...], _value(self.bias), out)
        constant = None if self.down_bias is None else einsum("ow,w->o", after, self.down_bias[...])
        return plus_terms(form, after if residual else None, constant)


def _value(param: nnx.Param | None) -> Array | None:
    return None if param is None else param[...]


def _biased(columns: Array, bias: nnx.Param | None) -> Array:
    return columns if bias is None else columns + bias[...][:, None]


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
