"""Tokens, padding masks and edits as a user passes them, checked against the model."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import CheckpointError, InputError
from jaxbil.language.model.bilinear import TransformerConfig
from jaxbil.language.model.layout import ModelConfig
from jaxbil.tensor.arrays import as_floats


def checked_tokens(tokens: Any, config: TransformerConfig | ModelConfig) -> Array:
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


def refuse_unmasked_padding(tokens: Array, tokenizer: Callable[[], Any], *, also_at_the_end: bool = False) -> None:
    """Without a mask, padding before a text changes all its logits, and padding after it would count in a loss.

    Users also pad with the end-of-text token, which may just as well start or end a text. So one alone passes where
    it starts every row, or ends every row.
    """
    if isinstance(tokens, jax.core.Tracer):
        return
    try:
        special = tokenizer()
    except CheckpointError:  # without a tokenizer, no token is padding
        return
    for padding in {special.pad_token_id, special.eos_token_id}:
        rows = np.asarray(tokens).reshape(-1, tokens.shape[-1])
        rows = rows[(rows != padding).any(1)]
        is_text = rows != padding
        before, after = is_text.argmax(1), is_text[:, ::-1].argmax(1)
        starts_every_text = before.all() and (rows[np.arange(len(rows)), before] != special.bos_token_id).all()
        if (before > starts_every_text).any() or (also_at_the_end and (after > after.all()).any()):
            raise InputError(
                f"A row seems to be padded with the token {padding}, which would be read as text. Pass the tokenizer's "
                "attention_mask as the second argument, or a mask of ones if these tokens are no padding."
            )


def positions_of(shape: tuple[int, ...], mask: Any) -> Array:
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


def checked_change(change: Any) -> Callable[[Array, Mapping[str, Array]], Array]:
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
