"""The one pass of the model over the text, into the spool."""

from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from jaxbil.analysis.passes import Reader
from jaxbil.data.packing import Rows
from jaxbil.errors import DataError
from jaxbil.experiments.saes.spool import Spool
from jaxbil.experiments.saes.weights import POINTS
from jaxbil.lm.transformer import Transformer


def fill(spool: Spool, lm: Transformer, layer: int, rows: Rows, progress: bool) -> None:
    """Write the blocks that the spool lacks. The model does not read again what an interrupted run has written."""
    written = spool.written_tokens()
    if written == spool.tokens:
        return
    with tqdm(desc="Activations", total=spool.tokens, initial=written, unit=" tokens", disable=not progress) as bar:
        spool.extend(_pieces(Reader(lm), layer, rows, range(written, spool.tokens), bar))


def _pieces(reader: Reader, layer: int, rows: Rows, wanted: range, bar: tqdm) -> Iterator[np.ndarray]:
    """The `wanted` ones of the counted tokens, as [tokens, points, width]."""
    stop = 0
    # Batches are cut from the first row even on resuming, since other batches could round otherwise.
    for batch in reader.batches(rows):
        start = stop
        stop += int(batch.counted.sum())
        if stop <= wanted.start or start >= wanted.stop:
            continue
        [values] = reader.counted(batch, layer, POINTS)
        piece = np.stack(values, 1)[max(0, wanted.start - start) : wanted.stop - start]
        if not np.isfinite(piece).all():
            raise DataError(
                f"The model's activations at layer {layer} are not all finite, so no SAE can train on them. "
                "Check the model's weights, or choose an earlier layer."
            )
        bar.update(len(piece))
        yield piece
