"""Text as tokens, with one BOS and one EOS token however it spells them, and documents as rows of tokens."""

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
PADDING = -1  # in place of a document's number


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


class Rows(NamedTuple):
    """Documents as a model reads them. Each field is [rows, length], and a row may hold several documents.

    Attributes:
        positions: count from 0 in each document, and are 0 on padding.
        documents: the number of the document at each place, or `PADDING`.
    """

    tokens: np.ndarray
    positions: np.ndarray
    documents: np.ndarray

    @classmethod
    def of(
        cls,
        documents: Sequence[Sequence[int] | np.ndarray],
        starts: Iterable[int],
        shape: tuple[int, int],
        first: int = 0,
    ) -> "Rows":
        """Each document begins at its place in the flattened rows, and they are numbered from `first`."""
        rows = cls(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, PADDING))
        for number, (document, start) in enumerate(zip(documents, starts, strict=True), first):
            places = slice(start, start + len(document))
            rows.tokens.flat[places] = document
            rows.positions.flat[places] = np.arange(len(document))
            rows.documents.flat[places] = number
        return rows

    @classmethod
    def numbered(cls, tokens: np.ndarray, positions: np.ndarray) -> "Rows":
        """With the documents numbered as they stand. Each must have two tokens, or it passes for padding."""
        begins = np.roll(positions, -1, 1) == 1
        numbers = begins.cumsum().reshape(begins.shape) - 1
        return cls(tokens, positions, np.where(begins | (positions > 0), numbers, PADDING))

    @property
    def counted(self) -> np.ndarray:
        """Neither padding nor a document's first token, whose activations are unlike all others."""
        return self.positions > 0

    @property
    def followed(self) -> np.ndarray:
        """The counted tokens that have a next token in their document."""
        return self.counted & np.roll(self.counted, -1, 1)

    @property
    def span(self) -> range:
        """The numbers of its documents."""
        last = int(self.documents.max())
        return range(int(self.documents.min(initial=last, where=self.documents != PADDING)), last + 1)

    def by_document(self, values: np.ndarray) -> list[np.ndarray]:
        """Each document's part of `values`, which has an entry for each place."""
        numbers, starts, sizes = np.unique(self.documents, return_index=True, return_counts=True)
        found = zip(numbers, starts, sizes, strict=True)
        return [values.ravel()[start : start + size] for number, start, size in found if number != PADDING]

    def in_batches(self, rows: int) -> Iterator["Rows"]:
        """The last batch is padded, so that one shape compiles."""
        for start in range(0, len(self.tokens), rows):
            missing = ((0, max(0, start + rows - len(self.tokens))), (0, 0))
            fills = zip(self, (0, 0, PADDING), strict=True)
            yield Rows(*(np.pad(array[start : start + rows], missing, constant_values=fill) for array, fill in fills))


def batches(
    texts: Iterable[str], tokenizer: Any, context: int, size: int, *, skip: int = 0, multiple: int = 1
) -> Iterator[Rows]:
    """Batches of a document a row, with about `size` tokens and a `multiple` of rows, after the first `skip` documents.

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
        rows.append(tokens[:context] or [0])  # even an empty document has a place, so that it is counted off
        longest = max(longest, len(tokens))
    if rows:
        yield _padded(rows, shape(longest), skip)


def shortened_for(context: int, texts: Iterable[str]) -> Iterator[str]:
    """No token is this long, so the cut spares the tokenizer whole books and changes nothing."""
    return (text[: _LONGEST_TOKEN * context] for text in texts)


def _padded(documents: Sequence[list[int]], shape: tuple[int, int], first: int) -> Rows:
    return Rows.of(documents, range(0, len(documents) * shape[1], shape[1]), shape, first)


def end_to_end(texts: Iterable[str], tokenizer: Any, context: int) -> np.ndarray:
    """All tokens in one line, cut into full rows, for training."""
    tokens = np.fromiter(itertools.chain.from_iterable(ids for ids, _ in encoded(texts, tokenizer)), np.int32)
    return tokens[: len(tokens) // context * context].reshape(-1, context)


def spellings(tokenizer: Any, tokens: Iterable[int]) -> list[str]:
    """Each token as it reads inside a text, with its leading space."""
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    start = len(tokenizer.decode(anchor))
    return [tokenizer.decode([*anchor, int(token)], clean_up_tokenization_spaces=False)[start:] for token in tokens]


def pack(documents: Sequence[Sequence[int] | np.ndarray], length: int) -> Rows:
    """The documents, of at most `length` tokens, in few rows, so that little work is spent on padding."""
    starts = _starts(map(len, documents), length)
    return Rows.of(documents, starts, (int(starts.max(initial=0)) // length + 1, length))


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
