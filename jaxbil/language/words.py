"""Tokens that the user names, and the directions of the residual stream that raise their logits."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language.model.parts import Head
from jaxbil.language.model.transformer import Transformer, parts_of
from jaxbil.language.passes import LOGIT_BATCH_TOKENS, ForwardPass, checked_context
from jaxbil.language.text.characters import is_partial, partial_token
from jaxbil.language.text.tokens import pack, spellings
from jaxbil.tensor.arrays import einsum

_log = logging.getLogger(__name__)

_MINUS = " - "
# Some tokenizers put a space before a text, so a word is read after one of these, whichever it does not merge with.
_BEFORE = ("\n", "a", "0", "")
_RANDOM_LENGTH = 16


class Logit(NamedTuple):
    """That of `token`, less that of `minus` or, without one, less the vocabulary's mean."""

    token: int
    minus: int | None = None

    @classmethod
    def of(cls, lm: Transformer, words: str, minus: str | None = None) -> "Logit":
        """`words` is one token as it is spelt in running text, or two as in " bad - good"."""
        if not isinstance(words, str) or not isinstance(minus, str | None):
            raise InputError(f"Expected a word; got {minus if isinstance(words, str) else words!r}.")
        if minus is None and _MINUS in words:
            words, _, minus = words.partition(_MINUS)
            if words.startswith(" ") and _are_alike(words, minus):
                minus = " " + minus.lstrip(" ")
        if minus is None:
            return cls(*_tokens(lm.tokenizer, words))
        groups = [(words, minus)] if _are_alike(words, minus) else [(words,), (minus,)]
        logit = cls(*(token for group in groups for token in _tokens(lm.tokenizer, *group)))
        if logit.token == logit.minus:
            raise InputError(f"{words + _MINUS + minus!r} subtracts a token from itself. Give two different tokens.")
        return logit

    def as_pair(self) -> tuple[int, int]:
        """For an array, with -1 in place of None."""
        return self.token, -1 if self.minus is None else self.minus

    def label(self, lm: Transformer) -> str:
        words = spellings(lm.tokenizer, [token for token in self if token is not None])
        return _MINUS.join(f"“{word}”".replace("\n", "↵") for word in words)

    def __call__(self, logits: Array) -> Array:
        return logits[self.token] - (logits.mean() if self.minus is None else logits[self.minus])

    def row(self, lm: Transformer) -> np.ndarray:
        """Of the unembedding. What all logits share changes no probability, so it is taken out."""
        return _row(lm, self.token) - _row(lm, self.minus)


def directions(lm: Transformer, logits: Sequence[Logit]) -> list[np.ndarray]:
    """Of the residual stream, before the final norm. A lone token's lacks the part that all common words have.

    Without that, the direction of " not" would mostly be that of " the".
    """
    rows = [logit.row(lm) for logit in logits]
    if any(logit.minus is None for logit in logits):
        common = common_words(lm)
        rows = [row - (logit.minus is None) * (row @ common) * common for logit, row in zip(logits, rows, strict=True)]
    return [_through_final_norm(lm, row) for row in rows]


def common_words(lm: Transformer) -> np.ndarray:
    """The unit vector from the unembedding's mean row to its mean under the model's own probabilities.

    Those are taken after random tokens, where the model knows only which words are common. So no text is needed.
    """
    context = checked_context(lm, None)
    length = min(context, _RANDOM_LENGTH)
    vocabulary = min(lm.config.n_vocab, len(lm.tokenizer))  # further rows are padding
    documents = np.random.default_rng(0).integers(vocabulary, size=(LOGIT_BATCH_TOKENS // length, length))
    forward = ForwardPass(lm)
    rows = pack(list(documents), context)
    total = sum(
        _expected_rows(forward.parts.head, forward.embed(batch).final(), batch.counted)
        for batch in forward.batches(rows, LOGIT_BATCH_TOKENS)
    )
    common = np.asarray(total) / int(rows.counted.sum()) - _row(lm, None)
    return common / (np.linalg.norm(common) or 1)


@jax.jit
def _expected_rows(head: Head, x: Array, counted: Array) -> Array:
    probabilities = jax.nn.softmax(head(x)).sum((0, 1), where=counted[..., None])
    return einsum("v,vi->i", probabilities, head.unembedding.matrix)


def unembedding(lm: Transformer, word: str, minus: str | None) -> np.ndarray:
    return directions(lm, [Logit.of(lm, word, minus)])[0]


def _are_alike(first: str, second: str) -> bool:
    """Two words share their leading space, as do two marks. A word and a full stop do not."""
    return first.lstrip(" ")[:1].isalnum() == second.lstrip(" ")[:1].isalnum()


def _tokens(tokenizer: Any, *words: str) -> list[int]:
    """As they are spelt. Only if that leaves no token to mean do they get a space, and then all of them."""
    spaced = [" " + word if word[:1].strip() else word for word in words]
    exact, with_space = ([_token(tokenizer, word) for word in some] for some in (words, spaced))
    for tokens in (exact, with_space):
        if len(found := [token for token in tokens if token is not None]) == len(words):
            if words[0].isalpha() and None not in with_space and found != with_space:
                _log.warning("%r is read with no space before it. The word in a sentence is %r.", words[0], spaced[0])
            return found
    word = words[exact.index(None)]
    remedy = f"For a difference, put spaces around the minus: {_MINUS!r}." if "-" in word else "Give its first token."
    if with_space[exact.index(None)] is not None:
        remedy = "It is one with a space before it, which the other word is not. Choose two that begin alike."
    raise InputError(f"{word!r} is not one token, but {spellings(tokenizer, _ids(tokenizer, word))}. {remedy}")


def _token(tokenizer: Any, word: str) -> int | None:
    """The one token that `word` is in running text, in any letter case that the tokenizer does not tell apart."""
    if is_partial(word):
        return partial_token(tokenizer, word)
    if not _ids(tokenizer, " "):
        # WordPiece drops spaces. A whole word comes first, so a piece that is also a word needs its name, as in ##s.
        alone = _ids(tokenizer, word)
        if len(alone) == 1 and spellings(tokenizer, alone)[0].strip().lower() == word.strip().lower():
            return alone[0]
        if word.startswith("##"):
            return tokenizer.get_vocab().get(word)
    for before in _BEFORE:
        tokens = _ids(tokenizer, before + word)
        is_one = bool(tokens) and tokens[:-1] == _ids(tokenizer, before)
        if is_one and spellings(tokenizer, tokens[-1:])[0].lower() == word.lower():
            return tokens[-1]
    return None


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False)["input_ids"]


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
