"""Measuring a sweep's members: many in one compiled program, and each only once in the life of its run."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from jaxbil.runtime import backends
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.storage import records
from jaxbil.storage.stage import ArrayGroup, Checkpoint, Stage
from jaxbil.storage.store import Arrays
from jaxbil.sweep.program import over_rows

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")


def in_chunks(
    measure: Callable[[Arrays, Any], R],
    members: Mapping[K, Arrays],
    data: Any,
    working_bytes: Callable[[Arrays], int],
    budget: int,
) -> Iterator[tuple[K, R]]:
    """`measure(weights, data)` of each member, in host memory. Members of one shape share a program.

    An accelerator takes as many at once as fit in the `budget` beside the data. On a CPU each core takes its own
    member, whose matrices then stay in cache.
    """
    backend = backends.current()
    available = budget - sum(array.nbytes for array in jax.tree.leaves(data))
    data = jax.device_put(data)
    for keys in _by_shapes(members):
        at_once = max(1, min(len(keys), available // working_bytes(members[keys[0]])))
        size = 1 if backend.is_host else math.ceil(len(keys) / math.ceil(len(keys) / at_once))
        chunks = [keys[start : start + size] for start in range(0, len(keys), size)]
        workers = min(at_once, cpu_cores()) if backend.is_host else 1
        found = _run(chunk_program(measure), [[members[key] for key in chunk] for chunk in chunks], data, workers)
        for chunk, stacked in zip(chunks, found, strict=True):
            for row, key in enumerate(chunk):
                yield key, jax.tree.map(lambda array, row=row: array[row], stacked)


def chunk_program(measure: Callable[[Arrays, Any], Any]) -> Any:
    """The jitted `measure` of stacked members."""
    return jax.jit(lambda stacked, data: over_rows(lambda weights: measure(weights, data), stacked))


def _run(function: Any, chunks: Sequence[list[Arrays]], data: Any, workers: int) -> Iterator[Any]:
    def stacked(chunk: list[Arrays]) -> Arrays:
        return _stacked(chunk + chunk[-1:] * (len(chunks[0]) - len(chunk)))

    program = function.lower(stacked(chunks[0]), data).compile()  # here, or each thread would compile it
    with threadpool_limits(1, "blas"):  # on a member's matrices, LAPACK's threads mostly wait for one another
        yield from in_threads(lambda chunk: jax.device_get(program(stacked(chunk), data)), chunks, workers)


def once_each(
    stage: Stage, kind: type[R], names: Mapping[K, str], compute: Callable[[list[K]], Iterable[tuple[K, R]]]
) -> dict[K, R]:
    """A record for each key of `names`. `compute` gets only the keys whose names the stage lacks, and those are added.

    A name must change with whatever its record depends on, as a fingerprint of the weights does.
    """

    def read(checkpoint: Checkpoint) -> dict[str, R]:
        return {
            name: records.from_arrays(kind, {key: array[row] for key, array in group.arrays.items()})
            for group in checkpoint.groups
            for row, name in enumerate(group.facts["names"])
        }

    known = stage.latest_or_none(read) or {}
    if new := [key for key, name in names.items() if name not in known]:
        known.update((names[key], record) for key, record in compute(new))
        flat = {name: records.to_arrays(record) for name, record in known.items()}
        groups = [ArrayGroup(_stacked([flat[name] for name in alike]), {"names": alike}) for alike in _by_shapes(flat)]
        stage.save(Checkpoint(max(stage.steps(), default=0) + 1, groups))
    return {key: known[name] for key, name in names.items()}


def _by_shapes(members: Mapping[K, Arrays]) -> list[list[K]]:
    groups: dict[Hashable, list[K]] = {}
    for key, arrays in members.items():
        groups.setdefault(frozenset((name, array.shape) for name, array in arrays.items()), []).append(key)
    return list(groups.values())


def _stacked(members: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([arrays[name] for arrays in members]) for name in members[0]}
