"""Spreading arrays over devices, and keeping several hosts in step."""

import contextlib
import contextvars
import json
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbil.errors import InputError, JaxbilError

T = TypeVar("T")

SPLIT, WHOLE = PartitionSpec("devices"), PartitionSpec()
_alone = contextvars.ContextVar("alone", default=False)


def several_hosts() -> bool:
    return not _alone.get() and jax.process_count() > 1


def is_lead() -> bool:
    """Whether this process is the one that writes."""
    return not several_hosts() or jax.process_index() == 0


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Work on this host's devices, with no regard for the others."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def visible() -> list[Any]:
    return jax.devices() if several_hosts() else jax.local_devices()


def from_lead(work: Callable[[], T]) -> T:
    """Do `work` on the lead host, and give every host its result or its error."""
    if not several_hosts():
        return work()
    outcome: tuple[Any, JaxbilError | None] = (None, None)
    if is_lead():
        try:
            with alone():
                outcome = (work(), None)
        except JaxbilError as error:
            outcome = (None, error)
    message = np.frombuffer(pickle.dumps(outcome), np.uint8)
    high, low = multihost_utils.broadcast_one_to_all(np.array(divmod(len(message), 2**30), np.int32)).tolist()
    message = multihost_utils.broadcast_one_to_all(message if is_lead() else np.zeros(high * 2**30 + low, np.uint8))
    result, failure = pickle.loads(message.astype(np.uint8).tobytes())
    if failure is not None:
        raise failure
    return result


def require_same(facts: Any, what: str) -> None:
    """Raise on every host unless all have these same `facts`, which are JSON."""
    if several_hosts():
        sums = from_all(np.array([zlib.crc32(json.dumps(facts, sort_keys=True).encode())], np.uint32))
        if (others := np.flatnonzero(sums != sums[0])).size:
            raise InputError(f"Host {others[0]} has other {what} than host 0. Give all the same files and command.")


def place(tree: T, spec: PartitionSpec) -> T:
    """Arrays on this host's devices: `SPLIT` along their first axis, or `WHOLE` on each."""
    mesh = Mesh(np.array(jax.local_devices()), ("devices",))
    return jax.device_put(tree, NamedSharding(mesh, spec) if mesh.size > 1 else None)


def copy_on(device: Any, tree: T) -> T:
    """That device's own copy of arrays that were placed `WHOLE`."""
    return jax.tree.map(lambda a: next(s.data for s in a.addressable_shards if s.device == device), tree)


def from_all(tree: T) -> T:
    """Every host's arrays, which must agree in shape, joined along their first axis."""
    return multihost_utils.process_allgather(tree, tiled=True)
