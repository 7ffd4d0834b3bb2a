"""Several documents in each row of tokens, so that little work is spent on padding."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_OPEN_ROWS = 32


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
