"""The text in a file of any length, plain or compressed."""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path

from jaxbil.errors import DataError, InputError
from jaxbil.storage.decoding import unpacked

# The marks of UTF-32 come first, since one of them starts as one of UTF-16's does.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_REMEDY = (
    "Save it as UTF-8, or name its encoding, such as cp1252 or cp1251, in `encoding` (a config key, or the flag "
    "--encoding)."
)


def numbered(path: Path, longest: int, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1. A line of more than `longest` characters is refused, and never read whole."""
    with _opened(path, encoding) as file:
        read_line = functools.partial(file.readline, longest + 1)
        for number, line in enumerate(iter(read_line, ""), 1):
            if len(line) > longest and not line.endswith("\n"):
                raise DataError(
                    f"{path}, line {number}, has more than {longest:,} characters, which is the limit. "
                    "Split it into several lines."
                )
            # Files that were joined end to end have a byte-order mark at each joint.
            yield number, _checked(line, path, number, file.encoding)


def read(path: Path, characters: int = -1, encoding: str | None = None) -> str:
    """The first `characters` of the text, or all of it, with one kind of line end."""
    with _opened(path, encoding) as file:
        return _checked(file.read(characters), path, 1, file.encoding)


@contextlib.contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """In the encoding that a byte-order mark names, or else in the one given, or else in UTF-8."""
    with unpacked(path) as file:
        marked = next((name for mark, name in _MARKS.items() if file.peek().startswith(mark)), None)
        try:
            # Bytes that do not decode are let through, so that the error can name their line.
            text = io.TextIOWrapper(file, marked or encoding or "utf-8", errors="surrogateescape")
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"encoding must name a text encoding, such as 'cp1251'; got {encoding!r}.") from error
        try:
            yield text
        except UnicodeError as error:
            raise DataError(f"{path} is cut short, or is not {text.encoding.upper()} ({error}). {_REMEDY}") from error


def _checked(text: str, path: Path, first_line: int, encoding: str) -> str:
    """The text without its byte-order mark."""
    if (place := text.find("\0")) >= 0:
        fault = "holds a NUL character, so it is no plain text"
    elif not text.isascii() and (escaped := _ESCAPED_BYTE.search(text)):
        place = escaped.start()
        fault = f"is not {encoding.upper()} text"
    else:
        return text.removeprefix("\ufeff")
    number = first_line + text.count("\n", 0, place)
    raise DataError(f"{path}, line {number}, {fault}. {_REMEDY} If only that line is damaged, remove it.")
