"""Entries as tokens, with one BOS and one EOS token however they spell them, and documents as rows of tokens.

A document's first token never *counts*, since its activations are unlike all others. Of a chat, only those count on
which the model predicts a token of the assistant's: from the last of its header to the last of its reply. So the loss
on them is that of fine-tuning.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbil.errors import DataError, InputError
from jaxbil.language.text import chats
from jaxbil.language.text.characters import partial_spelling
from jaxbil.language.text.entries import Chat, Entry

_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1_000_000
_END_CHARACTERS = 200


_SHORTEST_ROW = 16
_LONGEST_TOKEN = 256  # in characters

_OPEN_ROWS = 32
PADDING = -1  # in place of a document's number


class Encoding(NamedTuple):
    """An entry's `tokens`, and which of them only `frame` it: its BOS token, and any that the tokenizer added.

    `counted` is None if all but the first count. `replying` is what would count of a chat if only the assistant did.
    """

    tokens: list[int]
    frame: list[int]
    counted: np.ndarray | None = None
    replying: np.ndarray | None = None


def encodings(entries: Iterable[Entry], tokenizer: Any, context: int | None = None) -> Iterator[Encoding]:
    """With a `context`, they may end anywhere past it."""
    # No token is this long, so the cut spares the tokenizer whole books and changes nothing.
    longest = None if context is None else _LONGEST_TOKEN * context
    turns = functools.cache(lambda: chats.AssistantTurns(tokenizer))
    frame = functools.cache(lambda: tokenizer("")["input_ids"])
    runs: Iterable[tuple[type, Iterator[Any]]] = itertools.groupby(entries, type)
    for kind, alike in runs:
        if issubclass(kind, str):
            yield from _of_texts((text[:longest] for text in alike), tokenizer)
        elif issubclass(kind, Chat):
            yield from (_of_chat(chat, tokenizer, turns, longest) for chat in alike)
        else:
            for ids in alike:
                tokens = _unpadded(_checked(ids, tokenizer), tokenizer, frame())[:longest].tolist()
                yield Encoding(tokens, _bos_of(tokens, tokenizer))


def encoded(entries: Iterable[Entry], tokenizer: Any) -> Iterator[tuple[list[int], list[int]]]:
    """Each one's tokens and its frame."""
    return ((tokens, frame) for tokens, frame, *_ in encodings(entries, tokenizer))


def _of_texts(texts: Iterable[str], tokenizer: Any) -> Iterator[Encoding]:
    for some in _in_groups(texts):
        rows = tokenizer(some, return_special_tokens_mask=True, verbose=False)
        for tokens, added in zip(rows["input_ids"], rows["special_tokens_mask"], strict=True):
            yield _framed_once(tokens, added, tokenizer.bos_token_id)


