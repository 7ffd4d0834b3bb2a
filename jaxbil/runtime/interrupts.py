"""A Ctrl-C that neither comes in the middle of a write nor gets lost."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold a Ctrl-C back until the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or handler is None:
        yield  # Only the main thread is interrupted, and only a handler from Python can be put back.
        return
    presses = []
    signal.signal(signal.SIGINT, lambda number, frame: presses.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let no Ctrl-C get lost in the block.

    Python raises it in whichever function runs next. After a garbage collection that is JAX's callback, or else it
    may be a finaliser, and the exceptions of both are only printed. It is then raised again in the next function.
    """
    report = sys.unraisablehook

    def hear(failure: Any) -> None:
        if failure.exc_type is KeyboardInterrupt:
            sys.setprofile(interrupt)
        else:
            report(failure)

    def interrupt(frame: Any, event: str, argument: Any) -> None:
        if frame.f_code is not hear.__code__:
            raise KeyboardInterrupt  # which also ends the profiling

    sys.unraisablehook = hear
    try:
        yield
    finally:
        if sys.unraisablehook is hear:
            sys.unraisablehook = report
