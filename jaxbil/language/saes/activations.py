"""Activations on disk, read back as shards that each mix the whole text.

The model's forward pass costs more than an SAE's step, so it runs once, whatever the epochs. Training on each buffer
several times would need no disk, but would show an SAE the same few documents many times in a row.

A buffer of consecutive tokens is shuffled and written as a block. A shard takes one slice of every block, and is as
large as a block. So memory holds a few blocks, however long the text is.
"""

import collections
import dataclasses
import itertools
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import jax
import numpy as np
from tqdm import tqdm

from jaxbil.errors import DataError, StorageError
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.passes import ForwardPass
from jaxbil.language.saes.config import TRAINED_POINTS
from jaxbil.language.text.tokens import Rows
from jaxbil.runtime import hosts
from jaxbil.storage.files import write_atomically

_BATCHES_A_SHARD = 32

_ROUNDING = 1e-5  # of a token's length: a smaller spread is noise


@dataclasses.dataclass(frozen=True)
class Shards:
    """`count` shards, and as many blocks, of `tokens` each."""

    count: int
    tokens: int

    @classmethod
    def of(cls, tokens: int, batch_size: int, multiple: int = 1) -> Self:
        """Whole batches in a `multiple` of equal shards. That leaves a few percent of a long text unused at most."""
        batches = tokens // batch_size
        count = math.ceil(batches / _BATCHES_A_SHARD / multiple) * multiple
        return cls(count, batches // count * batch_size)


def token_bytes(width: int) -> int:
    return len(TRAINED_POINTS) * width * np.dtype(np.float32).itemsize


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
        buffer = np.empty((self.shards.tokens, len(TRAINED_POINTS), self.width), np.float32)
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
        shard = np.empty((self.shards.tokens, len(TRAINED_POINTS), self.width), np.float32)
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
        shape = (stop - start, len(TRAINED_POINTS), self.width)
        path = self._path(block)
        try:
            values = np.fromfile(path, np.float32, math.prod(shape), offset=start * token_bytes(self.width))
            return values.reshape(shape)
        except (OSError, ValueError) as error:
            raise StorageError(f"Cannot read {path}: {error}. Run again, which writes it anew.") from error

    def _path(self, block: int) -> Path:
        return self.folder / f"block-{block}.f32"


def fill(spool: Spool, lm: Transformer, layer: int, rows: Rows, progress: bool) -> None:
    """Write the blocks that the spool lacks. The model does not read again what an interrupted run has written."""
    written = hosts.from_lead(spool.written_tokens)
    if written == spool.tokens:
        return
    hidden = not (progress and hosts.is_lead())
    with tqdm(desc="Activations", total=spool.tokens, initial=written, unit=" tokens", disable=hidden) as bar:
        forward = ForwardPass(lm)
        limits = hosts.from_lead(lambda: forward.limits(rows, layer))
        pieces = _pieces(forward, layer, limits, rows, range(written, spool.tokens), bar)
        if hosts.is_lead():
            spool.extend(pieces)
        else:
            collections.deque(pieces, maxlen=0)


def _pieces(
    forward: ForwardPass, layer: int, limits: np.ndarray, rows: Rows, wanted: range, bar: tqdm
) -> Iterator[np.ndarray]:
    """The `wanted` ones of the counted tokens, as [tokens, points, width]."""
    host = jax.process_index() if hosts.several_hosts() else 0
    batches = _batches(forward, rows, wanted)
    while turn := list(itertools.islice(batches, hosts.host_count())):
        share = _read(forward, layer, limits, *turn[host]) if host < len(turn) else None
        for piece in hosts.from_each(share):  # to every host, so that all stop at the same error
            if piece is None:
                continue
            if not np.isfinite(piece).all():
                raise DataError(
                    f"The model's activations at layer {layer} are not all finite, so no SAE can train on them. "
                    "Check the model's weights, or choose an earlier layer."
                )
            bar.update(len(piece))
            yield piece


def _batches(forward: ForwardPass, rows: Rows, wanted: range) -> Iterator[tuple[Rows, slice]]:
    """Each batch that has `wanted` tokens, and which of its counted ones those are."""
    stop = 0
    # Batches are cut from the first row even on resuming, since other batches could round otherwise.
    for batch in forward.batches(rows):
        start = stop
        stop += int(batch.counted.sum())
        if stop > wanted.start and start < wanted.stop:
            yield batch, slice(max(0, wanted.start - start), wanted.stop - start)


def _read(forward: ForwardPass, layer: int, limits: np.ndarray, batch: Rows, tokens: slice) -> np.ndarray:
    """Others of the batch repeat in place of its outlying tokens, so that the spool's size is known beforehand."""
    [values] = forward.counted(batch, layer, limits, TRAINED_POINTS)
    usual = np.stack(values, 1)
    return np.resize(usual, (int(batch.counted.sum()), *usual.shape[1:]))[tokens]


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Each field has the points as its first axis. Shards are [tokens, points, width]."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, shard: np.ndarray) -> Self:
        median = np.median(shard, 0)
        spread = np.median(_lengths(shard - median), 0)
        for point, is_constant in zip(TRAINED_POINTS, spread <= _ROUNDING * _lengths(median), strict=True):
            if is_constant:
                raise DataError(
                    f"{point} is the same on most tokens, so an SAE has nothing to learn. "
                    "Give more varied text, or choose another layer."
                )
        mean = shard.mean(0, dtype=np.float64).astype(np.float32)
        return cls(mean, np.sqrt(np.mean(_lengths(shard - mean) ** 2, 0) / shard.shape[-1]))

    def __call__(self, shard: np.ndarray) -> np.ndarray:
        unit = shard - self.mean
        unit /= self.scale[:, None]
        return unit


def _lengths(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...w,...w->...", x, x, dtype=np.float64))
