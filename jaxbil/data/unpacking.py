"""Files that may be gzipped, and a limit on what they unpack to."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxbil.errors import DataError
from jaxbil.resources import format_bytes

# A small file can unpack to more than any machine holds. This admits TinyStories' largest file, of 2.2 GB.
LARGEST_UNPACKED = 3 * 10**9
_BLOCK = 1 << 20


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """The file's bytes. Gzip is recognised by content, since browsers unpack quietly."""
    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is truncated or corrupt ({error}). Replace it with a good copy.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def unpacked_size(path: Path) -> int:
    """The bytes in a file that is to be held in memory, counted without holding them."""
    with unpacked(path) as file:
        if not isinstance(file, gzip.GzipFile):
            return path.stat().st_size
        size = 0
        while block := file.read(_BLOCK):
            size += len(block)
            if size > LARGEST_UNPACKED:
                raise DataError(
                    f"{path} unpacks to more than {format_bytes(LARGEST_UNPACKED)}, the limit for a gzipped file "
                    "that is held in memory. Use a part of it, or unpack it first if this machine can hold it all."
                )
        return size
