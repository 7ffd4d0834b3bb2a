"""The documents on which an edit is measured, and the tokens on which its output is active."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbil.analysis.circuits.dictionaries import Reading
from jaxbil.analysis.circuits.site import Site
from jaxbil.data.packing import Rows, pack

ENOUGH_TOKENS = 200  # active ones
ENOUGH_DOCUMENTS = 30  # an interval rests on documents, however many tokens each one has

_TILE = 128  # tokens at a time through an SAE, so that one small shape compiles


class ActiveText(NamedTuple):
    """Packed documents. The other fields are [rows, length], and `document` numbers the documents from 0."""

    rows: Rows
    counted: np.ndarray
    active: np.ndarray
    document: np.ndarray


class _Document(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray
    gates: np.ndarray


def all_of(site: Site, feature: int, texts: Iterable[str]) -> ActiveText:
    return _packed(site, list(_documents(site, feature, texts)))


def enough_of(site: Site, feature: int, texts: Iterable[str], most_tokens: int) -> ActiveText:
    """The first documents in which the feature is active, until they are enough or reach `most_tokens`."""
    chosen: list[_Document] = []
    last_read = []
    for document in _documents(site, feature, texts):
        last_read = [document]
        # A direction's threshold is a quantile, so that any one document has some active tokens.
        if not _active(site, [document])[0].any():
            continue
        chosen.append(document)
        counts = [active.sum() for active in _active(site, chosen)]
        is_enough = sum(counts) >= ENOUGH_TOKENS and np.count_nonzero(counts) >= ENOUGH_DOCUMENTS
        if is_enough or sum(len(one.tokens) for one in chosen) >= most_tokens:
            break
    return _packed(site, chosen or last_read)


def tiles(reading: Reading, tokens: np.ndarray) -> Iterator[tuple[Reading, np.ndarray]]:
    """The reading at those flat places, in tiles of one size. Each comes with its places, which its padding lacks."""
    flat = {point: np.asarray(value).reshape(-1, value.shape[-1]) for point, value in reading.items()}
    for start in range(0, len(tokens), _TILE):
        places = tokens[start : start + _TILE]
        padded = np.resize(places, _TILE)
        yield {point: jnp.asarray(value[padded]) for point, value in flat.items()}, places


def _documents(site: Site, feature: int, texts: Iterable[str]) -> Iterator[_Document]:
    for batch in site.batches(texts):
        gates = np.zeros(batch.tokens.shape)
        for tile, places in tiles(site.read(batch), np.flatnonzero(batch.counted)):
            gates.flat[places] = np.asarray(site.outputs.gate(tile, feature))[: len(places)]
        for row, length in enumerate(batch.lengths):
            yield _Document(batch.tokens[row, :length], batch.counted[row, :length], gates[row, :length])


def _active(site: Site, documents: Sequence[_Document]) -> list[np.ndarray]:
    gates = np.concatenate([document.gates[document.counted] for document in documents])
    threshold = site.outputs.threshold(gates) if len(gates) else 0
    return [document.counted & (document.gates > threshold) for document in documents]


def _packed(site: Site, documents: Sequence[_Document]) -> ActiveText:
    rows, starts = pack([document.tokens for document in documents], site.context)
    counted, active = np.zeros((2, *rows.tokens.shape), bool)
    numbers = np.zeros(rows.tokens.shape, int)
    for number, (document, its_active) in enumerate(zip(documents, _active(site, documents), strict=True)):
        places = slice(starts[number], starts[number] + len(document.tokens))
        counted.flat[places] = document.counted
        active.flat[places] = its_active
        numbers.flat[places] = number
    return ActiveText(rows, counted, active, numbers)
