"""The text on which a layer is analysed."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from jaxbil.errors import ConfigError
from jaxbil.language.circuits.site import Site
from jaxbil.language.quadratic.errors import UNEXPLAINED_TOKENS
from jaxbil.language.text.documents import FEWEST_DOCUMENTS, Distinct
from jaxbil.language.text.files import survey

_SAMPLED_TOKENS = 32_768
_DOCUMENTS_FOR_LENGTH = 256
_APART = "Give more text, or fit and train on another one."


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


def analysed_text(
    read: Callable[[], Iterator[str]],
    name: str,
    distinct: Distinct,
    most: int | None,
    watch: Callable[[Iterator[str]], Iterator[str]] = iter,
) -> tuple[AnalysedText, dict[str, Any]]:
    """At `most` so many of the distinct documents that `read` gives, and what a run records of them.

    They pass through `watch` once.
    """
    if most is not None and most < FEWEST_DOCUMENTS:
        raise ConfigError(f"documents is {most}, and an interval needs at least {FEWEST_DOCUMENTS}. Raise it.")

    def chosen() -> Iterator[str]:
        yield from itertools.islice(distinct(read()), most)
        if distinct.census.seen:
            distinct.census.require(FEWEST_DOCUMENTS, f"The unseen part of {name}", _APART)
        elif distinct.census.documents:  # `survey` speaks of an empty text
            distinct.census.require(FEWEST_DOCUMENTS, name)

    facts = {**survey(watch(chosen()), name), "census": dataclasses.asdict(distinct.census)}
    return AnalysedText(lambda: distinct.again(read()), facts["documents"]), facts
