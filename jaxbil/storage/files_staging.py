"""A new file or folder that appears whole or not at all, and replaces nothing."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxbil.errors import InputError, StorageError
from jaxbil.storage.files import PARTIAL_SUFFIX, cannot_write


def destination(place: str | os.PathLike[str]) -> Path:
    """The absolute path that `place` stands for, with links followed."""
    if not isinstance(place, str | os.PathLike):
        raise InputError(f"Expected a path to write to; got {type(place).__name__}.")
    try:
        return Path(place).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise StorageError(f"Cannot write {os.fspath(place)!r}: {error}. Choose another path.") from error


def refuse_occupied(folder: Path) -> None:
    path = destination(folder)
    try:
        occupied = path.exists() and (not path.is_dir() or any(path.iterdir()))
    except OSError as error:
        raise cannot_write(folder, error) from error
    if occupied:
        raise StorageError(f"{folder} already exists. Choose a new name, or remove it first.")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a scratch path at which to make a file or a folder, then moves that to `path`."""
    refuse_occupied(path)
    if not _is_utf8(path):
        raise StorageError(f"Cannot write {str(path)!r}: the path is not UTF-8. Choose another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Not named after `path`, whose name may already be as long as a name can be.
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, "jaxbil-", path.parent) as scratch:
            draft = Path(scratch, "draft")
            yield draft
            _flush(draft)
            _move(draft, path)
    except StorageError as error:
        raise StorageError(str(error).replace(str(draft), str(path))) from error
    except Exception as error:  # for a full disk, safetensors has an error of its own and tokenizers a bare Exception
        raise cannot_write(path, error) from error


def _is_utf8(path: Path) -> bool:
    return str(path).encode(errors="replace").decode() == str(path)


def _flush(draft: Path) -> None:
    """Some file systems report a full disk only now."""
    for path in (draft, *draft.rglob("*")):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _move(draft: Path, path: Path) -> None:
    """Fails if something has taken the place meanwhile."""
    if draft.is_file():
        path.touch(exist_ok=False)  # a rename alone would replace a file
    draft.replace(path)
