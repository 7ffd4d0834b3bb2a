"""The language model that `load_transformer` returns, of any family.

After the class come what analyses ask of a model, its bilinear MLPs as quadratic forms, and the checks of its inputs.
"""

import contextlib
import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from jaxbil.errors import CheckpointError, InputError, NotQuadraticError
from jaxbil.language.model.activations import Activations, chosen_places, patching
from jaxbil.language.model.block import Edit
from jaxbil.language.model.config import ModelConfig
from jaxbil.language.model.parts import Feedforward
from jaxbil.language.model.stream import Parts, Stream
from jaxbil.language.model.tokenizer import stop_tokens
from jaxbil.language.text import chats
from jaxbil.language.text.tokens import token_ids
from jaxbil.runtime import devices
from jaxbil.tensor.arrays import as_count, as_floats
from jaxbil.tensor.interaction import Interaction, product_of_affine


class Transformer(nnx.Module):
    """`lm(tokens)` gives logits. Weights keep their stored precision.

    Arithmetic is at least float32, except that with `in_bfloat16` the factors of each product with a weight matrix are
    rounded to that type.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Any],
        tokenizer: Callable[[], Any],
        edits: Sequence[Sequence[Edit]] | None = None,
        in_bfloat16: bool = False,
    ) -> None:
        self.config = config
        self.in_bfloat16 = in_bfloat16
        self._tokenizer = tokenizer
        self.params = nnx.Dict({name: nnx.Param(jnp.asarray(array)) for name, array in weights.items()})
        self._edits = nnx.data(((),) * config.n_layer if edits is None else tuple(map(tuple, edits)))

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
        stream, shape = self._checked_stream(tokens, mask)
        logits = stream.logits()
        return logits if len(shape) == 2 else logits.reshape(*shape, -1)

    def activations(self, tokens: Any, point: str, layer: int, mask: Any = None) -> Array:
        """The value at a hook point of a layer, such as [..., positions, width]. Nothing past it is computed."""
        layer = checked_layer(self, layer)
        point = self.config.layout.blocks[layer].point(point)
        stream, shape = self._checked_stream(tokens, mask)
        [value] = stream.up_to(layer).read([point])
        return value.reshape(*shape[:-1], *value.shape[1:])

    def run(self, tokens: Any, read: Any = (), mask: Any = None) -> tuple[Array, Activations]:
        """The logits, and the values at the hook points in `read`, from one pass over tokens or a text.

        A point's name reads it in every layer, and `(point, layer)` in one. Under `jax.grad` both are differentiable.
        """
        wanted = _points_by_layer(self, read)
        stream, shape = self._checked_stream(self._as_tokens(tokens), mask)
        values = {}
        for layer, points in enumerate(wanted):
            stream, found = stream.advance(points)
            for point, value in zip(points, found, strict=True):
                values[point, layer] = value.reshape(*shape[:-1], *value.shape[1:])
        return stream.logits().reshape(*shape, -1), Activations(values)

    def patch(
        self,
        tokens: Any,
        source: Any,
        point: str,
        layer: Any = None,
        *,
        head: Any = None,
        neuron: Any = None,
        position: Any = None,
        mask: Any = None,
    ) -> Array:
        """The logits of `tokens`, when the values at a hook point are those of the prompt `source`.

        Both are text or tokens, of one length. `layer`, `head`, `neuron` and `position` choose what is patched: each is
        a number or several, and by default all. At the scores and the pattern, the position is the query's.
        """
        layers = chosen_places("layer", layer, self.config.n_layer)
        point = self.config.layout.blocks[0].point(point)
        stream, shape = self._checked_stream(self._as_tokens(tokens), mask)
        other, other_shape = self._checked_stream(self._as_tokens(source), mask)
        if shape != other_shape:
            raise InputError(
                f"The prompt has tokens of shape {list(shape)}, and its source {list(other_shape)}. Patching needs one "
                "shape: choose words of equal length, or use jaxbil.attribute, which aligns them."
            )
        for index in sorted(set(layers)):
            other, [value] = other.up_to(index).advance([point])
            stream, _ = stream.up_to(index).advance(edits=[patching(point, value, head, neuron, position)])
        return stream.logits().reshape(*shape, -1)

    def with_edit(
        self,
        point: str,
        layer: int,
        change: Callable[[Array, Mapping[str, Array]], Array],
        *,
        first_token: bool = True,
    ) -> "Transformer":
        """A copy of the model in which the value at that hook point becomes `change(value, earlier)`.

        `value` has the rows and then the point's axes, and `earlier` has the layer's earlier hook points, by name. JAX
        compiles `change`. It applies to every token, or with `first_token=False` to all but each text's first.
        """
        layer = checked_layer(self, layer)
        edit = Edit(self.config.layout.blocks[layer].point(point), _checked_change(change), bool(first_token))
        edits = list(self._edits)
        edits[layer] = (*edits[layer], edit)
        return Transformer(self.config, self.weights(), self._tokenizer, edits, self.in_bfloat16)

    def loss(self, tokens: Any, mask: Any = None) -> Array:
        """The mean next-token cross-entropy. `mask` is 0 on padding, which must follow the text."""
        tokens = _checked_tokens(tokens, self.config)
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
            raise NotQuadraticError(
                f"{cause}, so the MLP is not exactly quadratic. "
                "Fit a quadratic form to it with fit_quadratic(lm, layer, text)."
            )
        return exact_form(devices.on_one_device(parts_of(self).block(layer).mlp))

    def generate(
        self, prompt: str | chats.Messages, max_new_tokens: int = 50, *, temperature: float = 1.0, seed: int = 0
    ) -> str:
        """A text with its continuation, or the reply to a chat's messages, up to a stop token or the context length.

        A temperature of 0 always takes the likeliest token.
        """
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 or more; got {temperature!r}.")
        tokenizer = self.tokenizer
        stop = stop_tokens(self._tokenizer)
        if isinstance(prompt, str):
            tokens = self._as_tokens(prompt)
            hidden = int(not prompt or tokens[0] in tokenizer("")["input_ids"])  # a BOS token that the prompt lacks
        elif isinstance(prompt, Sequence) and prompt and all(isinstance(m, Mapping) and "role" in m for m in prompt):
            tokens = tokenizer(chats.written(prompt, tokenizer, as_prompt=True), add_special_tokens=False)["input_ids"]
            hidden = len(tokens)
        else:
            raise InputError(
                f'prompt must be text, or messages such as [{{"role": "user", "content": "Hi"}}]; got {prompt!r:.80}.'
            )
        uncached = _checked_tokens([tokens], self.config)
        length = min(self.config.n_ctx, len(tokens) + as_count("max_new_tokens", max_new_tokens))
        parts = parts_of(self)
        dtype = self._stream(uncached, None).x.dtype
        caches = [block.attention.empty_cache(length, dtype) for block in self.config.layout.blocks]
        rng = np.random.default_rng(seed)
        while len(tokens) < length:
            start = len(tokens) - uncached.shape[1]
            stream = Stream.embed(parts, uncached, jnp.asarray([range(start, len(tokens))]))
            for layer, cache in enumerate(caches):
                stream, caches[layer] = stream.advance_cached(cache, start)
            logits = np.asarray(dataclasses.replace(stream, x=stream.x[0, -1]).logits())
            token = int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
            if token in stop:
                break
            tokens.append(token)
            uncached = jnp.array([[token]])
        return tokenizer.decode(tokens[hidden:])

    def _as_tokens(self, prompt: Any) -> Any:
        """Text as the tokens of a prompt to be continued. Tokens stay as they are."""
        if not isinstance(prompt, str):
            return prompt
        tokens = token_ids(prompt, self.tokenizer) or [self.tokenizer.eos_token_id]
        is_closed = len(tokens) > 1 and tokens[-1] == self.tokenizer.eos_token_id  # some tokenizers close every text
        return tokens[:-1] if is_closed else tokens

    def _checked_stream(self, tokens: Any, mask: Any) -> tuple[Stream, tuple[int, ...]]:
        """The embedded tokens as rows, and the shape in which they came."""
        tokens = _checked_tokens(tokens, self.config)
        if mask is None:
            refuse_unmasked_padding(tokens, self._tokenizer)
        return self._stream(tokens, mask), tokens.shape

    def _stream(self, tokens: Array, mask: Any) -> Stream:
        rows = tokens if tokens.ndim == 2 else tokens.reshape(-1, tokens.shape[-1])
        parts = parts_of(self)
        if len(rows) % jax.local_device_count() == 0 and devices.is_split(parts.weights):
            rows = devices.place(rows, devices.SPLIT)
        return Stream.embed(parts, rows, _positions_of(tokens.shape, mask))


def parts_of(lm: Transformer) -> Parts:
    return Parts(lm.config.layout, lm.weights(), lm._edits, lm.in_bfloat16)


def require_transformer(lm: object) -> None:
    if not isinstance(lm, Transformer):
        raise InputError(f"Expected a transformer from load_transformer; got {type(lm).__name__}.")


def checked_layer(lm: Transformer, layer: Any) -> int:
    if not isinstance(layer, numbers.Integral) or not 0 <= int(layer) < lm.config.n_layer:
        raise InputError(f"layer must be from 0 to {lm.config.n_layer - 1}; got {layer!r}.")
    return int(layer)


def _points_by_layer(lm: Transformer, read: Any) -> list[list[str]]:
    is_one = isinstance(read, str) or (isinstance(read, tuple) and not all(isinstance(x, str | tuple) for x in read))
    if not isinstance(read, Iterable):
        raise InputError(f'read must list hook points, as in ["attn-pattern", ("mlp-hidden", 3)]; got {read!r}.')
    wanted: list[dict[str, None]] = [{} for _ in range(lm.config.n_layer)]
    for entry in [read] if is_one else read:
        name, layer = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, None)
        for index in chosen_places("layer", layer, lm.config.n_layer):
            wanted[index][lm.config.layout.blocks[index].point(name)] = None
    return [list(points) for points in wanted]


def has_edits(lm: Transformer) -> bool:
    return any(lm._edits)


def edits_inside_mlp(lm: Transformer, layer: int) -> list[Edit]:
    inside = ("mlp-gate", "mlp-up", "mlp-hidden", "mlp-raw", "mlp-out")
    return [edit for edit in lm._edits[layer] if edit.point in inside]


def why_not_quadratic(lm: Transformer, layer: int) -> str | None:
    """None for a bilinear MLP."""
    mlp = lm.config.layout.blocks[layer].mlp
    if not getattr(lm.config, "bilinear", True):
        return "This model has bilinear=False"
    if not mlp.is_quadratic:
        return f"This model has a {mlp.activation} {'gate' if mlp.gated else 'activation'}"
    if edits := edits_inside_mlp(lm, layer):
        return f"Layer {layer} has an edit of {edits[0].point}"
    return None


def exact_form(mlp: Feedforward) -> Interaction:
    """Of a bilinear MLP, whose input projections both have a bias or both have none."""
    weight = jnp.concatenate([side.matrix for side in mlp.inputs])
    biases = [side.bias for side in mlp.inputs if side.bias is not None]
    form = product_of_affine(weight, jnp.concatenate(biases) if biases else None, mlp.down.matrix)
    if mlp.down.bias is None:
        return form
    return dataclasses.replace(
        form, constant=mlp.down.biased(jnp.zeros(form.n_outputs) if form.constant is None else form.constant)
    )


def with_added_units(lm: Transformer, layer: int, added: Interaction) -> Transformer:
    """A copy of a model that `can_fold_edits`, in which that layer's MLP also computes `added`'s quadratic part."""
    weights = lm.weights()
    mlp = lm.config.layout.blocks[layer].mlp
    [both_sides] = mlp.inputs
    place: Callable[[Array], Array] = devices.split if devices.is_split(weights) else jnp.asarray

    def extend(name: str, new_left: Array, new_right: Array) -> None:
        left, right = jnp.split(weights[name], 2)
        weights[name] = place(jnp.concatenate([left, new_left, right, new_right]))

    extend(both_sides.weight.name, added.left, added.right)
    if both_sides.bias is not None:
        extend(both_sides.bias.name, *jnp.zeros((2, added.n_hidden)))
    weights[mlp.down.weight.name] = place(jnp.hstack([weights[mlp.down.weight.name], added.out]))
    return Transformer(lm.config, weights, lm._tokenizer, lm._edits, lm.in_bfloat16)


def _checked_tokens(tokens: Any, config: ModelConfig) -> Array:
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
    if tokens.shape[-1] > config.n_ctx:
        raise InputError(f"{tokens.shape[-1]} tokens exceed the context of {config.n_ctx}. Cut the text.")
    if isinstance(tokens, np.ndarray) and not 0 <= tokens.min() <= tokens.max() < config.n_vocab:
        raise InputError(
            f"Tokens run from {tokens.min()} to {tokens.max()}, outside the vocabulary of {config.n_vocab}. "
            "Use the model's own tokenizer."
        )
    return jnp.asarray(tokens) if placed is None else placed


def refuse_unmasked_padding(tokens: Array, load_tokenizer: Callable[[], Any], *, also_at_the_end: bool = False) -> None:
    """Without a mask, padding before a text changes all its logits, and padding after it would count in a loss.

    Users also pad with the end-of-text token, which may just as well start or end a text. So one alone passes where
    it starts every row, or ends every row.
    """
    if isinstance(tokens, jax.core.Tracer):
        return
    try:
        tokenizer = load_tokenizer()
    except CheckpointError:  # without a tokenizer, no token is padding
        return
    for padding in {tokenizer.pad_token_id, tokenizer.eos_token_id}:
        rows = np.asarray(tokens).reshape(-1, tokens.shape[-1])
        rows = rows[(rows != padding).any(1)]
        is_text = rows != padding
        before, after = is_text.argmax(1), is_text[:, ::-1].argmax(1)
        starts_every_text = before.all() and (rows[np.arange(len(rows)), before] != tokenizer.bos_token_id).all()
        if (before > starts_every_text).any() or (also_at_the_end and (after > after.all()).any()):
            raise InputError(
                f"A row seems to be padded with the token {padding}, which would be read as text. Pass the tokenizer's "
                "attention_mask as the second argument, or a mask of ones if these tokens are no padding."
            )


def _positions_of(shape: tuple[int, ...], mask: Any) -> Array:
    """[rows or 1, tokens]: each token's place in its text. A padding token is a text of its own."""
    if mask is None:
        return jnp.asarray(np.arange(shape[-1], dtype=np.int32)[None])
    text = as_floats("mask", mask) != 0
    if text.shape != shape:
        raise InputError(f"The mask must have the tokens' shape, {list(shape)}; got {list(text.shape)}.")
    text = text.reshape(-1, shape[-1])
    starts = jnp.diff(text, prepend=False) & text
    if not isinstance(text, jax.core.Tracer) and (starts.sum(-1) > 1).any():
        raise InputError("The mask has padding in the middle of a text. Pad only before it or after it.")
    return jnp.where(text, jnp.cumsum(text, -1, jnp.int32) - 1, 0)


def _checked_change(change: Any) -> Callable[[Array, Mapping[str, Array]], Array]:
    """An edit's function as a pytree. One that is a pytree already shares its compilation with others like it."""
    try:
        with contextlib.suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(change).bind("value", "earlier")
    except TypeError as error:
        raise InputError(
            f"An edit is a function of two arguments, such as lambda value, earlier: 0 * value; got {change!r}."
        ) from error
    return jax.tree_util.Partial(_Unshared(change)) if jax.tree_util.all_leaves([change]) else change


@dataclasses.dataclass(frozen=True, eq=False)
class _Unshared:
    """Equal only to itself, or JAX would reuse an earlier edit's code, and in it old values of outer variables."""

    change: Callable[[Array, Mapping[str, Array]], Array]

    def __call__(self, value: Array, earlier: Mapping[str, Array]) -> Array:
        return self.change(value, earlier)