def _of_chat(chat: Chat, tokenizer: Any, turns: Callable[[], chats.AssistantTurns], longest: int | None) -> Encoding:
    text = chats.written(chat.messages, tokenizer)
    found = tokenizer(text[:longest], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = found["input_ids"]
    starts, ends = np.reshape(found["offset_mapping"], (-1, 2)).T
    replying = np.zeros(len(tokens), bool)
    with contextlib.suppress(*[InputError] * chat.every_turn):  # which needs no turns
        for start, end in turns().spans(chat.messages, text):
            replying[1:-1] |= (ends[2:] > start) & (starts[2:] < end)
    return Encoding(tokens, _bos_of(tokens, tokenizer), None if chat.every_turn else replying, replying)


def _bos_of(tokens: list[int], tokenizer: Any) -> list[int]:
    """The frame of tokens to which the tokenizer has added nothing."""
    return [int(token == tokenizer.bos_token_id) for token in tokens[:1]] + [0] * (len(tokens) - 1)


def _checked(ids: np.ndarray, tokenizer: Any) -> np.ndarray:
    for token in (int(ids.min(initial=0)), int(ids.max(initial=0))):
        if not 0 <= token < 2**31 or tokenizer.convert_ids_to_tokens(token) is None:
            raise DataError(
                f"The row of token ids that begins with {ids[:8].tolist()} has {token}, outside the vocabulary of "
                f"{len(tokenizer):,}. Give ids from the model's own tokenizer, without ignored labels."
            )
    return ids


def _unpadded(ids: np.ndarray, tokenizer: Any, frame: Sequence[int]) -> np.ndarray:
    """Without a run of the padding or end token at either end, but for one that belongs to the tokenizer's `frame`.

    A lone end token stays, since it may just as well start or close a text.
    """
    pad, eos = tokenizer.pad_token_id, tokenizer.eos_token_id

    def padding(row: np.ndarray, own: Sequence[int]) -> int:
        token = int(row[0]) if len(row) else None
        if token is None or token not in (pad, eos):
            return 0
        run = int(np.append(row != token, True).argmax())
        return 0 if run == 1 and token == eos else run - (token in own)

    ids = ids[padding(ids, frame[:1] if tokenizer.bos_token_id in frame else ()) :]
    return ids[: len(ids) - padding(ids[::-1], frame[-1:] if eos in frame else ())]


def as_texts(entries: Iterable[Entry], tokenizer: Any) -> Iterator[str | Chat]:
    """With each row of ids as the text that would give it."""
    frame = tokenizer("")["input_ids"]
    for entry in entries:
        if isinstance(entry, str | Chat):
            yield entry
            continue
        tokens = _unpadded(_checked(entry, tokenizer), tokenizer, frame).tolist()
        for end in (0, -1):
            if tokens and tokens[end] in frame:
                del tokens[end]
        yield tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def token_ids(text: Entry, tokenizer: Any) -> list[int]:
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

    def watch(self, texts: Iterable[Entry]) -> Iterator[Entry]:
        for text in texts:
            self.seen = self.seen or (isinstance(text, str) and self._is_mended(text))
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


def repeats_bos(tokens: Sequence[int], added: Sequence[int]) -> bool:
    """Whether a text spells out the BOS token that the tokenizer has `added`."""
    return len(tokens) > 1 and bool(added[0]) and not added[1] and tokens[0] == tokens[1]


def _framed_once(tokens: list[int], added: list[int], bos: int | None) -> Encoding:
    """A text may spell out the BOS or EOS token that the tokenizer adds. Then one of the two is enough."""
    if repeats_bos(tokens, added):
        del tokens[1], added[1]
    if len(tokens) > 1 and added[-1] and not added[-2] and tokens[-1] == tokens[-2]:
        del tokens[-2], added[-2]
    if tokens and tokens[0] == bos:  # also where the tokenizer adds none
        added[0] = 1
    return Encoding(tokens, added)


class Rows(NamedTuple):
    """Documents as a model reads them. Each field is [rows, length], and a row may hold several documents.

    Attributes:
        positions: count from 0 in each document, and are 0 on padding.
        documents: the number of the document at each place, or `PADDING`.
        counted: false on padding too.
    """

    tokens: np.ndarray
    positions: np.ndarray
    documents: np.ndarray
    counted: np.ndarray

    @classmethod
    def of(
        cls,
        documents: Sequence[Sequence[int] | np.ndarray],
        starts: Iterable[int],
        shape: tuple[int, int],
        first: int = 0,
        counted: Sequence[np.ndarray | None] = (),
    ) -> "Rows":
        """Each document begins at its place in the flattened rows, and they are numbered from `first`.

        `counted` is as in each one's `Encoding`, if it is given.
        """
        rows = cls(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, PADDING), np.ones(shape, bool))
        masks = counted or [None] * len(documents)
        for number, (document, start, mask) in enumerate(zip(documents, starts, masks, strict=True), first):
            places = slice(start, start + len(document))
            rows.tokens.flat[places] = document
            rows.positions.flat[places] = np.arange(len(document))
            rows.documents.flat[places] = number
            if mask is not None:
                rows.counted.flat[places] = mask
        return rows._replace(counted=rows.counted & (rows.positions > 0))

    @classmethod
    def numbered(cls, tokens: np.ndarray, positions: np.ndarray, counted: np.ndarray | None = None) -> "Rows":
        """With the documents numbered as they stand. Each must have two tokens, or it passes for padding."""
        begins = np.roll(positions, -1, 1) == 1
        numbers = begins.cumsum().reshape(begins.shape) - 1
        later = positions > 0
        return cls(tokens, positions, np.where(begins | later, numbers, PADDING), later if counted is None else counted)

    @property
    def followed(self) -> np.ndarray:
        """The counted tokens that have a next token in their document."""
        return self.counted & np.roll(self.positions > 0, -1, 1)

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

    def first(self, tokens: int) -> "Rows":
        """The first rows that together have that many tokens that count."""
        enough = int(np.searchsorted(self.counted.sum(1).cumsum(), tokens)) + 1
        return Rows(*(array[:enough] for array in self))

    def in_batches(self, rows: int) -> Iterator["Rows"]:
        """The last batch is padded, so that one shape compiles."""
        for start in range(0, len(self.tokens), rows):
            missing = ((0, max(0, start + rows - len(self.tokens))), (0, 0))
            fills = zip(self, (0, 0, PADDING, False), strict=True)
            yield Rows(*(np.pad(array[start : start + rows], missing, constant_values=fill) for array, fill in fills))


