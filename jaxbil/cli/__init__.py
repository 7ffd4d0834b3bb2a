"""The command line: arguments in, one call out.

A command imports the library only when it runs, so that `--help` and a mistyped flag answer at once.
"""

import argparse
import atexit
import contextlib
import gc
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence

import jaxbil
from jaxbil.cli import attribute, circuits, compare, convert, export, info, quadratic, report, train
from jaxbil.errors import JaxbilError
from jaxbil.runtime.interrupts import interruptible


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for a mistake that the user can put right, or 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(prog="jaxbil", description="Read what a network computes from its weights.")
    parser.add_argument("--version", action="version", version=f"jaxbil {jaxbil.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (attribute, train, quadratic, circuits, compare, report, convert, export, info):
        command.add_to(commands)
    options, rest = parser.parse_known_args(arguments)
    are_templates = options.command == "attribute" and all("|" in word for word in rest)
    if rest and options.command != "train" and not are_templates:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.rest = rest

    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would miss PyTorch aloud
    # Python would spend a second on searching the libraries' objects for garbage as they load, and another at its exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe's encoding may lack a prompt's letters
    try:
        with interruptible(), _logging_to_stderr():
            _keep_compilations()
            options.run(options)
    except JaxbilError as error:
        print(f"jaxbil: error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        if error.filename is None:
            raise
        print(f"jaxbil: error: Cannot use {error.filename}: {error.strerror}. Check that path.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        without = " without --overwrite" if getattr(options, "overwrite", False) else ""
        print(f"\nInterrupted. Repeat the command{without} to go on.", file=sys.stderr)
        return 130
    return 0


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    log = logging.getLogger("jaxbil")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # absl gives the root logger a handler of its own
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True


def _keep_compilations() -> None:
    """Turn on JAX's persistent cache, unless the user has configured it or has no cache folder to write."""
    import jax
    import pooch

    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    folder = pooch.os_cache("jaxbil") / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
