"""Documents, streamed from text files."""

import codecs
import gzip
import hashlib
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxbil.errors import DataError, InputError

Text = str | os.PathLike[str] | Iterable[str]

_SUFFIXES = (".txt", ".jsonl", ".ndjson")
_SEPARATOR = "<|endoftext|>"
_PEEK = 1 << 16


def documents(text: Text) -> Iterator[str]:
    """The documents in a file, a folder, or a list of strings. Blank ones are left out."""
    if isinstance(text, str | os.PathLike):
        text = itertools.chain.from_iterable(map(_read, text_files(text)))
    elif not isinstance(text, Iterable):
        raise InputError(f"text must be a path or a list of strings; got {type(text).__name__}.")
    for document in text:
        if not isinstance(document, str):
            raise InputError(f"Each document must be a string; got {type(document).__name__}.")
        if document.strip():
            # JSON can spell half an emoji, which no tokenizer takes.
            yield document.encode(errors="replace").decode()


def text_files(place: str | os.PathLike[str]) -> list[Path]:
    path = Path(place).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists fails on a long text passed by mistake)
        raise DataError(
            f"{str(place)[:200]!r} does not exist. Give a .txt or .jsonl file, a folder, or a list of texts."
        )
    visible = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
    files = sorted(p for p in (visible if path.is_dir() else [path]) if p.is_file() and _suffix(p) in _SUFFIXES)
    if not files:
        raise DataError(f"Found no .txt or .jsonl file, plain or gzipped, at {path}. Save the text as one of those.")
    return files


def survey(texts: Iterable[str], name: str) -> dict[str, Any]:
    """What a run records of its text. Reading all of it here finds a bad line before any long work."""
    digest, count = hashlib.sha256(), 0
    for document in texts:
        digest.update(document.encode() + b"\0")
        count += 1
    if not count:
        raise DataError(f"{name} holds no text. Check the file.")
    return {"name": name, "fingerprint": digest.hexdigest(), "documents": count}


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            start = file.read(_PEEK)
            file.seek(0)
            encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            lines = _checked(path, io.TextIOWrapper(file, encoding, errors="surrogateescape"))
            if _suffix(path) != ".txt":
                yield from (_field(path, number, line) for number, line in enumerate(lines, 1) if line.strip())
            elif _SEPARATOR in start.decode(encoding, "ignore"):
                yield from _separated(lines)
            else:
                yield from (line.removesuffix("\n") for line in lines)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise DataError(f"{path} is truncated or corrupt ({error}). Replace it with a good copy.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def _checked(path: Path, lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        try:
            is_text = b"\0" not in line.encode()
        except UnicodeEncodeError:
            is_text = False
        if not is_text:
            raise DataError(f"{path}, line {number}, is not UTF-8 text. Save the file as UTF-8.")
        yield line


def _separated(lines: Iterable[str]) -> Iterator[str]:
    pieces: list[str] = []
    for line in lines:
        *ends, rest = line.split(_SEPARATOR)
        for end in ends:
            yield "".join([*pieces, end]).strip()
            pieces = []
        pieces.append(rest)
    yield "".join(pieces).strip()


def _field(path: Path, number: int, line: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}, line {number}, is not JSON ({error}). Put one whole object on each line.") from error
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        keys = f" Its keys are: {', '.join(record)}." if isinstance(record, dict) else ""
        raise DataError(f'{path}, line {number}, has no string under "text".{keys} Write lines as {{"text": "..."}}.')
    return text
