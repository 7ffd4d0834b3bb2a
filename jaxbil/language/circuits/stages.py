"""How the pipeline's results are kept, and how several hosts share its work. Nothing else here knows of hosts."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import jax
from tqdm import tqdm

from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.text.tokens import Rows
from jaxbil.runtime import hosts
from jaxbil.runtime.resources import one_ahead, release_free_memory
from jaxbil.storage.stage import Stage

_log = logging.getLogger(__name__)

R = TypeVar("R")

_SAVE_SECONDS = 20.0
_WORK_FOR_EACH_SAVE = 20  # times as long as the last save took, at least
_FIRST_LOOK, _LOOK_STEP = 32, 16  # documents
_MOST_BATCHES = 1024  # for each host in a round


class Collector(Protocol):
    """What a pass over the text fills. Its `state`, a record of that `kind`, is saved as the pass goes.

    On several hosts, the lead's gives a `brief`, from which each other's begins a `part`, and the lead's merges those.
    """

    @property
    def kind(self) -> type[Any]: ...

    @property
    def state(self) -> Any: ...

    def resume(self, saved: Any) -> None: ...

    def add(self, seen: Observation) -> None: ...

    def result(self) -> Any: ...

    def brief(self) -> Any: ...

    def begin_part(self, brief: Any) -> None: ...

    def part(self) -> Any: ...

    def merge(self, part: Any) -> None: ...


class _Unsaved(Stage):
    """Keeps nothing, and so never has a result."""

    def __truediv__(self, name: str) -> Stage:
        return self

    def steps(self) -> list[int]:
        return []

    def save_record(self, record: Any, step: int = 0) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class SharedStages:
    """Named results in a `folder`, each computed only if it is not there yet.

    All hosts call each method together, and all get its result. Only the lead reads and writes the folder.
    """

    folder: Stage
    progress: bool = True

    @classmethod
    @contextlib.contextmanager
    def in_memory(cls, progress: bool = True) -> Iterator["SharedStages"]:
        """For a call from Python, which may come from one host of several."""
        with hosts.alone():
            yield cls(_Unsaved(Path()), progress)

    @property
    def host_count(self) -> int:
        return hosts.host_count()

    def bar(self, title: str, total: int | None, unit: str, initial: int = 0) -> tqdm:
        return tqdm(desc=title, total=total, initial=initial, unit=unit, delay=2, disable=not self.progress)

    def once(self, name: str, kind: type[R], compute: Callable[[], R]) -> R:
        """The lead computes it."""
        return hosts.from_lead(lambda: (self.folder / name).once(kind, compute))

    def in_shares(
        self, name: str, kind: type[R], count: int, compute: Callable[[slice], R], join: Callable[[list[R]], R]
    ) -> R:
        """Each host computes one run of `count` items, and the runs are joined."""
        if (saved := self._latest(name, kind)) is not None:
            return saved[1]
        share = hosts.own_share(range(count))
        part = hosts.on_each(lambda: compute(slice(share[0], share[-1] + 1)) if share else None)
        by_place = dict(hosts.from_each((hosts.own_place(), part)))
        whole = join([one for place in sorted(by_place) if (one := by_place[place]) is not None])
        hosts.from_lead(lambda: (self.folder / name).save_record(whole))
        return whole

    def in_blocks(
        self,
        name: str,
        kind: type[R],
        starts: Sequence[int],
        compute: Callable[[Sequence[int]], list[R]],
        at_once: Callable[[], int] = lambda: 1,
    ) -> Iterator[tuple[int, R]]:
        """Each block with its start: first those that are saved as NAME-START, and then the others.

        `compute` takes up to `at_once()` ascending starts. Neither is called if all blocks are saved.
        """
        missing = []
        for start in starts:
            if (saved := self._latest(f"{name}-{start}", kind)) is None:
                missing.append(start)
            else:
                yield start, saved[1]
        if not missing:
            return

        def computed(some: Sequence[int]) -> list[tuple[int, R]]:
            return list(zip(some, compute(some), strict=True)) if some else []

        def save(blocks: list[tuple[int, R]]) -> None:
            for start, block in blocks:
                (self.folder / f"{name}-{start}").save_record(block)

        size = hosts.host_count() * min(hosts.from_each(hosts.on_each(at_once)))
        for first in range(0, len(missing), size):
            share = hosts.on_each(functools.partial(computed, hosts.own_share(missing[first : first + size])))
            for blocks in hosts.from_each(share):
                hosts.from_lead(functools.partial(save, blocks))
                yield from blocks

    def over_text(
        self,
        site: Site,
        text: AnalysedText,
        collectors: Mapping[str, Collector],
        is_enough: Callable[[], bool] | None = None,
    ) -> tuple[dict[str, int], int]:
        """One pass of the model fills all the `collectors`, and one that is behind the others first reads alone.

        With `is_enough`, the pass may end at fixed counts of documents, so batches and hosts do not change where.
        Returns how many documents each had seen before, and how many all have now. On the lead they are then whole,
        for `result`.
        """
        seen = dict.fromkeys(collectors, 0)
        for name, collector in collectors.items():
            if (saved := self._latest(name, collector.kind)) is not None:
                seen[name] = saved[0]
                collector.resume(saved[1])
        looks = (
            set() if is_enough is None else {count for count in _looks(text.documents) if count >= max(seen.values())}
        )

        def is_over(count: int) -> bool:
            return count == text.documents or (is_enough is not None and count in looks and hosts.from_lead(is_enough))

        done, *marks = sorted({text.documents, *seen.values(), *looks})
        if is_over(done):
            _log.info("Reusing the pass over the text in %s.", self.folder.path)
            return seen, done
        if done:
            _log.info("Resuming from document %d.", done)
        with self.bar("Reading", None if looks else text.documents, "document", done) as bar:
            for end in marks:
                due = [(self.folder / name, one) for name, one in collectors.items() if seen[name] <= done]
                batches = site.batches(itertools.islice(text.stream(), end), skip=done)
                if hosts.several_hosts():
                    _read_together(site, batches, due, bar)
                else:
                    _read_alone(site, batches, end, due, bar, _SAVE_SECONDS if looks else 0)
                if is_over(done := end):
                    break
        return seen, done

    def result(self, collector: Collector) -> Any:
        return hosts.from_lead(collector.result)

    def _latest(self, name: str, kind: type[R]) -> tuple[int, R] | None:
        return hosts.from_lead(lambda: (self.folder / name).latest_record(kind))


_Due = list[tuple[Stage, Collector]]


def _looks(documents: int) -> Iterator[int]:
    """The counts of documents at which a pass may end. Each is about a quarter more than the last."""
    count = _FIRST_LOOK
    while count < documents:
        yield count
        count += _LOOK_STEP * max(1, count // (4 * _LOOK_STEP))


def _collected(site: Site, batches: Iterable[Rows], due: _Due) -> Iterator[Rows]:
    """Each batch, once the collectors have it."""
    observed = (Observation(site, batch).encoded() for batch in batches)
    # Programs that span several devices can deadlock if two threads start them.
    for seen in one_ahead(observed) if jax.local_device_count() == 1 else observed:
        for _, collector in due:
            collector.add(seen)
        yield seen.batch


def _read_alone(site: Site, batches: Iterator[Rows], end: int, due: _Due, bar: tqdm, first_save: float) -> None:
    next_save = time.monotonic() + first_save
    for batch in _collected(site, batches, due):
        bar.update(len(span := batch.span))
        if span.stop == end or time.monotonic() >= next_save:
            began = time.monotonic()
            _save(due, span.stop)
            next_save = time.monotonic() + _seconds_between_saves(began)


def _read_together(site: Site, batches: Iterator[Rows], due: _Due, bar: tqdm) -> None:
    """In each round the hosts read consecutive runs of batches, so that the lead can merge them in the text's order.

    Rounds start short, since the first ones add nearly every token to the sample.
    """
    collectors = [collector for _, collector in due]

    def read(share: Sequence[Rows], briefs: list[Any], is_lead: bool) -> list[Any] | None:
        """The lead has no parts, since it collects into the state itself."""
        is_part = bool(share) and not is_lead
        if is_part:
            for collector, brief in zip(collectors, briefs, strict=True):
                collector.begin_part(brief)
        for _ in _collected(site, share, due):
            pass
        return [collector.part() for collector in collectors] if is_part else None

    def save(done: int, began: float, merging_began: float) -> bool:
        """Returns whether the round was too short to pay for its merging and saving."""
        _save(due, done)
        return merging_began - began < _seconds_between_saves(merging_began)

    each = 1
    while some := list(itertools.islice(batches, each * hosts.host_count())):
        briefs = hosts.from_lead(lambda: [collector.brief() for collector in collectors])
        began = time.monotonic()
        own_parts = hosts.on_each(functools.partial(read, hosts.own_share(some), briefs, hosts.is_lead()))
        merging_began = time.monotonic()
        for parts in hosts.to_lead(own_parts):
            if parts is not None:
                for collector, part in zip(collectors, parts, strict=True):
                    collector.merge(part)
        bar.update(sum(len(batch.span) for batch in some))
        if hosts.from_lead(functools.partial(save, some[-1].span.stop, began, merging_began)):
            each = min(2 * each, _MOST_BATCHES)


def _seconds_between_saves(began_saving: float) -> float:
    return max(_SAVE_SECONDS, _WORK_FOR_EACH_SAVE * (time.monotonic() - began_saving))


def _save(due: _Due, done: int) -> None:
    if isinstance(due[0][0], _Unsaved):
        return
    for stage, collector in due:
        stage.save_record(collector.state, step=done)
    gc.collect()  # each save leaves arrays in reference cycles, which would pile up over a long text
    release_free_memory()
