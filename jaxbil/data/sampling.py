"""A random sample of a text's documents, drawn in one pass and in memory that does not grow with the text.

Each document draws its lot from its own words. So the sample does not depend on the order of the file, a repeated
document is drawn once, and the lots tell later which documents a fit or an SAE has seen.
"""

import dataclasses
import hashlib
import heapq
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxbil.data.packing import Rows, pack
from jaxbil.tokenizing import encoded

_log = logging.getLogger(__name__)

# Upper bounds. A text with longer tokens only gives a smaller sample.
_CHARACTERS_A_TOKEN = 16
_LONGEST_TOKEN = 256


def lot(document: str) -> int:
    return int.from_bytes(hashlib.blake2b(document.encode(), digest_size=8).digest(), signed=True)


def unseen(texts: Iterable[str], lots: np.ndarray) -> Iterator[str]:
    """The documents that have none of these lots."""
    seen = set(lots.tolist())
    return (document for document in texts if lot(document) not in seen)


def warn_if_seen(texts: Iterable[str], lots: np.ndarray) -> Iterator[str]:
    """All the documents. A warning follows the last if a fit with these lots has seen some."""
    seen = set(lots.tolist())
    repeated = 0
    for document in texts:
        repeated += lot(document) in seen
        yield document
    if repeated:
        _log.warning("The fit has seen %d of these documents, so it looks more exact than it is.", repeated)


@dataclasses.dataclass(frozen=True)
class Sample:
    """Tokenized `documents` in random order, each cut at `context` tokens, and their `lots`."""

    documents: list[np.ndarray]
    lots: np.ndarray
    context: int

    @property
    def tokens(self) -> int:
        """How many count: all but each document's first."""
        return sum(len(document) - 1 for document in self.documents)

    def split(self, tokens: float) -> tuple["Sample", "Sample"]:
        """The first documents that together have that many tokens, and the rest."""
        totals = np.cumsum([len(document) - 1 for document in self.documents])
        count = int(np.searchsorted(totals, tokens)) + 1
        first = Sample(self.documents[:count], self.lots[:count], self.context)
        return first, Sample(self.documents[count:], self.lots[count:], self.context)

    def rows(self) -> Rows:
        return pack(self.documents, self.context)[0]


def draw(texts: Iterable[str], tokenizer: Any, context: int, tokens: int) -> Sample:
    """Documents with that many tokens, or all if the text has fewer."""
    lots, drawn = _lowest_lots(texts, context, tokens * _CHARACTERS_A_TOKEN)
    documents: list[np.ndarray] = []
    kept_lots = []
    total = 0
    for its_lot, (ids, _) in zip(lots, encoded(drawn, tokenizer), strict=True):
        if total >= tokens:
            break
        if len(ids) > 1:
            documents.append(np.array(ids[:context], np.int32))
            kept_lots.append(its_lot)
            total += len(documents[-1]) - 1
    return Sample(documents, np.array(kept_lots, np.int64), context)


def _lowest_lots(texts: Iterable[str], context: int, characters: int) -> tuple[list[int], list[str]]:
    """The documents of the lowest lots that together have that many characters within their contexts."""

    def size(document: str) -> int:
        return min(len(document), context * _CHARACTERS_A_TOKEN)

    kept: dict[int, str] = {}
    highest: list[int] = []  # a heap of the negated lots
    total = 0
    for document in texts:
        its_lot = lot(document)
        if its_lot in kept:
            continue
        kept[its_lot] = document[: context * _LONGEST_TOKEN]
        heapq.heappush(highest, -its_lot)
        total += size(document)
        while total - size(kept[-highest[0]]) >= characters:
            total -= size(kept.pop(-heapq.heappop(highest)))
    lots = sorted(kept)
    return lots, [kept[its_lot] for its_lot in lots]
