"""The language model that `load_transformer` returns, of any family."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from jaxbil.errors import InputError, NotQuadraticError
from jaxbil.language.model.bilinear import TransformerConfig
from jaxbil.language.model.block import Edit
from jaxbil.language.model.layout import ModelConfig
from jaxbil.language.model.parts import Feedforward
from jaxbil.language.model.stream import Parts, Stream
from jaxbil.language.model.transformer_inputs import (
    checked_change,
    checked_tokens,
    positions_of,
    refuse_unmasked_padding,
)
from jaxbil.language.text.tokens_tokenizing import token_ids
from jaxbil.runtime import devices, devices_sharding
from jaxbil.tensor.arrays import as_count, as_floats
from jaxbil.tensor.interaction import Interaction, product_of_affine

_FIT_INSTEAD = "Fit a quadratic form to it with fit_quadratic(lm, layer, text)."


class Transformer(nnx.Module):
    """`lm(tokens)` gives logits. Weights keep their stored precision; arithmetic is at least float32."""

    def __init__(
        self,
        config: TransformerConfig | ModelConfig,
        weights: Mapping[str, Any],
        tokenizer: Callable[[], Any],
        edits: Sequence[Sequence[Edit]] | None = None,
    ) -> None:
        self.config = config
        self._tokenizer = tokenizer
        self.params = nnx.Dict({name: nnx.Param(jnp.asarray(array)) for name, array in weights.items()})
        self._edits = nnx.data(((),) * config.n_layer if edits is None else tuple(map(tuple, edits)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_edits" not in state:  # it was pickled by a release that had no edits
            self._edits = nnx.data(((),) * self.config.n_layer)

    @property
    def tokenizer(self) -> Any:
        """The model's Hugging Face tokenizer, loaded on first use. Call it with `return_tensors="np"`."""
        return self._tokenizer()

    def weights(self) -> dict[str, Array]:
        return {name: param.get_value() for name, param in self.params.items()}

    def __call__(self, tokens: Any, mask: Any = None) -> Array:
        """Logits [..., positions, vocabulary] for tokens [..., positions].

        `mask` is 0 on padding. Padding before the text is refused without it.
        """
        stream, shape = self._start(tokens, mask)
        logits = stream.logits()
        return logits if len(shape) == 2 else logits.reshape(*shape, -1)

    def activations(self, tokens: Any, point: str, layer: int, mask: Any = None) -> Array:
        """[..., positions, width] at a hook point of a layer. Nothing past that point is computed."""
        layer = checked_layer(self, layer)
        point = self.config.layout.blocks[layer].point(point)
        stream, shape = self._start(tokens, mask)
        [value] = stream.up_to(layer).read([point])
        return value.reshape(*shape, -1)

    def with_edit(
        self,
        point: str,
        layer: int,
        change: Callable[[Array, Mapping[str, Array]], Array],
        *,
        first_token: bool = True,
    ) -> "Transformer":
        """A copy of the model in which the value at that hook point becomes `change(value, earlier)`.

        `value` is [rows, positions, width], and `earlier` has the layer's earlier hook points, by name. JAX compiles
        `change`. It applies to every token, or with `first_token=False` to all but each text's first.
        """
        layer = checked_layer(self, layer)
        edit = Edit(self.config.layout.blocks[layer].point(point), checked_change(change), bool(first_token))
        edits = list(self._edits)
        edits[layer] = (*edits[layer], edit)
        return Transformer(self.config, self.weights(), self._tokenizer, edits)

    def loss(self, tokens: Any, mask: Any = None) -> Array:
        """The mean next-token cross-entropy. `mask` is 0 on padding, which must follow the text."""
        tokens = checked_tokens(tokens, self.config)
        if mask is None:
            refuse_unmasked_padding(tokens, self._tokenizer, also_at_the_end=True)
        mask = jnp.ones(tokens.shape) if mask is None else as_floats("mask", mask)
        if tokens.shape[-1] < 2 or mask.shape != tokens.shape:
            raise InputError(
                f"A loss needs at least two tokens a row, and a mask of their shape; got tokens of "
                f"{list(tokens.shape)} and a mask of {list(mask.shape)}."
            )
        if not isinstance(mask, jax.core.Tracer) and (jnp.diff(mask != 0, prepend=True) & (mask != 0)).any():
            raise InputError("Padding comes before text, where attention would read it. Pad on the right.")
        logits = self._stream(tokens[..., :-1], None).logits().reshape(*tokens[..., 1:].shape, -1)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[..., 1:])
        return jnp.sum(losses * mask[..., 1:]) / jnp.sum(mask[..., 1:])

    def interaction(self, layer: int) -> Interaction:
        """That layer's bilinear MLP as a function from `mlp-in` to `mlp-raw`. Others need `fit_quadratic`.

        `mlp-raw` equals `mlp-out` unless a norm follows the MLP, as in Gemma.
        """
        layer = checked_layer(self, layer)
        if (cause := why_not_quadratic(self, layer)) is not None:
            raise NotQuadraticError(f"{cause}, so the MLP is not exactly quadratic. {_FIT_INSTEAD}")
        return exact_form(devices_sharding.on_one_device(parts_of(self).block(layer).mlp))

    def generate(self, prompt: str, max_new_tokens: int = 50, *, temperature: float = 1.0, seed: int = 0) -> str:
        """The prompt and its continuation, up to the end-of-text token or the context length.

        A temperature of 0 always takes the likeliest token.
        """
        if not isinstance(prompt, str):
            raise InputError(f"prompt must be text; got {type(prompt).__name__}.")
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 or more; got {temperature!r}.")
        tokenizer = self.tokenizer
        tokens = token_ids(prompt, tokenizer) or [tokenizer.eos_token_id]
        if len(tokens) > 1 and tokens[-1] == tokenizer.eos_token_id:
            tokens.pop()  # some tokenizers close every text
        fresh = checked_tokens([tokens], self.config)
        length = min(self.config.n_ctx, len(tokens) + as_count("max_new_tokens", max_new_tokens))
        parts = parts_of(self)
        dtype = self._stream(fresh, None).x.dtype
        caches = [block.attention.empty_cache(length, dtype) for block in self.config.layout.blocks]
        rng = np.random.default_rng(seed)
        while len(tokens) < length:
            start = len(tokens) - fresh.shape[1]
            stream = Stream.embed(parts, fresh, jnp.asarray([range(start, len(tokens))]))
            for layer, cache in enumerate(caches):
                stream, caches[layer] = stream.advance_cached(cache, start)
            logits = np.asarray(dataclasses.replace(stream, x=stream.x[0, -1]).logits())
            token = int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
            if token == tokenizer.eos_token_id:
                break
            tokens.append(token)
            fresh = jnp.array([[token]])
        return tokenizer.decode(tokens, skip_special_tokens=True)

    def _start(self, tokens: Any, mask: Any) -> tuple[Stream, tuple[int, ...]]:
        """The embedded tokens as rows, and the shape in which they came."""
        tokens = checked_tokens(tokens, self.config)
        if mask is None:
            refuse_unmasked_padding(tokens, self._tokenizer)
        return self._stream(tokens, mask), tokens.shape

    def _stream(self, tokens: Array, mask: Any) -> Stream:
        rows = tokens if tokens.ndim == 2 else tokens.reshape(-1, tokens.shape[-1])
        parts = parts_of(self)
        if len(rows) % jax.local_device_count() == 0 and devices_sharding.is_split(parts.weights):
            rows = devices.place(rows, devices.SPLIT)
        return Stream.embed(parts, rows, positions_of(tokens.shape, mask))


