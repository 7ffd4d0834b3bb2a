"""The lines of a text file of any length, plain or gzipped."""

import contextlib
import functools
import io
import logging
from collections.abc import Iterator
from pathlib import Path

from jaxbil.data.decoding import decode
from jaxbil.data.unpacking import unpacked
from jaxbil.errors import DataError

_log = logging.getLogger(__name__)
_SAMPLE_BYTES = 1 << 20


def numbered(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1. A line of more than `longest` characters is refused, and never read whole."""
    with _opened(path) as file:
        read_line = functools.partial(file.readline, longest + 1)
        for number, line in enumerate(iter(read_line, ""), 1):
            if len(line) > longest and not line.endswith("\n"):
                raise DataError(
                    f"{path}, line {number}, has more than {longest:,} characters, which is the limit. "
                    "Split it into documents, one on each line."
                )
            if "\0" in line:
                raise DataError(f"{path}, line {number}, holds a NUL character. Save the file as plain text in UTF-8.")
            if not _decoded_cleanly(line):
                raise DataError(f"{path}, line {number}, is not {file.encoding.upper()} text. Save the file as UTF-8.")
            # Files that were joined end to end have a byte-order mark at each joint.
            yield number, line.removeprefix("\ufeff")


def start(path: Path, characters: int) -> str:
    """The first `characters` of the text."""
    with _opened(path) as file:
        return file.read(characters)


@functools.cache
def note_once(note: str) -> None:
    """A run reads its text many times over, and should not repeat what it found there."""
    _log.warning(note)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    with unpacked(path) as file:
        sample = decode(_whole_characters(file.read(_SAMPLE_BYTES)), path)
        if sample.guessed and "\0" not in sample.text:
            note_once(
                f"{path} is not UTF-8, and was read as {sample.encoding}, which is a guess. "
                "If its letters come out wrong, save it as UTF-8."
            )
        file.seek(0)
        try:
            # Bytes that do not decode are let through, so that the error can name their line.
            yield io.TextIOWrapper(file, sample.encoding, errors="surrogateescape")
        except UnicodeError as error:
            raise DataError(f"{path} is truncated or corrupt ({error}). Replace it with a good copy.") from error


def _whole_characters(sample: bytes) -> bytes:
    """A sample cut inside a character would pass for another encoding. An aligned pair of 7-bit bytes ends one."""
    if len(sample) < _SAMPLE_BYTES:
        return sample
    end = len(sample)
    while not sample[max(0, end - 2) : end].isascii():
        end -= 2
    return sample[:end]


def _decoded_cleanly(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:  # it holds an escaped byte
        return False
    return True
