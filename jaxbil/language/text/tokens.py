"""Documents as rows of tokens."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbil.language.text.tokens_tokenizing import encoded

_SHORTEST_ROW = 16
_LONGEST_TOKEN = 256  # in characters


class Batch(NamedTuple):
    """A document a row, padded on the right. As in `Rows`, padding and first tokens are not `counted`."""

    tokens: np.ndarray
    counted: np.ndarray
    lengths: np.ndarray
    first_document: int

    @property
    def documents(self) -> int:
        return len(self.lengths)


def batches(
    texts: Iterable[str], tokenizer: Any, context: int, size: int, *, skip: int = 0, multiple: int = 1
) -> Iterator[Batch]:
    """Batches of about `size` tokens, with a `multiple` of rows, after the first `skip` documents.

    Rows are as long as a power of two or the `context`, so that few shapes compile.
    """

    def shape(longest: int) -> tuple[int, int]:
        length = min(context, max(_SHORTEST_ROW, 1 << (longest - 1).bit_length()))
        return max(1, size // length // multiple) * multiple, length

    rows: list[list[int]] = []
    longest = 1
    for tokens, _ in encoded(shortened_for(context, itertools.islice(texts, skip, None)), tokenizer):
        if len(rows) >= shape(max(longest, len(tokens)))[0]:
            yield _padded(rows, shape(longest), skip)
            skip += len(rows)
            rows = []
            longest = 1
        rows.append(tokens[:context])
        longest = max(longest, len(tokens))
    if rows:
        yield _padded(rows, shape(longest), skip)


def shortened_for(context: int, texts: Iterable[str]) -> Iterator[str]:
    """No token is this long, so the cut spares the tokenizer whole books and changes nothing."""
    return (text[: _LONGEST_TOKEN * context] for text in texts)


def _padded(rows: Sequence[list[int]], shape: tuple[int, int], first_document: int) -> Batch:
    tokens = np.zeros(shape, np.int32)
    counted = np.zeros(shape, bool)
    for row, own in enumerate(rows):
        tokens[row, : len(own)] = own
        counted[row, 1 : len(own)] = True
    return Batch(tokens, counted, np.array([len(own) for own in rows]), first_document)


def packed(texts: Iterable[str], tokenizer: Any, context: int) -> np.ndarray:
    """All tokens end to end, cut into full rows."""
    tokens = np.fromiter(itertools.chain.from_iterable(own for own, _ in encoded(texts, tokenizer)), np.int32)
    return tokens[: len(tokens) // context * context].reshape(-1, context)


def spellings(tokenizer: Any, tokens: Iterable[int]) -> list[str]:
    """Each token as it reads inside a text, with its leading space."""
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    start = len(tokenizer.decode(anchor))
    return [tokenizer.decode([*anchor, int(token)], clean_up_tokenization_spaces=False)[start:] for token in tokens]
