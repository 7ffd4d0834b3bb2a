"""The one pass of the model over the text, into the spool. Hosts take the batches in turn, and the lead writes."""

import collections
import itertools
from collections.abc import Iterator

import jax
import numpy as np
from tqdm import tqdm

from jaxbil.errors import DataError
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.passes import Reader
from jaxbil.language.saes.activations import Spool
from jaxbil.language.saes.task_weights import POINTS
from jaxbil.language.text.tokens_packing import Rows
from jaxbil.runtime import hosts


def fill(spool: Spool, lm: Transformer, layer: int, rows: Rows, progress: bool) -> None:
    """Write the blocks that the spool lacks. The model does not read again what an interrupted run has written."""
    written = hosts.from_lead(spool.written_tokens)
    if written == spool.tokens:
        return
    hidden = not (progress and hosts.is_lead())
    with tqdm(desc="Activations", total=spool.tokens, initial=written, unit=" tokens", disable=hidden) as bar:
        reader = Reader(lm)
        limits = hosts.from_lead(lambda: reader.limits(rows, layer))
        pieces = _pieces(reader, layer, limits, rows, range(written, spool.tokens), bar)
        if hosts.is_lead():
            spool.extend(pieces)
        else:
            collections.deque(pieces, maxlen=0)


def _pieces(
    reader: Reader, layer: int, limits: np.ndarray, rows: Rows, wanted: range, bar: tqdm
) -> Iterator[np.ndarray]:
    """The `wanted` ones of the counted tokens, as [tokens, points, width]."""
    host = jax.process_index() if hosts.several_hosts() else 0
    batches = _batches(reader, rows, wanted)
    while turn := list(itertools.islice(batches, hosts.host_count())):
        own = _read(reader, layer, limits, *turn[host]) if host < len(turn) else None
        for piece in hosts.from_each(own):  # to every host, so that all stop at the same error
            if piece is None:
                continue
            if not np.isfinite(piece).all():
                raise DataError(
                    f"The model's activations at layer {layer} are not all finite, so no SAE can train on them. "
                    "Check the model's weights, or choose an earlier layer."
                )
            bar.update(len(piece))
            yield piece


def _batches(reader: Reader, rows: Rows, wanted: range) -> Iterator[tuple[Rows, slice]]:
    """Each batch that has `wanted` tokens, and which of its counted ones those are."""
    stop = 0
    # Batches are cut from the first row even on resuming, since other batches could round otherwise.
    for batch in reader.batches(rows):
        start = stop
        stop += int(batch.counted.sum())
        if stop > wanted.start and start < wanted.stop:
            yield batch, slice(max(0, wanted.start - start), wanted.stop - start)


def _read(reader: Reader, layer: int, limits: np.ndarray, batch: Rows, tokens: slice) -> np.ndarray:
    """Others of the batch repeat in place of its outlying tokens, so that the spool's size is known beforehand."""
    [values] = reader.counted(batch, layer, limits, POINTS)
    usual = np.stack(values, 1)
    return np.resize(usual, (int(batch.counted.sum()), *usual.shape[1:]))[tokens]
