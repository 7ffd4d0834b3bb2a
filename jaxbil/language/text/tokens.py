"""Documents as rows of tokens."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1_000_000
_END_CHARACTERS = 200


_SHORTEST_ROW = 16
_LONGEST_TOKEN = 256  # in characters

_OPEN_ROWS = 32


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


class FrameWatch:
    """Notes whether any text that passes through it spells out a BOS or EOS token, so that `encoded` mends it."""

    def __init__(self, tokenizer: Any) -> None:
        self.seen = False
        self._tokenizer = tokenizer
        added = tokenizer.convert_ids_to_tokens(tokenizer("")["input_ids"])
        self._frames = tuple(filter(None, [*added, tokenizer.bos_token]))

    def watch(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            self.seen = self.seen or self._is_mended(text)
            yield text

    def _is_mended(self, text: str) -> bool:
        stripped = text.strip()
        if not (stripped.startswith(self._frames) or stripped.endswith(self._frames)):
            return False
        ends = f"{text[:_END_CHARACTERS]} {text[-_END_CHARACTERS:]}"
        plain = self._tokenizer(ends, return_special_tokens_mask=True, verbose=False)
        return next(encoded([ends], self._tokenizer)) != (plain["input_ids"], plain["special_tokens_mask"])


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


class Rows(NamedTuple):
    """Each is [rows, length]. `positions` count from 0 in each document, and are 0 on padding."""

    tokens: np.ndarray
    positions: np.ndarray

    @property
    def counted(self) -> np.ndarray:
        """Neither padding nor a document's first token, whose activations are unlike all others."""
        return self.positions > 0

    @property
    def followed(self) -> np.ndarray:
        """The counted tokens that have a next token in their document."""
        return self.counted & np.roll(self.counted, -1, 1)

    def in_batches(self, rows: int) -> Iterator["Rows"]:
        """The last batch is padded, so that one shape compiles."""
        for start in range(0, len(self.tokens), rows):
            missing = max(0, start + rows - len(self.tokens))
            yield Rows(*(np.pad(array[start : start + rows], ((0, missing), (0, 0))) for array in self))


def pack(documents: Sequence[Sequence[int] | np.ndarray], length: int) -> tuple[Rows, np.ndarray]:
    """The documents, of at most `length` tokens, in few rows; and where each begins in the flattened rows."""
    sizes = np.array([len(document) for document in documents])
    starts = _starts(sizes, length)
    rows = int(starts.max(initial=0)) // length + 1
    tokens = np.zeros(rows * length, np.int32)
    positions = np.zeros(rows * length, np.int32)
    for document, start in zip(documents, starts, strict=True):
        tokens[start : start + len(document)] = document
        positions[start : start + len(document)] = np.arange(len(document))
    return Rows(tokens.reshape(rows, length), positions.reshape(rows, length)), starts


def _starts(sizes: Iterable[int], length: int) -> np.ndarray:
    """Each document goes into the fullest open row that has room for it."""
    used_by_row: dict[int, int] = {}
    rows = 0
    starts = []
    for size in sizes:
        fitting = [row for row, used in used_by_row.items() if used + size <= length]
        row = max(fitting, key=used_by_row.__getitem__, default=rows)
        rows = max(rows, row + 1)
        starts.append(row * length + used_by_row.get(row, 0))
        used_by_row[row] = used_by_row.get(row, 0) + size
        if len(used_by_row) > _OPEN_ROWS:
            del used_by_row[max(used_by_row, key=used_by_row.__getitem__)]
    return np.array(starts, np.int64)
