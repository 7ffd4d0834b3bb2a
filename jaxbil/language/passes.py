"""Passes of a language model over rows of packed documents, on all the devices of this host."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language import outliers
from jaxbil.language.model.stream import Stream
from jaxbil.language.model.transformer import Transformer, parts_of
from jaxbil.language.text.documents import as_documents
from jaxbil.language.text.entries import Entry
from jaxbil.language.text.tokens import PADDING, Rows, pack
from jaxbil.runtime import backends, devices
from jaxbil.tensor.arrays import as_count

T = TypeVar("T")

USUAL_CONTEXT = 512
LOGIT_BATCH_TOKENS = 512  # the logits are [tokens, vocabulary]
REMEMBERED_BYTES = 2**28

_REMEMBERED_TOKENS = 2**17  # more than a fit and its checks read, so a narrow model needs less memory
_SHORTEST_PACKED_ROW = 256  # shorter rows have too little padding to pay for packing


def checked_context(lm: Transformer, context: int | None) -> int:
    """How many tokens of each document are read. A modern model's full context would cost too much by default."""
    limit = lm.config.n_ctx
    if context is None:
        return limit if lm.config.reads_whole_context else min(limit, USUAL_CONTEXT)
    if as_count("context", context, limit) < 2:
        raise InputError("context must be at least 2 tokens, since each document's first is left out.")
    return int(context)


