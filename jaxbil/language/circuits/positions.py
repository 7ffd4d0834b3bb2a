"""Which positions of a text count in an output's scores, contexts and ablations."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from jaxbil.errors import InputError, suggest
from jaxbil.language.model.parts import Head
from jaxbil.language.passes import ForwardPass
from jaxbil.language.text.documents import as_documents
from jaxbil.language.text.entries import Entry
from jaxbil.language.text.tokens import Rows
from jaxbil.language.words import Logit

ALL, LAST, LIKELY = NAMED = ("all", "last", "likely")
MASK = "mask"

LIKELY_SHARE = 0.1  # of the positions. They hold nearly all of a word's probability

_TILE = 128

Mask = Callable[[np.ndarray], Any]  # from a document's tokens to a truth value for each


@dataclasses.dataclass(frozen=True)
class Positions:
    """Of the `kind` "likely", the first outputs have `logits`, and count from their `floors` up. Others count always.

    The floors are log-probabilities, which the text sets. The kinds "last" and "mask" have a `mask`.
    """

    kind: str = ALL
    logits: tuple[Logit, ...] = ()
    floors: np.ndarray | None = None
    mask: Mask | None = None

    def kind_of(self, feature: int) -> str:
        return ALL if self.kind == LIKELY and feature >= len(self.logits) else self.kind

    def chosen(self, forward: ForwardPass, batch: Rows) -> np.ndarray:
        """[places of the flattened batch, columns], where `column` gives each output's."""
        chosen = np.ones((batch.tokens.size, len(self.logits) + 1), bool)
        if self.kind == LIKELY:
            chosen[:, :-1] = self.likelihoods(forward, batch) >= self.floors
        elif self.mask is not None:
            places = batch.by_document(np.arange(batch.tokens.size))
            for its_places, tokens in zip(places, batch.by_document(batch.tokens), strict=True):
                chosen[its_places, 0] = self.mask(tokens)
        if self.kind == LAST:
            chosen[:, 0] = _last_of_each(batch, chosen[:, 0] & batch.counted.ravel())
        return chosen

    def column(self, feature: Any) -> Any:
        return np.minimum(feature, len(self.logits))

    def likelihoods(self, forward: ForwardPass, batch: Rows) -> np.ndarray:
        """[places, logits]: the log-probability that the token, or either of a difference's two, comes next.

        Below the floors it may be only an upper bound, so that most places need no logits of the whole vocabulary.
        """
        head = forward.parts.head
        pairs = np.array([logit.as_pair() for logit in self.logits])

        def with_bounds(rows: Rows) -> list[Array]:
            x = forward.final(rows)
            return [x, _upper_bounds(head, x, rows.tokens, pairs)]

        x, found = map(np.array, forward.by_token(batch, with_bounds))
        may_be_likely = np.any(found >= (-np.inf if self.floors is None else self.floors), 1)
        places = np.flatnonzero(may_be_likely & batch.counted.ravel())
        for tile in tiles(places):
            found[tile] = _log_probabilities(head, x[tile], pairs)
        return found


def tiles(places: np.ndarray) -> np.ndarray:
    """The places in rows of one length, so that one small shape compiles. Repeats fill the last row."""
    return np.resize(places, (-(-len(places) // _TILE), _TILE))


def _either(logits: Array, pairs: Array) -> Array:
    return jax.nn.logsumexp(jnp.where(pairs >= 0, logits, -jnp.inf), -1)


@jax.jit
def _log_probabilities(head: Head, x: Array, pairs: Array) -> Array:
    logits = head(x)
    return _either(logits[:, pairs], pairs) - jax.nn.logsumexp(logits, -1, keepdims=True)


@jax.jit
def _upper_bounds(head: Head, x: Array, tokens: Array, pairs: Array) -> Array:
    """No probability exceeds its odds against another token. The best rival is usually one of the text's own."""
    logits = head.for_tokens(pairs.ravel())(x).reshape(*x.shape[:-1], *pairs.shape)
    rivals = jax.vmap(lambda row, its_own: head.for_tokens(its_own)(row).max(-1, keepdims=True))(x, tokens)
    return _either(logits, pairs) - rivals


def _last_of_each(batch: Rows, candidates: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(candidates)
    last = np.zeros_like(candidates)
    last[places[np.diff(batch.documents.ravel()[places], append=-1) != 0]] = True
    return last


def positions_of(choice: str | Mask | None, logits: tuple[Logit, ...], tokenizer: Any) -> Positions:
    """`logits` are those of the outputs that are tokens. By default these count where they are likely."""
    if callable(choice):
        return Positions(MASK, mask=_checked(choice))
    if choice is None:
        choice = LIKELY if logits else ALL
    if choice not in NAMED:
        raise InputError(f"positions cannot be {choice!r}. {suggest(choice, NAMED)}")
    if choice == LIKELY:
        if not logits:
            raise InputError('Only a token can be likely, and no output is one. Choose the positions "all" or "last".')
        return Positions(LIKELY, logits)
    if choice == ALL:
        return Positions()
    closes_texts = tokenizer.eos_token_id in tokenizer("a")["input_ids"][-1:]
    return Positions(LAST, mask=lambda tokens: (tokens != tokenizer.eos_token_id) | (not closes_texts))


def mask_from(masks: Iterable[Any], texts: Sequence[Entry], tokenizer: Any, context: int) -> Mask:
    """From a row of truth values for each of the texts. That of a row of token ids covers its padding too."""
    masks = list(masks)
    if len(masks) != len(texts):
        raise InputError(f"positions has {len(masks):,} masks for {len(texts):,} documents. Give one for each.")
    by_tokens: dict[bytes, np.ndarray] = {}
    for text, document, mask in zip(texts, as_documents(texts, tokenizer, context), masks, strict=True):
        tokens = document.tokens
        if isinstance(text, np.ndarray):
            start = int((sliding_window_view(text, len(tokens)) == tokens).all(1).argmax())
            row = _as_mask(mask, text)[start : start + len(tokens)]
        else:
            row = _as_mask(np.atleast_1d(mask)[: context if document.is_cut else None], tokens)
        by_tokens[tokens.tobytes()] = row | by_tokens.get(tokens.tobytes(), False)  # repeats are one document
    return lambda tokens: by_tokens.get(tokens.astype("<i4").tobytes(), np.zeros(len(tokens), bool))


def _checked(mask: Mask) -> Mask:
    return lambda tokens: _as_mask(mask(tokens.copy()), tokens)


def _as_mask(values: Any, tokens: np.ndarray) -> np.ndarray:
    mask = np.asarray(values)
    if mask.shape != tokens.shape or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"A mask needs True or False for each token, with any that the tokenizer adds. For a document of "
            f"{len(tokens)} tokens, it has {mask.dtype} of shape {list(mask.shape)}."
        )
    return mask.astype(bool)
