"""Plain arrays in orbax's format beside versioned JSON. docs/runs.md describes what is stored this way."""

import contextlib
import errno
import logging
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxbil.errors import StorageError
from jaxbil.runtime.child_process import call_outside_cluster
from jaxbil.runtime.interrupts import uninterrupted
from jaxbil.runtime.resources import release_free_memory

FORMAT_VERSION = 2

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]

# orbax reads a path as a glob pattern and as a URL, so it mistakes brackets, backslashes and more.
_PLAIN_PATH = re.compile(r"([A-Za-z]:)?[A-Za-z0-9/ ._-]+")
_FIRST_SHARD = "ocdbt.process_0"


class NewerFormatError(StorageError):
    """Not damage: falling back to an older checkpoint would discard good work."""


def check_version(content: Mapping[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise StorageError(f"{path} has no format_version, so jaxbil did not write it. Choose another folder.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this jaxbil reads up to {FORMAT_VERSION}. Upgrade jaxbil."
        )


def save_arrays(folder: Path, groups: list[Arrays]) -> list[Description]:
    """Write `folder/arrays` and read it back. Returns each group's description, which `load_arrays` needs.

    Every failure is an OSError.
    """
    descriptions = [_describe(arrays) for arrays in groups]
    folder.mkdir(parents=True, exist_ok=True)
    if tree := _orbax_tree(groups):
        # Whichever host it is told is the primary, orbax writes NumPy arrays only in process 0.
        if jax.process_index() == 0:
            _write(folder, tree)
        else:
            with uninterrupted():
                call_outside_cluster(_write, folder.absolute(), tree)
    release_free_memory()  # the writer's buffers, which would add to the reader's
    try:
        load_arrays(folder, descriptions)
    except StorageError as error:
        raise OSError(errno.EIO, "What was written could not be read back") from error
    return descriptions


def load_arrays(folder: Path, descriptions: list[Description]) -> list[Arrays]:
    try:
        groups = [
            {name: np.empty(about["shape"], about["dtype"]) for name, about in description.items()}
            for description in descriptions
        ]
        if tree := _orbax_tree(groups):
            with _plain_path(folder) as plain, _indexed(plain / "arrays") as arrays, _checkpointer() as checkpointer:
                for number, restored in checkpointer.restore(arrays, tree).items():
                    groups[int(number)].update(restored)
    except Exception as error:  # orbax raises a bare Exception for a damaged file
        raise damaged(folder, str(error)[:200]) from error
    if [_describe(arrays) for arrays in groups] != descriptions:
        raise damaged(folder, "its arrays do not match their checksums")
    return groups


def damaged(folder: Path, cause: str) -> StorageError:
    return StorageError(f"The checkpoint {folder} is damaged: {cause}. Restore it from a copy, or make it again.")


def _write(folder: Path, tree: dict[str, Arrays]) -> None:
    try:
        # The save goes on in the background until the checkpointer is closed, so the path must outlast that.
        with _plain_path(folder) as plain, _checkpointer() as checkpointer:
            checkpointer.save(plain / "arrays", tree)
    except Exception as error:  # tensorstore reports a full disk as a ValueError
        raise _as_os_error(error) from error


def _describe(arrays: Arrays) -> Description:
    return {
        name: {
            "shape": list(array.shape),
            "dtype": array.dtype.name,
            "crc32": zlib.crc32(np.ravel(array).view(np.uint8).data),
        }
        for name, array in arrays.items()
    }


def _orbax_tree(groups: list[Arrays]) -> dict[str, Arrays]:
    """orbax refuses an array with no elements. Its description says all that there is to say about it."""
    filled = [{name: array for name, array in arrays.items() if array.size} for arrays in groups]
    return {str(number): arrays for number, arrays in enumerate(filled) if arrays}


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """A path to `folder` that orbax takes literally: its own, or a temporary link."""
    folder = folder.resolve()
    if _PLAIN_PATH.fullmatch(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(folder, target_is_directory=True)
        yield link


@contextlib.contextmanager
def _indexed(arrays: Path) -> Iterator[Path]:
    """Format 1, saved under a path with brackets, lacks the index of its shards. Its only shard can stand in."""
    if (arrays / "manifest.ocdbt").exists() or not (arrays / _FIRST_SHARD).is_dir():
        yield arrays
        return
    with tempfile.TemporaryDirectory() as scratch:
        metadata = [path for path in arrays.iterdir() if path.is_file()]
        for path in [*metadata, *(arrays / _FIRST_SHARD).iterdir()]:
            Path(scratch, path.name).symlink_to(path)
        yield Path(scratch)


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """For this process alone: by default orbax waits for every host."""
    import orbax.checkpoint as ocp  # takes a second, and most uses of jaxbil store nothing

    options = {}
    if jax.process_count() > 1:
        this_process = jax.process_index()
        options["multiprocessing_options"] = ocp.options.MultiprocessingOptions(
            primary_host=this_process, active_processes={this_process}
        )
    # orbax's threads would outlive a Ctrl-C, and go on writing into a folder that is being removed.
    with uninterrupted(), _without_tracebacks(), ocp.StandardCheckpointer(**options) as checkpointer:
        yield checkpointer


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Besides raising a failure, orbax prints it once for each thread and array."""
    report = sys.unraisablehook

    def report_unless_late(failure: Any) -> None:
        if str(failure.exc_value) != "Event loop is closed":
            report(failure)

    def drop(record: logging.LogRecord) -> bool:
        return False

    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    for logger in loggers:
        logger.addFilter(drop)
    sys.unraisablehook = report_unless_late
    try:
        yield
        sys.unraisablehook = report  # After a failure the hook stays, for the transfers still under way.
    finally:
        for logger in loggers:
            logger.removeFilter(drop)


def _as_os_error(error: Exception) -> OSError:
    """tensorstore names the system's error only in the text of its own."""
    if isinstance(error, OSError):
        return error
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG):
        if os.strerror(number) in str(error):
            return OSError(number, os.strerror(number))
    return OSError(str(error))
