"""The documents on which an edit is measured, and the tokens on which its output is active."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.language.circuits.dictionaries import Reading
from jaxbil.language.circuits.site import Site
from jaxbil.language.passes import LOGIT_BATCH_TOKENS
from jaxbil.language.text.documents import FEWEST_DOCUMENTS
from jaxbil.language.text.tokens_packing import Rows, pack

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
    """The first documents in which the feature is active, until they are enough or reach `most_tokens`.

    However long they are, there are as many as an interval needs.
    """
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
        is_full = sum(len(one.tokens) for one in chosen) >= most_tokens and np.count_nonzero(counts) >= FEWEST_DOCUMENTS
        if is_enough or is_full:
            break
    return _packed(site, chosen or last_read)


def at_tokens(
    measure: Callable[[Reading, int], Array], site: Site, feature: int, values: Sequence[Array], wanted: np.ndarray
) -> np.ndarray:
    """A measure of the feature from the `values` at the site's points, on the `wanted` flat tokens. Others get NaN."""
    flat = [np.asarray(value).reshape(len(wanted), -1) for value in values]
    tokens = np.flatnonzero(wanted)
    found = np.full(len(wanted), np.nan)
    for start in range(0, len(tokens), _TILE):
        tile = np.resize(tokens[start : start + _TILE], _TILE)  # a short one is filled with repeats
        reading = {point: jnp.asarray(value[tile]) for point, value in zip(site.points, flat, strict=True)}
        found[tile] = measure(reading, feature)
    return found


def _documents(site: Site, feature: int, texts: Iterable[str]) -> Iterator[_Document]:
    for batch in site.batches(texts):
        tokens = [row[:length] for row, length in zip(batch.tokens, batch.lengths, strict=False)]
        rows, starts = pack(tokens, site.context)
        by_batch = [_read(site, feature, some) for some in site.reader.batches(rows, LOGIT_BATCH_TOKENS)]
        counted, gates = map(np.concatenate, zip(*by_batch, strict=True))
        for its_tokens, start in zip(tokens, starts, strict=True):
            places = slice(start, start + len(its_tokens))
            yield _Document(its_tokens, counted[places], gates[places])


def _read(site: Site, feature: int, batch: Rows) -> tuple[np.ndarray, np.ndarray]:
    """For each place of the flattened batch, whether it counts, and the feature's gate."""
    # The shapes and the call are those of the unedited pass that follows, so the two compile once and round alike.
    _, values = site.reader.embed(batch).up_to(site.layer).advance(site.points)
    counted = site.counted(dict(zip(site.points, values, strict=True)), batch.counted).ravel()
    return counted, at_tokens(site.outputs.gate, site, feature, values, np.ones(batch.tokens.size, bool))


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
