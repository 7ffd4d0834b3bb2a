"""The text on which a layer is analysed."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from jaxbil.analysis.circuits.site import Site
from jaxbil.analysis.quadratic.errors import UNEXPLAINED_TOKENS

_SAMPLED_TOKENS = 32_768
_DOCUMENTS_FOR_LENGTH = 256


@dataclasses.dataclass(frozen=True)
class AnalysedText:
    """`stream()` yields the same documents each time, and `documents` is their number."""

    stream: Callable[[], Iterator[str]]
    documents: int

    def sample(self, site: Site) -> Iterator[str]:
        """Documents from all over the text, for the checks that need only some."""
        first = itertools.islice(self.stream(), _DOCUMENTS_FOR_LENGTH)
        lengths = [batch.lengths for batch in site.batches(first)]
        mean_length = max(1, np.concatenate(lengths).mean())
        tokens = _SAMPLED_TOKENS if site.fit is None else UNEXPLAINED_TOKENS
        wanted = max(1, int(tokens / mean_length))
        stride = -(-self.documents // wanted)
        return itertools.islice(self.stream(), 0, None, stride)

    def pick(self, numbers: Collection[int]) -> dict[int, str]:
        """Those documents, by their numbers."""
        up_to_the_last = itertools.islice(self.stream(), max(numbers) + 1)
        return {number: text for number, text in enumerate(up_to_the_last) if number in numbers}
