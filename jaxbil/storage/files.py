"""File writes that a crash cannot leave half done, and a Ctrl-C that comes neither too early nor never."""

import contextlib
import errno
import json
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxbil.errors import InputError, StorageError

if TYPE_CHECKING:
    import pandas as pd

PARTIAL_SUFFIX = ".partial"

_MOST_JSON_BYTES = 126_000_000
_MOST_JSON_VALUES = 6_000_000  # of about 60 bytes each, once they are parsed. A list or an object counts as five

_REMEDIES = {
    errno.ENAMETOOLONG: "Choose a shorter name.",
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space, then run again."),
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY), "Choose another name."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Choose a place that you may write to."),
    errno.ENOTDIR: "Choose a path whose parents are folders.",
}


def cannot_write(path: Path, error: Exception) -> StorageError:
    cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
    remedy = _REMEDIES.get(getattr(error, "errno", 0), "Free some space, or choose another place.")
    return StorageError(f"Cannot write {path}: {cause}. {remedy}")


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


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step, so that it holds the old content or the new, never a part."""
    write_together({path: content})


def write_together(files: Mapping[Path, bytes | str], outdated: Iterable[Path] = ()) -> None:
    """Replace several files, and remove the `outdated` ones, once all the content is on the disk.

    The last of the `files` vouches for the others: it is absent while they change.
    """
    partials = {path: path.with_name(path.name + PARTIAL_SUFFIX) for path in files}
    *others, last = files
    try:
        for path, content in files.items():
            _write_to_disk(partials[path], content)
        with uninterrupted():
            for path in outdated:
                path.unlink(missing_ok=True)
            if others:
                last.unlink(missing_ok=True)
            for path, partial in partials.items():
                partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()


def _write_to_disk(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        # The text may quote a file name that is not UTF-8.
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def json_text(content: Mapping[str, Any]) -> str:
    text = json.dumps(content, indent=2, allow_nan=False, ensure_ascii=False) + "\n"
    if _is_too_large(text.encode(errors="backslashreplace")):
        raise StorageError("The run's record would be too large to read back. Split the sweep into several runs.")
    return text


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json_text(content))


def csv_text(table: "pd.DataFrame") -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return table.map(as_text).rename(columns=as_text).to_csv(index=False)


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_JSON_BYTES + 1)
        if _is_too_large(text):
            raise ValueError(f"it has over {_MOST_JSON_BYTES // 10**6} MB or {_MOST_JSON_VALUES:,} values")
        content = json.loads(text)
    except RecursionError:
        raise StorageError(f"{path} is nested too deeply. Restore it from a copy, or use another folder.") from None
    except (OSError, ValueError) as error:
        raise StorageError(f"Cannot read {path}: {error}. Restore it from a copy, or use another folder.") from error
    if not isinstance(content, dict):
        raise StorageError(f"{path} should hold a JSON object. Restore it from a copy, or use another folder.")
    return content


def _is_too_large(text: bytes) -> bool:
    values = text.count(b",") + 4 * (text.count(b"[") + text.count(b"{"))
    return len(text) > _MOST_JSON_BYTES or values > _MOST_JSON_VALUES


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
