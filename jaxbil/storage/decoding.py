"""Files that may be compressed, and the limits on what they unpack to."""

import bz2
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxbil.errors import DataError
from jaxbil.runtime.resources import format_bytes

# A small file can unpack to more than any machine holds. This admits TinyStories' largest file, of 2.2 GB.
LARGEST_UNPACKED = 3 * 10**9
LARGEST_RATIO = 100  # text packs to about a third, and digits to about a tenth
_SAMPLE = 32 * 10**6  # the unpacked bytes from which a file's ratio is judged
_BLOCK = 1 << 20
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")


class _Unpacker(io.RawIOBase):
    """Stops a decompression bomb near its start."""

    def __init__(self, packed: io.BufferedReader, file: io.BufferedIOBase) -> None:
        self._packed = packed
        self._file = file
        self._size = 0
        # A reader may take seconds over each megabyte of a bomb, so its start is tried first. Other files cost little.
        while packed.tell() * LARGEST_RATIO < _SAMPLE and self.read(_BLOCK):
            pass
        self._size = file.seek(0)

    @property
    def ratio(self) -> float:
        return self._size / self._packed.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[:_BLOCK])
        self._size += count
        if self._size > _SAMPLE and self.ratio > LARGEST_RATIO:
            raise DataError(
                f"{self._packed.name} unpacks to more than {LARGEST_RATIO} times its size, which is the limit. "
                "If it really holds your data, unpack it first."
            )
        return count


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes. Gzip and bzip2 are recognised by content, since browsers unpack quietly."""
    try:
        with path.open("rb") as raw:
            if raw.peek().startswith(b"\x1f\x8b"):
                yield io.BufferedReader(_Unpacker(raw, gzip.GzipFile(fileobj=raw)))
            elif _BZIP2.match(raw.peek()):
                yield io.BufferedReader(_Unpacker(raw, bz2.BZ2File(raw)))
            else:
                yield raw
    except (EOFError, zlib.error, OSError) as error:
        if cause := getattr(error, "strerror", None):
            raise DataError(f"Cannot read {path}: {cause}.") from error
        raise DataError(f"{path} is truncated or corrupt ({error}). Replace it with a good copy.") from error


def unpacked_size(path: Path, check: Callable[[float], None]) -> int:
    """The bytes in a file that is to be held in memory, counted without holding them.

    `check` may refuse the size. It is also shown estimates on the way, since counting gigabytes takes long.
    """
    with unpacked(path) as file:
        size = packed_size = path.stat().st_size
        if isinstance(unpacker := file.raw, _Unpacker):
            size = 0
            while block := file.read(_BLOCK):
                size += len(block)
                estimate = unpacker.ratio * packed_size if size > _SAMPLE else size
                if estimate > LARGEST_UNPACKED:
                    raise DataError(
                        f"{path} unpacks to more than {format_bytes(LARGEST_UNPACKED)}, the limit for a compressed "
                        "file that is held in memory. Use a part of it, or unpack it first if this machine can hold "
                        "it all."
                    )
                check(estimate)
    check(size)
    return size