def batches(
    texts: Iterable[Entry], tokenizer: Any, context: int, size: int, *, skip: int = 0, multiple: int = 1
) -> Iterator[Rows]:
    """Batches of a document a row, with about `size` tokens and a `multiple` of rows, after the first `skip` documents.

    Rows are as long as a power of two or the `context`, so that few shapes compile.
    """

    def shape(longest: int) -> tuple[int, int]:
        length = min(context, max(_SHORTEST_ROW, 1 << (longest - 1).bit_length()))
        return max(1, size // length // multiple) * multiple, length

    rows: list[tuple[list[int], np.ndarray | None]] = []
    longest = 1
    for tokens, _, counted, _ in encodings(itertools.islice(texts, skip, None), tokenizer, context):
        if len(rows) >= shape(max(longest, len(tokens)))[0]:
            yield _padded(rows, shape(longest), skip)
            skip += len(rows)
            rows = []
            longest = 1
        # Even an empty document has a place, so that it is counted off.
        rows.append((tokens[:context] or [0], None if counted is None else counted[:context]))
        longest = max(longest, len(tokens))
    if rows:
        yield _padded(rows, shape(longest), skip)


def _padded(rows: Sequence[tuple[list[int], np.ndarray | None]], shape: tuple[int, int], first: int) -> Rows:
    documents, counted = zip(*rows, strict=True)
    return Rows.of(documents, range(0, len(rows) * shape[1], shape[1]), shape, first, counted)


def end_to_end(texts: Iterable[Entry], tokenizer: Any, context: int) -> np.ndarray:
    """All tokens in one line, cut into full rows, for training."""
    tokens = np.fromiter(itertools.chain.from_iterable(ids for ids, _ in encoded(texts, tokenizer)), np.int32)
    return tokens[: len(tokens) // context * context].reshape(-1, context)


def spellings(tokenizer: Any, tokens: Iterable[int]) -> list[str]:
    """Each token as it reads inside a text, with its leading space. A part of a character is named by its bytes."""
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    start = len(tokenizer.decode(anchor))

    def spelling(token: int) -> str:
        word = tokenizer.decode([*anchor, token], clean_up_tokenization_spaces=False)[start:]
        return (partial_spelling(tokenizer.convert_ids_to_tokens(token)) or word) if "\ufffd" in word else word

    return [spelling(int(token)) for token in tokens]


def pack(
    documents: Sequence[Sequence[int] | np.ndarray], length: int, counted: Sequence[np.ndarray | None] = ()
) -> Rows:
    """The documents, of at most `length` tokens, in few rows, so that little work is spent on padding."""
    starts = _starts(map(len, documents), length)
    return Rows.of(documents, starts, (int(starts.max(initial=0)) // length + 1, length), counted=counted)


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
