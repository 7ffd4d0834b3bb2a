"""A transformer with rotary attention and bilinear MLPs."""

import dataclasses
import functools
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

from jaxbil.errors import InputError, NotQuadraticError, suggest
from jaxbil.models.bilinear import gated, layer_interaction
from jaxbil.tensor.arrays import as_count, as_floats, einsum
from jaxbil.tensor.interaction import Interaction
from jaxbil.tokenizing import token_ids

POINTS = ("resid-pre", "attn-out", "resid-mid", "mlp-in", "mlp-out", "resid-post")

Layer = dict[str, Array]
Cache = tuple[Array, Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """`scale_attn` divides the attention's output by sqrt(2 n_layer). `bias` is for the MLPs."""

    n_layer: int
    n_head: int
    n_ctx: int
    d_model: int
    d_hidden: int
    n_vocab: int
    bilinear: bool = True
    gate: str | None = None
    bias: bool = False
    normalization: bool = True
    scale_attn: bool = True

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        width, rows = self.d_model, self.d_hidden * (2 if self.bilinear else 1)
        return {
            "attn.qkv.weight": (3 * width, width),
            "attn.o.weight": (width, width),
            "attn.rotary.inv_freq": (width // self.n_head // 2,),
            "mlp.w.weight": (rows, width),
            "mlp.p.weight": (width, self.d_hidden),
            **({"mlp.w.bias": (rows,), "mlp.p.bias": (width,)} if self.bias else {}),
        }


class Transformer(nnx.Module):
    """`lm(tokens)` gives logits. Weights keep their stored precision; arithmetic is at least float32."""

    def __init__(self, config: TransformerConfig, weights: Mapping[str, Any], tokenizer: Callable[[], Any]) -> None:
        self.config, self._tokenizer = config, tokenizer
        self.params = nnx.Dict({name: nnx.Param(jnp.asarray(array)) for name, array in weights.items()})

    @property
    def tokenizer(self) -> Any:
        """The model's Hugging Face tokenizer, loaded on first use. Call it with `return_tensors="np"`."""
        return self._tokenizer()

    def weights(self) -> dict[str, Array]:
        return {name: param.get_value() for name, param in self.params.items()}

    def __call__(self, tokens: Any) -> Array:
        """Logits [..., positions, vocabulary] for tokens [..., positions]."""
        return self._logits(self.activations(tokens, "resid-post", self.config.n_layer - 1))

    def activations(self, tokens: Any, point: str, layer: int) -> Array:
        """[..., positions, d_model] at a hook point of a layer. Nothing past that point is computed."""
        return self._activations(tokens, [point], layer)[0]

    def _activations(self, tokens: Any, points: Sequence[str], layer: int) -> list[Array]:
        points = tuple(point.replace("_", "-") if isinstance(point, str) else point for point in points)
        if unknown := [point for point in points if point not in POINTS]:
            raise InputError(f"Unknown hook point {unknown[0]!r}. {suggest(unknown[0], POINTS)}")
        last, tokens = self._layer(layer), self._tokens(tokens)
        x = self._embed(tokens.reshape(-1, tokens.shape[-1]))
        # One compiled block serves every layer, however deep the model.
        for below in range(layer):
            [x], _ = _block(self.config, self._layer(below), x)
        return [value.reshape(*tokens.shape, -1) for value in _block(self.config, last, x, points=points)[0]]

    def loss(self, tokens: Any, mask: Any = None) -> Array:
        """The mean next-token cross-entropy. `mask` is 0 on padding, which must follow the text."""
        tokens = self._tokens(tokens)
        mask = jnp.ones(tokens.shape) if mask is None else as_floats("mask", mask)
        if tokens.shape[-1] < 2 or mask.shape != tokens.shape:
            raise InputError(
                f"A loss needs at least two tokens a row, and a mask of their shape; got tokens of "
                f"{list(tokens.shape)} and a mask of {list(mask.shape)}."
            )
        if not isinstance(mask, jax.core.Tracer) and (jnp.diff(mask != 0, prepend=True) & (mask != 0)).any():
            raise InputError("Padding comes before text, where attention would read it. Pad on the right.")
        losses = optax.softmax_cross_entropy_with_integer_labels(self(tokens[..., :-1]), tokens[..., 1:])
        return jnp.sum(losses * mask[..., 1:]) / jnp.sum(mask[..., 1:])

    def interaction(self, layer: int) -> Interaction:
        """That layer's MLP as a function from `mlp-in` to `mlp-out`."""
        weights = self._layer(layer)
        if not self.config.bilinear:
            raise NotQuadraticError("This model has bilinear=False, so its MLPs are not quadratic.")
        form = layer_interaction(
            weights["mlp.w.weight"], weights.get("mlp.w.bias"), weights["mlp.p.weight"], self.config.gate
        )
        if form.constant is None:
            return form
        return Interaction(form.left, form.right, form.out, form.linear, form.constant + weights["mlp.p.bias"])

    def generate(self, prompt: str, max_new_tokens: int = 50, *, temperature: float = 1.0, seed: int = 0) -> str:
        """The prompt and its continuation, up to the end-of-text token or the context length.

        A temperature of 0 always takes the likeliest token.
        """
        if not isinstance(prompt, str):
            raise InputError(f"prompt must be text; got {type(prompt).__name__}.")
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 or more; got {temperature!r}.")
        config = self.config
        tokenizer = self.tokenizer
        tokens = token_ids(prompt, tokenizer) or [tokenizer.eos_token_id]
        if len(tokens) > 1 and tokens[-1] == tokenizer.eos_token_id:
            tokens.pop()  # some tokenizers close every text
        fresh = self._tokens([tokens])
        length = min(config.n_ctx, len(tokens) + as_count("max_new_tokens", max_new_tokens))
        shape = (1, config.n_head, length, config.d_model // config.n_head)
        caches = [(jnp.zeros(shape, self._embed(fresh).dtype),) * 2] * config.n_layer
        rng = np.random.default_rng(seed)
        while len(tokens) < length:
            x, start = self._embed(fresh), len(tokens) - fresh.shape[1]
            for layer in range(config.n_layer):
                [x], caches[layer] = _block(config, self._layer(layer), x, caches[layer], start)
            logits = np.asarray(self._logits(x[0, -1]))
            token = int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
            if token == tokenizer.eos_token_id:
                break
            tokens.append(token)
            fresh = jnp.array([[token]])
        return tokenizer.decode(tokens, skip_special_tokens=True)

    def _layer(self, layer: int) -> Layer:
        if not isinstance(layer, numbers.Integral) or not 0 <= layer < self.config.n_layer:
            raise InputError(f"layer must be from 0 to {self.config.n_layer - 1}; got {layer!r}.")
        return {name: self.params[f"transformer.h.{layer}.{name}"].get_value() for name in self.config.layer_shapes()}

    def _tokens(self, tokens: Any) -> Array:
        placed = tokens if isinstance(tokens, Array) else None  # it may be spread over devices
        try:
            tokens = tokens if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        except ValueError as error:
            raise InputError("Rows of tokens must have one length. Tokenize with padding=True.") from error
        if not jnp.issubdtype(tokens.dtype, jnp.integer) or not tokens.ndim or not tokens.size:
            raise InputError(
                f"tokens must be integers, [..., positions]; got {tokens.dtype} of {list(tokens.shape)}. "
                'For text, pass lm.tokenizer(text, return_tensors="np")["input_ids"].'
            )
        if tokens.shape[-1] > self.config.n_ctx:
            raise InputError(f"{tokens.shape[-1]} tokens exceed the context of {self.config.n_ctx}. Cut the text.")
        if isinstance(tokens, np.ndarray) and not 0 <= tokens.min() <= tokens.max() < self.config.n_vocab:
            raise InputError(
                f"Tokens run from {tokens.min()} to {tokens.max()}, outside the vocabulary of {self.config.n_vocab}. "
                "Use the model's own tokenizer."
            )
        return jnp.asarray(tokens) if placed is None else placed

    def _embed(self, tokens: Array) -> Array:
        return as_floats("embeddings", self.params["transformer.wte.weight"].get_value()[tokens])

    def _logits(self, x: Array) -> Array:
        return _head(self.config, self.params["lm_head.weight"].get_value(), x)


def with_added_units(lm: Transformer, layer: int, added: Interaction) -> Transformer:
    """A copy of `lm` in which that layer's MLP also computes the quadratic part of `added`."""
    weights, prefix = lm.weights(), f"transformer.h.{layer}.mlp."

    def extend(name: str, new_left: Array, new_right: Array) -> None:
        left, right = jnp.split(weights[prefix + name], 2)
        weights[prefix + name] = jnp.concatenate([left, new_left, right, new_right])

    extend("w.weight", added.left, added.right)
    if lm.config.bias:
        extend("w.bias", *jnp.zeros((2, added.n_hidden)))
    weights[prefix + "p.weight"] = jnp.hstack([weights[prefix + "p.weight"], added.out])
    return Transformer(lm.config, weights, lm._tokenizer)


def rotary_frequencies(pairs: int) -> np.ndarray:
    return (10_000.0 ** -(np.arange(pairs) / pairs)).astype(np.float32)


def _norm(config: TransformerConfig, x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-8) if config.normalization else x


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = einsum("ti,oi->to", x.reshape(-1, x.shape[-1]), weight.astype(x.dtype)).reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias


@functools.partial(jax.jit, static_argnames="config")
def _head(config: TransformerConfig, weight: Array, x: Array) -> Array:
    return _linear(_norm(config, x), weight)


def _block(
    config: TransformerConfig,
    layer: Layer,
    x: Array,
    cache: Any = None,
    start: int = 0,
    points: Sequence[str] = ("resid-post",),
) -> tuple[list[Array], Any]:
    """The values at `points`, and the cache. With a cache, `x` begins at position `start`."""
    # Compiled apart, or XLA would compute the same sines again for every row and head.
    cos, sin = _rotations(layer["attn.rotary.inv_freq"].astype(x.dtype), start, x.shape[1])
    return _compiled_block(config, {**layer, "cos": cos, "sin": sin}, x, cache, start, points)


@functools.partial(jax.jit, static_argnames="length")
def _rotations(frequencies: Array, start: Array, length: int) -> tuple[Array, Array]:
    angles = (start + jnp.arange(length))[:, None] * frequencies
    return jnp.cos(angles), jnp.sin(angles)


@functools.partial(jax.jit, static_argnames=("config", "points"))
def _compiled_block(
    config: TransformerConfig, layer: Layer, x: Array, cache: Any, start: Array, points: Sequence[str]
) -> tuple[list[Array], Any]:
    """The compiler drops whatever follows the last of `points`."""
    attended, cache = _attention(config, layer, _norm(config, x), cache, start)
    middle = x + attended * ((2 * config.n_layer) ** -0.5 if config.scale_attn else 1)
    mlp_in = _norm(config, middle)
    hidden = _linear(mlp_in, layer["mlp.w.weight"], layer.get("mlp.w.bias"))
    units = layer["mlp.p.weight"].shape[1]  # more than d_hidden in an edited layer
    product = gated(config.gate, hidden[..., :units])
    if config.bilinear:
        product *= hidden[..., units:]
    mlp_out = _linear(product, layer["mlp.p.weight"], layer.get("mlp.p.bias"))
    values = dict(zip(POINTS, (x, attended, middle, mlp_in, mlp_out, middle + mlp_out), strict=True))
    return [values[point] for point in points], cache


def _attention(
    config: TransformerConfig, layer: Layer, x: Array, cache: Cache | None, start: Array
) -> tuple[Array, Cache | None]:
    rows, length, _ = x.shape
    heads = _linear(x, layer["attn.qkv.weight"]).reshape(rows, length, 3, config.n_head, -1)
    query, key, value = heads.transpose(2, 0, 3, 1, 4)
    cos, sin = layer["cos"], layer["sin"]

    def rotate(vectors: Array) -> Array:
        first, second = jnp.split(vectors, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    query, key = rotate(query) * query.shape[-1] ** -0.5, rotate(key)
    if cache is None:
        # Queries in spans, each against only the keys up to its end, which skips much of the masked half.
        span = max(128, math.ceil(length / 8))
        ends = [(first, first + span) for first in range(0, length, span)]
        mixed = jnp.concatenate([_mix(query[:, :, a:b], key[:, :, :b], value[:, :, :b], a) for a, b in ends], axis=2)
    else:
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(*pair, start, 2) for pair in zip(cache, (key, value), strict=True)
        )
        mixed, cache = _mix(query, keys, values, start), (keys, values)
    return _linear(mixed.swapaxes(1, 2).reshape(x.shape), layer["attn.o.weight"]), cache


def _mix(query: Array, key: Array, value: Array, start: Array | int) -> Array:
    """Causal attention for queries that begin at position `start`."""
    visible = start + jnp.arange(query.shape[2])[:, None] >= jnp.arange(key.shape[2])
    scores = einsum("rhqd,rhkd->rhqk", query, key) + jnp.where(visible, 0, -jnp.inf)
    return einsum("rhqk,rhkd->rhqd", jax.nn.softmax(scores), value)