class ForwardPass:
    """Runs `lm` on rows of tokens.

    It remembers the stream that enters the layer to `keep`, for the latest documents. A later pass over those, or an
    edit, then skips the layers below.
    """

    def __init__(self, lm: Transformer, keep: int | None = None) -> None:
        self.parts = parts_of(devices.on_devices(lm))
        self.vocabulary = lm.config.n_vocab
        self._keep = keep
        self._memory: dict[tuple[str, bytes], Any] = {}
        self._bytes = 0
        self._most_bytes = min(REMEMBERED_BYTES, _REMEMBERED_TOKENS * lm.config.d_model * np.float32().nbytes)

    def batches(self, rows: Rows, tokens: int | None = None) -> Iterator[Rows]:
        """Of about that many `tokens` for each device."""
        tokens = tokens or backends.current().batch_tokens
        return rows.in_batches(max(1, tokens // rows.tokens.shape[1]) * jax.local_device_count())

    def embed(self, batch: Rows) -> Stream:
        if (highest := batch.tokens.max()) >= self.vocabulary:
            raise InputError(
                f"The tokenizer gave the token {highest}, outside the vocabulary of {self.vocabulary}. "
                "Use the model's own tokenizer."
            )
        placed: Any = devices.place((batch.tokens, batch.positions), devices.SPLIT)
        return Stream.embed(self.parts, *placed)

    def entering(self, batch: Rows, layer: int) -> Stream:
        if not layer or layer != self._keep:
            return self.embed(batch).up_to(layer)

        def compute() -> tuple[Array, Mapping[str, Array] | None]:
            stream = self.embed(batch).up_to(layer)
            return stream.x, stream.first

        x, first = self._remembered("entering", batch, compute)
        positions: Any = devices.place(batch.positions, devices.SPLIT)
        return Stream(self.parts, layer, x, positions, first)

    def final(self, batch: Rows) -> Array:
        """The stream after the last layer, which is remembered too."""
        return self._remembered("final", batch, lambda: self.entering(batch, self._keep or 0).final())

    def _remembered(self, name: str, batch: Rows, compute: Callable[[], T]) -> T:
        """`compute` gives arrays of [rows, length, ...], unless all these documents have been here under that name."""
        keys = [(name, tokens.tobytes()) for tokens in batch.by_document(batch.tokens)]
        places = batch.by_document(np.arange(batch.tokens.size))
        if keys and all(key in self._memory for key in keys):
            order = np.zeros(batch.tokens.shape, int)  # padding repeats some token, and is never counted
            order.flat[np.concatenate(places)] = np.arange(sum(map(len, places)))
            joined = jax.tree.map(lambda *parts: np.concatenate(parts)[order], *(self._memory[key] for key in keys))
            return devices.place(joined, devices.SPLIT)

        found = compute()
        flat = jax.tree.map(lambda array: np.asarray(array).reshape(-1, *array.shape[2:]), found)
        for key, its_places in zip(keys, places, strict=True):
            if key not in self._memory:
                self._memory[key] = jax.tree.map(operator.itemgetter(its_places), flat)
                self._bytes += devices.whole_bytes(self._memory[key])
        while self._bytes > self._most_bytes:
            self._bytes -= devices.whole_bytes(self._memory.pop(next(iter(self._memory))))
        return found

    def at_layers(
        self, batch: Rows, layers: Sequence[int], points: Sequence[str]
    ) -> Iterator[tuple[int, Array, list[Array]]]:
        """One pass up to the last of `layers`, which ascend: each one's sizes of the tokens, and values at `points`."""
        stream = self.entering(batch, layers[0])
        for layer in layers:
            stream, sizes, values = sized(stream.up_to(layer), points)
            yield layer, sizes, values

    def counted_at(
        self, batch: Rows, limits: Mapping[int, np.ndarray], points: Sequence[str]
    ) -> Iterator[tuple[int, Array, list[Array]]]:
        """As `at_layers` for the layers of the `limits`, with the tokens that count in place of their sizes."""
        for layer, sizes, values in self.at_layers(batch, sorted(limits), points):
            yield layer, outliers.counted_within(limits[layer], sizes, batch.counted), values

    def counted(self, rows: Rows, layer: int, limits: np.ndarray, points: Sequence[str]) -> Iterator[list[np.ndarray]]:
        """Batch by batch, the values at that layer's `points` on the tokens that count, each [tokens, width]."""
        for batch in self.batches(rows):
            [(_, counted, values)] = self.counted_at(batch, {layer: limits}, points)
            yield [np.asarray(value)[np.asarray(counted)] for value in values]

    def first_tokens(
        self, rows: Rows, layers: Sequence[int], points: Sequence[str] = ()
    ) -> Iterator[tuple[int, np.ndarray, list[np.ndarray]]]:
        """Each layer's limits, which the first tokens set, and its values at `points` on those of them that count."""
        found: dict[int, list[list[np.ndarray]]] = {layer: [] for layer in layers}
        for batch in self.batches(rows.first(outliers.TOKENS)):
            for layer, sizes, values in self.at_layers(batch, layers, points):
                found[layer].append([np.asarray(value)[batch.counted] for value in (sizes, *values)])
        for layer in layers:
            all_sizes, *joined = map(np.concatenate, zip(*found.pop(layer), strict=True))
            limits = outliers.limits_for(all_sizes, self.parts.layout.blocks[layer].after_mlp)
            counted = outliers.counted_within(limits, all_sizes, True)
            yield layer, limits, [value[counted] for value in joined]

    def limits(self, rows: Rows, layer: int) -> np.ndarray:
        [(_, limits, _)] = self.first_tokens(rows, [layer])
        return limits

    def values(self, batch: Rows, layer: int, points: Sequence[str]) -> list[Array]:
        """The values at that layer's `points`, each [rows * length, width]."""
        return self.by_token(batch, lambda rows: self.entering(rows, layer).read(points))

    def by_token(self, batch: Rows, compute: Callable[[Rows], list[Array]]) -> list[Array]:
        """Each array that `compute` gives for some rows, as [rows * length, n]. Long rows are packed for it."""
        rows, length = batch.tokens.shape
        if length < _SHORTEST_PACKED_ROW:
            return [value.reshape(rows * length, -1) for value in compute(batch)]

        packed = pack(batch.by_document(batch.tokens), length)
        pieces = [compute(some) for some in self.batches(packed, length)]
        starts = np.array([places[0] for places in packed.by_document(np.arange(packed.tokens.size))])
        # Padding repeats some token, and is never counted.
        numbers = np.unique(batch.documents[batch.documents != PADDING])
        places = starts[np.searchsorted(numbers, batch.documents)] + batch.positions
        joined = (np.concatenate(by_batch) for by_batch in zip(*pieces, strict=True))
        unpacked: list[Any] = [value.reshape(-1, value.shape[-1])[places.ravel()] for value in joined]
        return devices.place(unpacked, devices.SPLIT)


def sized(stream: Stream, points: Sequence[str] = ()) -> tuple[Stream, Array, list[Array]]:
    """`stream.advance(points)`, with the sizes of the tokens at that layer."""
    wanted = tuple(dict.fromkeys([*points, "mlp-raw", "mlp-out"]))
    later, values = stream.advance(wanted)
    at = dict(zip(wanted, values, strict=True))
    return later, outliers.sizes_of(stream.x, at["mlp-raw"], at["mlp-out"]), [at[point] for point in points]


def opening_loss(lm: Transformer, texts: Iterable[Entry]) -> tuple[float, int]:
    """The mean next-token loss on the `first_rows` of a text, and the number of tokens that it rests on."""
    rows = first_rows(texts, lm, checked_context(lm, None))
    if not rows.followed.any():
        raise InputError("A loss needs a document of three tokens, or a chat with a reply. Give a longer text.")
    forward = ForwardPass(lm)
    total = 0.0
    for batch in forward.batches(rows, LOGIT_BATCH_TOKENS):
        logits = forward.embed(batch).logits()
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, np.roll(batch.tokens, -1, 1))
        total += np.asarray(losses)[batch.followed].sum()
    return float(total / rows.followed.sum()), int(rows.followed.sum())


def first_rows(texts: Iterable[Entry], lm: Transformer, context: int) -> Rows:
    """Enough of the first documents to set the limits, where no sample has been drawn."""
    documents = []
    tokens = 0
    for document in as_documents(texts, lm.tokenizer, context):
        documents.append(document)
        tokens += document.size
        if tokens >= outliers.TOKENS:
            break
    return pack([one.tokens for one in documents], context, [one.counted for one in documents])
