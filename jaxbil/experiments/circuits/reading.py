"""The one pass over the text, which feeds several collectors. Each is a stage of its own."""

import dataclasses
import gc
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
from tqdm import tqdm

from jaxbil.analysis.circuits.observation import Observation
from jaxbil.analysis.circuits.site import Site
from jaxbil.data.tokens import Batch
from jaxbil.experiments.circuits.text import AnalysedText
from jaxbil.resources import one_ahead, release_free_memory
from jaxbil.workspace.stage import Stage

_log = logging.getLogger(__name__)

_SAVE_SECONDS = 20.0
_WORK_FOR_EACH_SAVE = 20  # times as long as the last save took, at least


class Collector(Protocol):
    @property
    def state(self) -> Any: ...

    def add(self, batch: Batch, seen: Observation) -> None: ...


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
            _read_part(site, text, start, end, [reader for reader in readers if reader.start <= start], bar)


def _observed(site: Site, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Observation]]:
    for batch in batches:
        yield batch, Observation(site, batch).encoded()


def _read_part(site: Site, text: AnalysedText, start: int, end: int, readers: list[Reader], bar: tqdm) -> None:
    next_save = 0.0
    observed = _observed(site, site.batches(itertools.islice(text.stream(), end), skip=start))
    # Programs that span several devices can deadlock if two threads start them.
    for batch, seen in one_ahead(observed) if jax.local_device_count() == 1 else observed:
        for reader in readers:
            reader.collector.add(batch, seen)
        bar.update(batch.documents)
        done = batch.first_document + batch.documents
        if done == end or time.monotonic() >= next_save:
            began = time.monotonic()
            _save(readers, done)
            next_save = time.monotonic() + max(_SAVE_SECONDS, _WORK_FOR_EACH_SAVE * (time.monotonic() - began))


def _save(readers: list[Reader], done: int) -> None:
    for reader in readers:
        reader.stage.save_record(reader.collector.state, step=done)
    gc.collect()  # each save leaves arrays in reference cycles, which would pile up over a long text
    release_free_memory()
