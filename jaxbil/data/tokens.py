"""Documents as rows of tokens."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1_000_000
_SHORTEST_ROW = 16


class Batch(NamedTuple):
    """A document a row, padded on the right. `counted` is false on padding and on the BOS token."""

    tokens: np.ndarray
    counted: np.ndarray
    lengths: np.ndarray
    first_document: int

    @property
    def documents(self) -> int:
        return len(self.lengths)


def encoded(texts: Iterable[str], tokenizer: Any) -> Iterator[tuple[list[int], list[int]]]:
    """Each text's tokens, and which of them only frame it: its BOS token, and any that the tokenizer added."""
    for some in _in_groups(texts):
        rows = tokenizer(some, return_special_tokens_mask=True, verbose=False)
        for tokens, added in zip(rows["input_ids"], rows["special_tokens_mask"], strict=True):
            yield _framed_once(tokens, added, tokenizer.bos_token_id)


def token_ids(text: str, tokenizer: Any) -> list[int]:
    """One text's tokens, as `encoded` gives them."""
    tokens, _ = next(encoded([text], tokenizer))
    return tokens


def _in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """Enough texts to keep the tokenizer's threads busy, and few enough to bound its memory."""
    group: list[str] = []
    characters = 0
    for text in texts:
        group.append(text)
        characters += len(text)
        if len(group) == _TEXTS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
            yield group
            group = []
            characters = 0
    if group:
        yield group


def _framed_once(tokens: list[int], added: list[int], bos: int | None) -> tuple[list[int], list[int]]:
    """A text may spell out the BOS or EOS token that the tokenizer adds. Then one of the two is enough."""
    if len(tokens) > 1 and added[0] and not added[1] and tokens[0] == tokens[1]:
        del tokens[1], added[1]
    if len(tokens) > 1 and added[-1] and not added[-2] and tokens[-1] == tokens[-2]:
        del tokens[-2], added[-2]
    if tokens and tokens[0] == bos:  # also where the tokenizer adds none
        added[0] = 1
    return tokens, added


def batches(
    texts: Iterable[str], tokenizer: Any, context: int, size: int, *, skip: int = 0, multiple: int = 1
) -> Iterator[Batch]:
    """Batches of about `size` tokens, with a `multiple` of rows, after the first `skip` documents.

    Rows are as long as a power of two or the `context`, so that few shapes compile.
    """

    def shape(longest: int) -> tuple[int, int]:
        length = min(context, max(_SHORTEST_ROW, 1 << (longest - 1).bit_length()))
        return max(1, size // length // multiple) * multiple, length

    rows: list[tuple[list[int], list[int]]] = []
    longest = 1
    # No token is this long, so the cut spares the tokenizer whole books and changes nothing.
    texts = (text[: 256 * context] for text in itertools.islice(texts, skip, None))
    for tokens, added in encoded(texts, tokenizer):
        if len(rows) >= shape(max(longest, len(tokens)))[0]:
            yield _padded(rows, shape(longest), skip)
            skip += len(rows)
            rows = []
            longest = 1
        rows.append((tokens[:context], added))
        longest = max(longest, len(tokens))
    if rows:
        yield _padded(rows, shape(longest), skip)


def _padded(rows: Sequence[tuple[list[int], list[int]]], shape: tuple[int, int], first_document: int) -> Batch:
    tokens = np.zeros(shape, np.int32)
    counted = np.zeros(shape, bool)
    for row, (own, added) in enumerate(rows):
        tokens[row, : len(own)] = own
        counted[row, sum(added[:1]) : len(own)] = True
    return Batch(tokens, counted, np.array([len(own) for own, _ in rows]), first_document)


def packed(texts: Iterable[str], tokenizer: Any, context: int) -> np.ndarray:
    """All tokens end to end, cut into full rows."""
    tokens = np.fromiter(itertools.chain.from_iterable(own for own, _ in encoded(texts, tokenizer)), np.int32)
    return tokens[: len(tokens) // context * context].reshape(-1, context)


def spellings(tokenizer: Any, tokens: Iterable[int]) -> list[str]:
    """Each token as it reads inside a text, with its leading space."""
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    start = len(tokenizer.decode(anchor))
    return [tokenizer.decode([*anchor, int(token)], clean_up_tokenization_spaces=False)[start:] for token in tokens]
