"""Several hosts in step: how they share work, and what they send each other.

One of them, the *lead*, reads and writes the run folder. All hosts must make the same calls in the same order. On one
host, or under `alone`, nothing is sent.
"""

import contextlib
import contextvars
import json
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxbil.errors import InputError, JaxbilError

T = TypeVar("T")

_PIECE_BYTES = 2**25  # messages pass through the devices, where training may have left little memory
_SMALLEST_PIECE_BYTES = 2**10

_alone = contextvars.ContextVar("alone", default=False)
_lead = 0  # its process index


def several_hosts() -> bool:
    return not _alone.get() and jax.process_count() > 1


def host_count() -> int:
    return jax.process_count() if several_hosts() else 1


def visible() -> list[Any]:
    """The devices of all the hosts that work together."""
    return jax.devices() if several_hosts() else jax.local_devices()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Work on this host's devices, with no regard for the others."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def is_lead() -> bool:
    """Whether this process is the one that writes."""
    return not several_hosts() or jax.process_index() == _lead


def choose_lead(claim: Sequence[int]) -> None:
    """Make the host with the greatest `claim` the lead, and of several such hosts the first."""
    global _lead
    if several_hosts():
        claims = list(from_each(tuple(claim)))
        _lead = claims.index(max(claims))


def own_place() -> int:
    """The lead's is 0, and the others follow in the order of `to_lead`."""
    return 0 if is_lead() else jax.process_index() + (jax.process_index() < _lead)


def own_share(items: Sequence[T]) -> Sequence[T]:
    """This host's run of the items. The runs follow the hosts' places, and the last ones may be empty."""
    size = -(-len(items) // host_count())
    return items[own_place() * size : (own_place() + 1) * size]


def from_lead(work: Callable[[], T]) -> T:
    """Do `work` on the lead host, and give every host its result or its error."""
    if not several_hosts():
        return work()
    result, failure = _broadcast(_attempt(work) if is_lead() else None, _lead)
    if failure is not None:
        raise failure
    return result


def on_each(work: Callable[[], T]) -> T:
    """This host's result, once all have done their own `work`. Any host's error is raised on all."""
    if not several_hosts():
        return work()
    result, failure = _attempt(work)
    if failures := [one for one in from_each(failure) if one is not None]:
        raise failures[0]
    return result


def require_same(facts: Any, what: str) -> None:
    """Raise on every host unless all have these same `facts`, which are JSON."""
    if several_hosts():
        sums = from_all(np.array([zlib.crc32(json.dumps(facts, sort_keys=True).encode())], np.uint32))
        if (others := np.flatnonzero(sums != sums[0])).size:
            raise InputError(f"Host {others[0]} has other {what} than host 0. Give all the same files and command.")


def from_each(value: T) -> Iterator[T]:
    """Every host's `value`, one at a time and in order. All hosts must read to the end."""
    if not several_hosts():
        yield value
        return
    for source in range(jax.process_count()):
        yield _broadcast(value, source)


def to_lead(value: T) -> Iterator[T]:
    """On the lead, each other host's `value`, and elsewhere nothing. All hosts must read to the end."""
    for source in range(jax.process_count() if several_hosts() else 0):
        if source != _lead:
            received = _broadcast(value, source, wanted=is_lead())
            if is_lead():
                yield received


def from_all(tree: T) -> T:
    """Every host's arrays, which must agree in shape, joined along their first axis."""
    if jax.process_count() > 1:
        _compile_alike()
    return multihost_utils.process_allgather(tree, tiled=True)


def _attempt(work: Callable[[], Any]) -> tuple[Any, JaxbilError | None]:
    try:
        with alone():
            return work(), None
    except JaxbilError as error:
        return None, error


def _broadcast(value: Any, source: int, wanted: bool = True) -> Any:
    """The `value` of host `source`, in pieces. A host by which it is not `wanted` takes part, but keeps none."""
    _compile_alike()
    is_source = jax.process_index() == source
    message = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if is_source else b""
    size_bytes = np.array([len(message)], "<u8").view(np.uint8)
    size = int.from_bytes(multihost_utils.broadcast_one_to_all(size_bytes, is_source).tobytes(), "little")
    # Each length is compiled for, so there are only powers of two.
    piece_size = min(_PIECE_BYTES, max(_SMALLEST_PIECE_BYTES, 1 << size.bit_length()))
    keeps = wanted and not is_source
    received = bytearray()
    for start in range(0, size, piece_size):
        piece = np.frombuffer(message[start : start + piece_size].ljust(piece_size, b"\0"), np.uint8)
        piece = multihost_utils.broadcast_one_to_all(piece, is_source)
        if keeps:
            received += piece.tobytes()
    return pickle.loads(received) if keeps else value  # pickle ignores the padding


def _compile_alike() -> None:
    """Keep Python's call stack out of programs from now on.

    With JAX 0.12, hosts wait for each other for ever in a program that they compiled from different stacks. The
    persistent cache must then tell programs with a stack from those without.
    """
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
