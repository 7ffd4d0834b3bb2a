"""Passes of a language model over rows of packed documents, on all the devices of this host."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxbil import backends, devices, sharding
from jaxbil.data.packing import Rows, pack
from jaxbil.data.tokens import Batch
from jaxbil.errors import InputError
from jaxbil.lm.bilinear import TransformerConfig
from jaxbil.lm.stream import Stream
from jaxbil.lm.transformer import Transformer, parts_of
from jaxbil.tensor.arrays import as_count

USUAL_CONTEXT = 512
LOGIT_BATCH_TOKENS = 512  # the logits are [tokens, vocabulary]

_SHORTEST_PACKED_ROW = 256  # shorter rows have too little padding to pay for packing


def checked_context(lm: Transformer, context: int | None) -> int:
    """How many tokens of each document are read. A modern model's full context would cost too much by default."""
    limit = lm.config.n_ctx
    if context is None:
        return limit if isinstance(lm.config, TransformerConfig) else min(limit, USUAL_CONTEXT)
    if as_count("context", context, limit) < 2:
        raise InputError("context must be at least 2 tokens, since each document's first is left out.")
    return int(context)


class Reader:
    """Runs `lm` on rows of tokens."""

    def __init__(self, lm: Transformer) -> None:
        self.parts = parts_of(sharding.on_devices(lm))
        self._vocabulary = lm.config.n_vocab

    def batches(self, rows: Rows, tokens: int | None = None) -> Iterator[Rows]:
        """Of about that many `tokens` for each device."""
        tokens = tokens or backends.current().batch_tokens
        return rows.in_batches(max(1, tokens // rows.tokens.shape[1]) * jax.local_device_count())

    def embed(self, batch: Rows) -> Stream:
        if (highest := batch.tokens.max()) >= self._vocabulary:
            raise InputError(
                f"The tokenizer gave the token {highest}, outside the vocabulary of {self._vocabulary}. "
                "Use the model's own tokenizer."
            )
        placed: Any = devices.place(batch, devices.SPLIT)
        return Stream.embed(self.parts, placed.tokens, placed.positions)

    def counted(self, rows: Rows, layer: int, points: Sequence[str]) -> Iterator[list[np.ndarray]]:
        """Batch by batch, the values at that layer's `points` on the counted tokens, each [tokens, width]."""
        for batch in self.batches(rows):
            yield [np.asarray(value)[batch.counted] for value in self.embed(batch).up_to(layer).read(points)]

    def padded(self, batch: Batch, layer: int, points: Sequence[str]) -> list[Array]:
        """The values at that layer's `points` for a batch of one document a row, each [rows * length, width]."""
        rows, length = batch.tokens.shape
        if length < _SHORTEST_PACKED_ROW:
            positions = np.broadcast_to(np.arange(length, dtype=np.int32), (rows, length))
            values = self.embed(Rows(batch.tokens, positions)).up_to(layer).read(points)
            return [value.reshape(rows * length, -1) for value in values]

        packed, starts = pack([row[:size] for row, size in zip(batch.tokens, batch.lengths, strict=False)], length)
        pieces = [self.embed(some).up_to(layer).read(points) for some in self.batches(packed, length)]
        places = np.zeros((rows, length), int)  # padding repeats some token, and is never counted
        places[: batch.documents] = starts[:, None] + np.minimum(np.arange(length), batch.lengths[:, None] - 1)
        joined = (np.concatenate(by_batch) for by_batch in zip(*pieces, strict=True))
        unpacked: list[Any] = [value.reshape(-1, value.shape[-1])[places.ravel()] for value in joined]
        return devices.place(unpacked, devices.SPLIT)
