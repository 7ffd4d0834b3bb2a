"""Activations on disk, read back as shards that each mix the whole text.

The model's forward pass costs more than an SAE's step, so it runs once, whatever the epochs. Training on each buffer
several times would need no disk, but would show an SAE the same few documents many times in a row.

A buffer of consecutive tokens is shuffled and written as a block. A shard takes one slice of every block, and is as
large as a block. So memory holds a few blocks, however long the text is.
"""

import dataclasses
import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np

from jaxbil.errors import StorageError
from jaxbil.language.saes.task_weights import POINTS
from jaxbil.storage.files import write_atomically

_BATCHES_A_SHARD = 32


@dataclasses.dataclass(frozen=True)
class Shards:
    """`count` shards, and as many blocks, of `tokens` each."""

    count: int
    tokens: int

    @classmethod
    def of(cls, tokens: int, batch_size: int) -> Self:
        """Whole batches in equal shards, which leaves a few percent of the tokens unused at most."""
        batches = tokens // batch_size
        count = math.ceil(batches / _BATCHES_A_SHARD)
        return cls(count, batches // count * batch_size)


def token_bytes(width: int) -> int:
    return len(POINTS) * width * np.dtype(np.float32).itemsize


@dataclasses.dataclass(frozen=True)
class Spool:
    """Each block is a file of raw float32, [tokens, points, width]."""

    folder: Path
    shards: Shards
    width: int

    @property
    def tokens(self) -> int:
        return self.shards.count * self.shards.tokens

    def written_tokens(self) -> int:
        """Those before the first block that is missing or cut short."""
        size = self.shards.tokens * token_bytes(self.width)
        for block in range(self.shards.count):
            if not self._path(block).is_file() or self._path(block).stat().st_size != size:
                return block * self.shards.tokens
        return self.tokens

    def extend(self, pieces: Iterable[np.ndarray]) -> None:
        """Write the missing blocks, from the tokens that follow the written ones."""
        block = self.written_tokens() // self.shards.tokens
        buffer = np.empty((self.shards.tokens, len(POINTS), self.width), np.float32)
        filled = 0
        for piece in pieces:
            while len(piece) and block < self.shards.count:
                taken = min(len(piece), len(buffer) - filled)
                buffer[filled : filled + taken] = piece[:taken]
                piece = piece[taken:]
                filled += taken
                if filled == len(buffer):
                    write_atomically(self._path(block), np.random.default_rng(block).permutation(buffer).tobytes())
                    block += 1
                    filled = 0

    def shard(self, index: int) -> np.ndarray:
        """[tokens, points, width], in the order of the blocks. The engine shuffles within it."""
        shard = np.empty((self.shards.tokens, len(POINTS), self.width), np.float32)
        filled = 0
        for block in range(self.shards.count):
            # Adding `block` staggers the rounding, so that the slices of every shard add up to its size exactly.
            start = (index * self.shards.tokens + block) // self.shards.count
            stop = ((index + 1) * self.shards.tokens + block) // self.shards.count
            shard[filled : filled + stop - start] = self._read(block, start, stop)
            filled += stop - start
        return shard

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self, block: int, start: int, stop: int) -> np.ndarray:
        shape = (stop - start, len(POINTS), self.width)
        path = self._path(block)
        try:
            values = np.fromfile(path, np.float32, math.prod(shape), offset=start * token_bytes(self.width))
            return values.reshape(shape)
        except (OSError, ValueError) as error:
            raise StorageError(f"Cannot read {path}: {error}. Run again, which writes it anew.") from error

    def _path(self, block: int) -> Path:
        return self.folder / f"block-{block}.f32"
