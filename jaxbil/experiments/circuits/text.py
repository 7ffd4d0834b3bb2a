"""The text on which a layer is analysed."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from jaxbil.data.tokens import batches
from jaxbil.lm.transformer import Transformer

_SAMPLED_TOKENS = 32_768
_DOCUMENTS_FOR_LENGTH = 256


@dataclasses.dataclass(frozen=True)
class AnalysedText:
    """`stream()` yields the same documents each time, and `documents` is their number."""

    stream: Callable[[], Iterator[str]]
    documents: int

    def sample(self, lm: Transformer) -> Iterator[str]:
        """Documents from all over the text, for the checks that need only some."""
        first = itertools.islice(self.stream(), _DOCUMENTS_FOR_LENGTH)
        lengths = [batch.lengths for batch in batches(first, lm.tokenizer, lm.config.n_ctx, 4096)]
        mean_length = max(1, np.concatenate(lengths).mean())
        wanted = max(1, int(_SAMPLED_TOKENS / mean_length))
        stride = -(-self.documents // wanted)
        return itertools.islice(self.stream(), 0, None, stride)

    def pick(self, numbers: Collection[int]) -> dict[int, str]:
        """Those documents, by their numbers."""
        up_to_the_last = itertools.islice(self.stream(), max(numbers) + 1)
        return {number: text for number, text in enumerate(up_to_the_last) if number in numbers}
