"""The one pass over the text, which feeds several collectors. Each is a stage of its own."""

import dataclasses
import functools
import gc
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import jax
from tqdm import tqdm

from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.text.tokens import Batch
from jaxbil.runtime import hosts
from jaxbil.runtime.resources import one_ahead, release_free_memory
from jaxbil.storage.stage import Stage

R = TypeVar("R")

_log = logging.getLogger(__name__)

_SAVE_SECONDS = 20.0
_WORK_FOR_EACH_SAVE = 20  # times as long as the last save took, at least
_MOST_BATCHES = 1024  # for each host in a round


def in_blocks(
    kind: type[R],
    stages: Mapping[int, Stage],
    compute: Callable[[Sequence[int]], list[R]],
    at_once: Callable[[], int] = lambda: 1,
) -> Iterator[tuple[int, R]]:
    """On every host, each block with its key in `stages`: first the saved ones, and then the others.

    `compute` takes up to `at_once()` ascending keys. Neither is called if all blocks are saved.
    """
    missing = []
    for key, stage in stages.items():
        if (saved := hosts.from_lead(functools.partial(stage.latest_record, kind))) is None:
            missing.append(key)
        else:
            yield key, saved[1]
    if not missing:
        return

    def computed(keys: Sequence[int]) -> list[tuple[int, R]]:
        return list(zip(keys, compute(keys), strict=True)) if keys else []

    def save(blocks: list[tuple[int, R]]) -> None:
        for key, block in blocks:
            stages[key].save_record(block)

    size = hosts.host_count() * min(hosts.from_each(hosts.on_each(at_once)))
    for first in range(0, len(missing), size):
        own = hosts.on_each(functools.partial(computed, hosts.own_share(missing[first : first + size])))
        for blocks in hosts.from_each(own):
            hosts.from_lead(functools.partial(save, blocks))
            yield from blocks


class Collector(Protocol):
    """On several hosts, the lead's gives a `brief` and merges the `part` that each other's collects from it.

    A brief of None says that the lead must read on alone for now.
    """

    @property
    def state(self) -> Any: ...

    def add(self, batch: Batch, seen: Observation) -> None: ...

    def brief(self) -> Any: ...

    def begin_part(self, brief: Any) -> None: ...

    def part(self) -> Any: ...

    def merge(self, part: Any) -> None: ...


@dataclasses.dataclass(frozen=True)
class Reader:
    """A `collector` that has seen the documents before `start`, and the `stage` that saves its state."""

    collector: Collector
    stage: Stage
    start: int


def read_text(site: Site, text: AnalysedText, readers: Sequence[Reader], progress: bool) -> None:
    """One that is behind the others reads alone until it has caught up."""
    marks = sorted({text.documents, *(reader.start for reader in readers)})
    if 0 < marks[0] < text.documents:
        _log.info("Resuming from document %d.", marks[0])
    with tqdm(
        desc="Reading", total=text.documents, initial=marks[0], unit="document", delay=2, disable=not progress
    ) as bar:
        for start, end in itertools.pairwise(marks):
            due = [reader for reader in readers if reader.start <= start]
            batches = site.batches(itertools.islice(text.stream(), end), skip=start)
            if hosts.host_count() == 1:
                _read_alone(site, batches, end, due, bar)
            else:
                _read_together(site, batches, due, bar)


def _collected(site: Site, batches: Iterable[Batch], readers: list[Reader]) -> Iterator[Batch]:
    """Each batch, once the collectors have it."""
    observed = ((batch, Observation(site, batch).encoded()) for batch in batches)
    # Programs that span several devices can deadlock if two threads start them.
    for batch, seen in one_ahead(observed) if jax.local_device_count() == 1 else observed:
        for reader in readers:
            reader.collector.add(batch, seen)
        yield batch


def _read_alone(site: Site, batches: Iterator[Batch], end: int, readers: list[Reader], bar: tqdm) -> None:
    next_save = 0.0
    for batch in _collected(site, batches, readers):
        bar.update(batch.documents)
        done = batch.first_document + batch.documents
        if done == end or time.monotonic() >= next_save:
            began = time.monotonic()
            _save(readers, done)
            next_save = time.monotonic() + _seconds_between_saves(began)


def _read_together(site: Site, batches: Iterator[Batch], readers: list[Reader], bar: tqdm) -> None:
    """In each round the hosts read consecutive runs of batches, so that the lead can merge them in the text's order.

    Rounds start short, since the first ones add nearly every token to the sample.
    """
    collectors = [reader.collector for reader in readers]

    def read(own: Sequence[Batch], briefs: list[Any]) -> list[Any] | None:
        """The lead has no parts, since it collects into the state itself."""
        is_part = bool(own) and not hosts.is_lead()
        if is_part:
            for collector, brief in zip(collectors, briefs, strict=True):
                collector.begin_part(brief)
        for _ in _collected(site, own, readers):
            pass
        return [collector.part() for collector in collectors] if is_part else None

    def save(done: int, began: float, merging_began: float) -> bool:
        """Returns whether the round was too short to pay for its merging and saving."""
        _save(readers, done)
        return merging_began - began < _seconds_between_saves(merging_began)

    each = 1
    while True:
        briefs = hosts.from_lead(lambda: [collector.brief() for collector in collectors])
        is_shared = all(brief is not None for brief in briefs)
        if not (some := list(itertools.islice(batches, each * hosts.host_count() if is_shared else 1))):
            return
        began = time.monotonic()
        own_parts = hosts.on_each(functools.partial(read, hosts.own_share(some), briefs))
        merging_began = time.monotonic()
        for parts in hosts.to_lead(own_parts):
            if parts is not None:
                for collector, part in zip(collectors, parts, strict=True):
                    collector.merge(part)
        bar.update(sum(batch.documents for batch in some))
        done = some[-1].first_document + some[-1].documents
        if hosts.from_lead(functools.partial(save, done, began, merging_began)):
            each = min(2 * each, _MOST_BATCHES)


def _seconds_between_saves(began_saving: float) -> float:
    return max(_SAVE_SECONDS, _WORK_FOR_EACH_SAVE * (time.monotonic() - began_saving))


def _save(readers: list[Reader], done: int) -> None:
    for reader in readers:
        reader.stage.save_record(reader.collector.state, step=done)
    gc.collect()  # each save leaves arrays in reference cycles, which would pile up over a long text
    release_free_memory()