def parts_of(lm: Transformer) -> Parts:
    return Parts(lm.config.layout, lm.weights(), lm._edits)


def has_edits(lm: Transformer) -> bool:
    return any(lm._edits)


def require_transformer(lm: object) -> None:
    if not isinstance(lm, Transformer):
        raise InputError(f"Expected a transformer from load_transformer; got {type(lm).__name__}.")


def checked_layer(lm: Transformer, layer: Any) -> int:
    if not isinstance(layer, numbers.Integral) or not 0 <= int(layer) < lm.config.n_layer:
        raise InputError(f"layer must be from 0 to {lm.config.n_layer - 1}; got {layer!r}.")
    return int(layer)


def why_not_quadratic(lm: Transformer, layer: int) -> str | None:
    """None for a bilinear MLP."""
    mlp = lm.config.layout.blocks[layer].mlp
    if isinstance(lm.config, TransformerConfig) and not lm.config.bilinear:
        return "This model has bilinear=False"
    if not mlp.is_quadratic:
        return f"This model has a {mlp.activation} {'gate' if mlp.gated else 'activation'}"
    if edits := edits_inside_mlp(lm, layer):
        return f"Layer {layer} has an edit of {edits[0].point}"
    return None


def edits_inside_mlp(lm: Transformer, layer: int) -> list[Edit]:
    inside = ("mlp-gate", "mlp-up", "mlp-hidden", "mlp-raw", "mlp-out")
    return [edit for edit in lm._edits[layer] if edit.point in inside]


def exact_form(mlp: Feedforward) -> Interaction:
    """Of a bilinear MLP, whose projections all have a bias or all have none."""
    weight = jnp.concatenate([side.matrix for side in mlp.inputs])
    if mlp.down.bias is None:
        return product_of_affine(weight, None, mlp.down.matrix)
    bias = jnp.concatenate([side.bias for side in mlp.inputs if side.bias is not None])
    form = product_of_affine(weight, bias, mlp.down.matrix)
    return dataclasses.replace(form, constant=form.constant + mlp.down.bias)


def with_added_units(lm: Transformer, layer: int, added: Interaction) -> Transformer:
    """A copy of a bilinear `lm` in which that layer's MLP also computes the quadratic part of `added`."""
    weights = lm.weights()
    prefix = f"transformer.h.{layer}.mlp."
    place: Callable[[Array], Array] = devices_sharding.split if devices_sharding.is_split(weights) else jnp.asarray

    def extend(name: str, new_left: Array, new_right: Array) -> None:
        left, right = jnp.split(weights[prefix + name], 2)
        weights[prefix + name] = place(jnp.concatenate([left, new_left, right, new_right]))

    extend("w.weight", added.left, added.right)
    if prefix + "w.bias" in weights:
        extend("w.bias", *jnp.zeros((2, added.n_hidden)))
    weights[prefix + "p.weight"] = place(jnp.hstack([weights[prefix + "p.weight"], added.out]))
    return Transformer(lm.config, weights, lm._tokenizer, lm._edits)
