"""Tokens that the user names, and the directions of the residual stream that raise their logits."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbil.data.tokens import spellings
from jaxbil.errors import InputError
from jaxbil.lm.transformer import Transformer, parts_of

_MINUS = " - "


class Logit(NamedTuple):
    """That of `token`, less that of `minus` or, without one, less the vocabulary's mean."""

    token: int
    minus: int | None = None

    @classmethod
    def of(cls, lm: Transformer, words: str) -> "Logit":
        """`words` is one token as it is spelt, or two as in " bad - good". The second starts as the first does."""
        if not isinstance(words, str) or _MINUS not in words:
            return cls(token_of(lm, words, literal=True))
        word, _, minus = words.partition(_MINUS)
        minus = " " + minus.lstrip(" ") if word.startswith(" ") else minus
        logit = cls(token_of(lm, word, literal=True), token_of(lm, minus, literal=True))
        if logit.token == logit.minus:
            raise InputError(f"{words!r} subtracts a token from itself. Give two different tokens.")
        return logit

    def label(self, lm: Transformer) -> str:
        words = spellings(lm.tokenizer, [token for token in self if token is not None])
        return _MINUS.join(f"“{word}”".replace("\n", "↵") for word in words)

    def direction(self, lm: Transformer) -> np.ndarray:
        """What all logits share changes no probability, so it is taken out."""
        return _through_final_norm(lm, _row(lm, self.token) - _row(lm, self.minus))


def token_of(lm: Transformer, word: str, *, literal: bool = False) -> int:
    """The one token for `word` in the middle of a text. If `literal`, its own spelling comes first."""
    if not isinstance(word, str):
        raise InputError(f"Expected a word; got {word!r}.")
    texts = (word, " " + word.strip(), word.strip()) if literal else (" " + word.strip(), word)
    options = [lm.tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts]
    for tokens in options:
        if len(tokens) == 1 and _spells(spellings(lm.tokenizer, tokens)[0], word, literal):
            return tokens[0]
    remedy = f"For a difference, put spaces around the minus: {_MINUS!r}." if "-" in word else "Choose a commoner word."
    raise InputError(f"{word!r} is not one token, but {spellings(lm.tokenizer, options[0])}. {remedy}")


def _spells(spelling: str, word: str, literal: bool) -> bool:
    """Some tokenizers add a space of their own, or lower the case. A space that the user typed must be there."""
    if literal and not word.strip():
        return spelling == word
    lost_space = literal and word.startswith(" ") and not spelling.startswith(" ")
    return spelling.strip().lower() == word.strip().lower() and not lost_space


def unembedding(lm: Transformer, word: str, minus: str | None) -> np.ndarray:
    row = _row(lm, token_of(lm, word))
    return _through_final_norm(lm, row if minus is None else row - _row(lm, token_of(lm, minus)))


def _row(lm: Transformer, token: int | None) -> np.ndarray:
    """Of the unembedding. For None it is the mean row."""
    linear = parts_of(lm).head.unembedding
    axis = int(linear.transposed)
    if token is None:
        return np.asarray(jnp.mean(linear.weight, axis, jnp.float32))
    if token >= lm.config.n_vocab:
        raise InputError(f"The token {token} is outside the model's vocabulary. Use the model's own tokenizer.")
    return np.asarray(jnp.take(linear.weight, token, axis), np.float32)


def _through_final_norm(lm: Transformer, row: np.ndarray) -> np.ndarray:
    norm = parts_of(lm).head.norm
    return np.asarray(norm.centred(norm.gained(jnp.asarray(row))))
