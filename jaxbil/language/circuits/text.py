"""The text on which a layer is analysed."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxbil.errors import ConfigError, InputError
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.site import Site
from jaxbil.language.quadratic.errors import DIVERGENCE_TOKENS, UNEXPLAINED_TOKENS
from jaxbil.language.text.documents import FEWEST_DOCUMENTS, Distinct, as_documents
from jaxbil.language.text.entries import Entry
from jaxbil.language.text.files import Corpus, Text, documents, survey

_SAMPLED_TOKENS = 32_768
_SHORTER_CHECKS = 3  # times, on a shuffled text. Its pass may end early, and they should not read more than that
_DOCUMENTS_FOR_LENGTH = 256
_SHUFFLED_AT_ONCE = 8192  # documents in memory, for each pass over the files
_APART = "Give more text, or fit and train on another one."


@dataclasses.dataclass(frozen=True)
class AnalysedText:
    """`stream()` yields the same documents each time, and `documents` is their number.

    A run's checks read only part of its text, but one that a caller names for a check `is_checked_whole`.
    """

    stream: Callable[[], Iterator[Entry]]
    documents: int
    is_checked_whole: bool = False
    is_shuffled: bool = False

    @classmethod
    def given(cls, text: Text, distinct: Distinct) -> Self:
        """The distinct documents of a text that comes from Python."""
        if not isinstance(Corpus.of(text).source, str | os.PathLike | Sequence):
            text = list(documents(text))  # it is read more than once, and must be the same each time
        if not (count := sum(1 for _ in distinct(documents(text)))):
            if distinct.census.seen:
                distinct.census.require(1, "The text", "Give other text than the fit's own.")
            raise InputError("The text is empty. Give at least one document.")
        return cls(lambda: distinct.again(documents(text)), count, is_checked_whole=True)

    def shuffled(self) -> "AnalysedText":
        """In a fixed random order, so that a pass that ends early favours no part of the text."""
        order = np.random.default_rng(0).permutation(self.documents)

        @functools.lru_cache(1)
        def from_place(start: int) -> list[Entry]:
            numbers = order[start : start + _SHUFFLED_AT_ONCE].tolist()
            return list(map(self.pick(set(numbers)).__getitem__, numbers))

        def stream() -> Iterator[Entry]:
            return itertools.chain.from_iterable(map(from_place, range(0, self.documents, _SHUFFLED_AT_ONCE)))

        return self if self.is_shuffled else dataclasses.replace(self, stream=stream, is_shuffled=True)

    @property
    def kl_tokens(self) -> int:
        return DIVERGENCE_TOKENS // (_SHORTER_CHECKS if self.is_shuffled else 1)

    def first(self, count: int) -> "AnalysedText":
        return dataclasses.replace(self, stream=lambda: itertools.islice(self.stream(), count), documents=count)

    def for_checks(self, site: Site, enough: int | None = None) -> Iterator[Entry]:
        """Documents from all over the text, or only the first of those that are `enough`."""
        if self.is_checked_whole:
            return self.stream()
        mean_length = self.mean_length(site.lm.tokenizer, site.mlp.context)
        tokens = UNEXPLAINED_TOKENS if isinstance(site.mlp, FittedForm) else _SAMPLED_TOKENS
        count = max(1, int(tokens / mean_length))
        stop, stride = (-(-count // _SHORTER_CHECKS), 1) if self.is_shuffled else (None, -(-self.documents // count))
        return itertools.islice(itertools.islice(self.stream(), 0, stop, stride), enough)

    def mean_length(self, tokenizer: Any, context: int) -> float:
        """Of the first documents, in tokens that count."""
        first = as_documents(itertools.islice(self.stream(), _DOCUMENTS_FOR_LENGTH), tokenizer, context)
        return float(np.mean([1 + max(0, document.size) for document in first]))

    def pick(self, numbers: Collection[int]) -> dict[int, Entry]:
        """Those documents, by their numbers."""
        up_to_the_last = itertools.islice(self.stream(), max(numbers) + 1)
        return {number: text for number, text in enumerate(up_to_the_last) if number in numbers}


def analysed_text(
    read: Callable[[], Iterator[Entry]],
    name: str,
    distinct: Distinct,
    most: int | None,
    watch: Callable[[Iterator[Entry]], Iterator[Entry]] = iter,
) -> tuple[AnalysedText, dict[str, Any]]:
    """At `most` so many of the distinct documents that `read` gives, and what a run records of them.

    They pass through `watch` once.
    """
    if most is not None and most < FEWEST_DOCUMENTS:
        raise ConfigError(f"documents is {most}, and an interval needs at least {FEWEST_DOCUMENTS}. Raise it.")

    def chosen() -> Iterator[Entry]:
        yield from itertools.islice(distinct(read()), most)
        if distinct.census.seen:
            distinct.census.require(FEWEST_DOCUMENTS, f"The unseen part of {name}", _APART)
        elif distinct.census.documents:  # `survey` speaks of an empty text
            distinct.census.require(FEWEST_DOCUMENTS, name)

    facts = {**survey(watch(chosen()), name), "census": dataclasses.asdict(distinct.census)}
    return AnalysedText(lambda: distinct.again(read()), facts["documents"]), facts
