"""What the machine has: its memory, its cores with the threads that use them, and the record of it that a run keeps."""

import contextvars
import ctypes
import functools
import numbers
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any, TypeVar

import jax
import psutil

from jaxbil.errors import InputError

T = TypeVar("T")
U = TypeVar("U")

_LIBRARIES = ("jaxbil", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def resolve_budget(budget: float | None) -> int:
    """The caller's budget, or by default half of the device's memory."""
    if budget is None:
        stats = jax.local_devices()[0].memory_stats() or {}
        return int(stats.get("bytes_limit", psutil.virtual_memory().total)) // 2
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 < budget < float("inf"):
        raise InputError(f"memory_budget must be a positive number of bytes, such as 2e9; got {budget!r}.")
    return int(budget)


def require_memory(needed: float, job: str, remedy: str) -> None:
    """Refuse at once what cannot fit in the host's memory."""
    if needed > (total := psutil.virtual_memory().total):
        raise InputError(f"{job} takes {format_bytes(needed)}, and this machine has {format_bytes(total)}. {remedy}")


def release_free_memory() -> None:
    """Hand freed memory back to the system. glibc keeps each thread's, which adds up over a long run."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[T], U], items: Iterable[T], workers: int) -> Iterator[U]:
    """`map` on several threads, in order."""
    with ThreadPoolExecutor(workers) as pool:
        yield from pool.map(_as_in_this_thread(function), items)


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Another thread makes each item while the caller works on the one before. No item may be None."""

    @_as_in_this_thread
    def advance(rest: Iterator[T]) -> T | None:
        return next(rest, None)

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(advance, items)
        while (item := coming.result()) is not None:
            coming = pool.submit(advance, items)
            yield item


def _as_in_this_thread(function: Callable[[T], U]) -> Callable[[T], U]:
    # These hold for one thread only.
    settings = jax.config.values
    x64 = settings["jax_enable_x64"]
    device = settings["jax_default_device"]
    precision = settings["jax_default_matmul_precision"]
    context = contextvars.copy_context()

    def call(item: T) -> U:
        with jax.enable_x64(x64), jax.default_device(device), jax.default_matmul_precision(precision):
            return context.copy().run(function, item)

    return call


def machine_record(devices_used: int) -> dict[str, Any]:
    return {"versions": dict(_versions()), "device": jax.local_devices()[0].device_kind, "devices": devices_used}


@functools.cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}}
