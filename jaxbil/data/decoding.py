"""From bytes to text, for tables and documents alike."""

import codecs
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from jaxbil.errors import DataError, InputError

# Tried in order, unless a byte-order mark names another. Statistical detectors misread short files in both of these.
_LIKELY = ["utf-8", "windows-1252"]
_EMPTY = {b"": "utf-8", codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


class Decoded(NamedTuple):
    """`guessed` is false for Unicode, which shows in the bytes, and for an encoding that the user named."""

    text: str
    encoding: str
    guessed: bool


def decode(content: bytes, path: Path, encoding: str | None = None) -> Decoded:
    """The text in `content`, which came from `path`, without its byte-order mark."""
    if encoding is not None:
        return Decoded(_as_named(content, path, encoding), encoding, guessed=False)
    if content in _EMPTY:  # the library takes an empty text for a failure
        return Decoded("", _EMPTY[content], guessed=False)
    found = UnicodeDammit(content, user_encodings=_LIKELY)
    text = found.unicode_markup
    if text is None or found.original_encoding is None or found.contains_replacement_characters:
        raise DataError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return Decoded(text, found.original_encoding, guessed=not found.original_encoding.startswith("utf"))


def _as_named(content: bytes, path: Path, encoding: str) -> str:
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except (LookupError, TypeError) as error:
        raise InputError(f"encoding must name a text encoding, such as 'cp1251'; got {encoding!r}.") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not in {encoding} ({error}). Correct `encoding`, or leave it out.") from error
