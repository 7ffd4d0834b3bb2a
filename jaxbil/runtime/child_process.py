"""A child process that belongs to no cluster of hosts, and so is a process 0. It starts once and serves every call."""

import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any


def call_outside_cluster(function: Callable[..., None], *arguments: Any) -> None:
    """Raises the OSError that `function` raises, and one of its own if the child dies."""
    child = _child()
    assert child.stdin is not None and child.stdout is not None
    try:
        pickle.dump((function, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
        child.stdin.flush()
        failure = pickle.load(child.stdout)
    except (BrokenPipeError, EOFError) as error:
        _child.cache_clear()
        raise OSError(f"the process that writes it ended with status {child.wait()}") from error
    if failure is not None:
        raise failure


@functools.cache
def _child() -> subprocess.Popen[bytes]:
    """Not multiprocessing's, which would run the user's script again."""
    return subprocess.Popen(
        [sys.executable, "-c", f"import {__name__}; {__name__}._serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # The accelerators are the parent's.
        env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # out of the reach of Ctrl-C
    )


def _serve() -> None:
    """Until the parent ends, which closes the pipe."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing else writes among them
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        pickle.dump(_failure_of(*pickle.load(sys.stdin.buffer)), answers)
        answers.flush()


def _failure_of(function: Callable[..., None], arguments: tuple[Any, ...]) -> OSError | None:
    try:
        function(*arguments)
    except OSError as error:
        return error
    return None
