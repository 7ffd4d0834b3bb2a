"""Files and folders that are written whole or not at all, and JSON that is read within limits.

Every write goes through `write_drafts`. `write_together` replaces files with it, and `write_new` replaces nothing.
"""

import contextlib
import errno
import functools
import json
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxbil.errors import InputError, StorageError
from jaxbil.runtime.interrupts import uninterrupted

PARTIAL_SUFFIX = ".partial"

_REMEDIES = {
    errno.ENAMETOOLONG: "Choose a shorter name.",
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space, then run again."),
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY), "Choose another name."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Choose a place that you may write to."),
    errno.ENOTDIR: "Choose a path whose parents are folders.",
}


class Draft(NamedTuple):
    """A file or folder for `path`, which `write` makes at the path `scratch`, on the same file system."""

    path: Path
    scratch: Path
    write: Callable[[Path], object]


def write_drafts(drafts: Sequence[Draft], make_way: Callable[[], None]) -> None:
    """Write the drafts. Once all are on the disk, call `make_way` and rename them in order, with no Ctrl-C between."""
    try:
        for draft in drafts:
            _discard(draft.scratch)  # what a killed process left
            draft.scratch.parent.mkdir(parents=True, exist_ok=True)
            draft.write(draft.scratch)
            _flush(draft.scratch)
        with uninterrupted():
            make_way()
            for draft in drafts:
                draft.scratch.replace(draft.path)
    except StorageError as error:
        raise StorageError(str(error).replace(str(draft.scratch), str(draft.path))) from error
    except MemoryError:
        raise
    except Exception as error:  # for a full disk, safetensors has an error of its own and tokenizers a bare Exception
        raise cannot_write(draft.path, error) from error
    finally:
        for draft in drafts:
            _discard(draft.scratch)


def write_together(files: Mapping[Path, bytes | str], outdated: Iterable[Path] = ()) -> None:
    """Replace several files, and remove the `outdated` ones. No other process may be writing them.

    The last of the `files` vouches for the others: it is absent while they change.
    """
    *others, last = files

    def write(content: bytes | str, scratch: Path) -> None:
        scratch.write_bytes(_encoded(content) if isinstance(content, str) else content)

    def make_way() -> None:
        remove(*outdated)
        if others:
            last.unlink(missing_ok=True)

    drafts = [Draft(path, partial_path(path), functools.partial(write, content)) for path, content in files.items()]
    write_drafts(drafts, make_way)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step, so that it holds the old content or the new, never a part."""
    write_together({path: content})


def write_new(place: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
    """Put the file or folder that `write` makes in a `place` that is free, and that nothing takes meanwhile."""
    path = destination(place)
    refuse_occupied(path)
    if str(path).encode(errors="replace").decode() != str(path):
        raise StorageError(f"Cannot write {str(path)!r}: the path is not UTF-8. Choose another path.")
    # The name may already be as long as a name can be, and no lock keeps other processes from writing it too.
    prefix = f"jaxbil-{zlib.crc32(path.name.encode()):08x}-"
    scratch = path.parent / (prefix + os.urandom(4).hex() + PARTIAL_SUFFIX)

    def make_way() -> None:
        if scratch.is_file():
            path.touch(exist_ok=False)  # a rename alone would replace a file

    write_drafts([Draft(path, scratch, write)], make_way)
    for other in path.parent.glob(f"{prefix}*{PARTIAL_SUFFIX}"):
        _discard(other)  # its writer was killed, or will find the place taken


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


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)


def remove(*paths: Path) -> None:
    """Files and whole folders, where they exist."""
    for path in paths:
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise cannot_write(path, error) from error


def cannot_write(path: Path, error: Exception) -> StorageError:
    cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
    remedy = _REMEDIES.get(getattr(error, "errno", 0), "Free some space, or choose another place.")
    return StorageError(f"Cannot write {path}: {cause}. {remedy}")


def _discard(scratch: Path) -> None:
    with contextlib.suppress(StorageError):
        remove(scratch)


def _flush(scratch: Path) -> None:
    """Some file systems report a full disk only now."""
    for path in (scratch, *scratch.rglob("*")):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # it may quote a file name that is not UTF-8


class JsonTooLarge(Exception):
    pass


class JsonTooDeep(Exception):
    pass


class JsonLimits(NamedTuple):
    """Parsed, JSON can take thirty times its size, so its text is measured first.

    Attributes:
        size: in bytes.
        values: of about 60 bytes each, once they are parsed. A list or an object counts as five.
        containers: lists and objects.
        depth: of their nesting. None leaves it to Python's limit on recursion.
    """

    size: float = math.inf
    values: float = math.inf
    containers: float = math.inf
    depth: int | None = None

    def admit(self, text: bytes) -> bool:
        containers = text.count(b"[") + text.count(b"{")
        values = text.count(b",") + 4 * containers
        return len(text) <= self.size and values <= self.values and containers <= self.containers

    def parse(self, text: bytes) -> Any:
        """Raises JsonTooLarge, JsonTooDeep, or for what is not JSON a ValueError."""
        if not self.admit(text):
            raise JsonTooLarge
        try:
            content = json.loads(text)
        except RecursionError:
            raise JsonTooDeep from None
        if self.depth is not None:
            level: list[Any] = [[content]]
            for _ in range(self.depth + 1):
                inside = (item.values() if isinstance(item, dict) else item for item in level)
                level = [item for items in inside for item in items if item and isinstance(item, dict | list)]
            if level:
                raise JsonTooDeep
        return content


_LARGEST_RUN_JSON = 126_000_000
_RUN_JSON = JsonLimits(size=_LARGEST_RUN_JSON, values=6_000_000)


def read_json(path: Path) -> dict[str, Any]:
    """One of a run's files."""
    remedy = "Restore it from a copy, or use another folder."
    try:
        with path.open("rb") as file:
            content = _RUN_JSON.parse(file.read(_LARGEST_RUN_JSON + 1))
    except JsonTooLarge:
        limits = f"{_LARGEST_RUN_JSON // 10**6} MB or {_RUN_JSON.values:,} values"
        raise StorageError(f"Cannot read {path}: it has over {limits}. {remedy}") from None
    except JsonTooDeep:
        raise StorageError(f"{path} is nested too deeply. {remedy}") from None
    except (OSError, ValueError) as error:
        raise StorageError(f"Cannot read {path}: {error}. {remedy}") from error
    if not isinstance(content, dict):
        raise StorageError(f"{path} should hold a JSON object. {remedy}")
    return content


def json_bytes(content: Mapping[str, Any]) -> bytes:
    """For a file that `read_json` will take."""
    text = _encoded(json.dumps(content, indent=2, allow_nan=False, ensure_ascii=False) + "\n")
    if not _RUN_JSON.admit(text):
        raise StorageError("The run's record would be too large to read back. Split the sweep into several runs.")
    return text
