"""Work on all features that is stored in blocks, a stage each, and that the hosts share."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from jaxbil.storage.stage import Stage

R = TypeVar("R")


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
