"""Documents, streamed from text files."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxbil.data.formats import lines
from jaxbil.data.unpacking import unpacked_size
from jaxbil.errors import DataError, InputError
from jaxbil.resources import require_memory

Text = str | os.PathLike[str] | Iterable[str]

# In characters. Analysis tokenizes only the start of a document, but training all of it, which takes gigabytes.
LONGEST_DOCUMENT = 250_000_000
LONGEST_TRAINING_DOCUMENT = 5_000_000

_SUFFIXES = (".txt", ".jsonl", ".ndjson")
_SEPARATOR = "<|endoftext|>"


def documents(text: Text) -> Iterator[str]:
    """The documents in a file, a folder, or a list of strings. Blank ones are left out."""
    if isinstance(text, str | os.PathLike):
        return _in_files(text_files(text), LONGEST_DOCUMENT)
    if not isinstance(text, Iterable):
        raise InputError(f"text must be a path or a list of strings; got {type(text).__name__}.")
    return _usable(text)


def training_files(place: str | os.PathLike[str]) -> list[Path]:
    """As `text_files`, once it is known that their tokens fit in memory."""
    files = text_files(place)
    size = 0
    for path in files:
        size += unpacked_size(path)
        # A token of 4 bytes stands for 2 to 4 bytes of text.
        require_memory(2 * size, f"Holding the tokens of {place}", "Train on a part of the text.")
    return files


def training_documents(files: Sequence[Path]) -> Iterator[str]:
    """The documents in some of the `training_files`, each short enough to tokenize whole."""
    return _in_files(files, LONGEST_TRAINING_DOCUMENT)


def is_text(place: str | os.PathLike[str]) -> bool:
    """Whether this is a file of text, or a folder that holds such files and no other."""
    path = Path(place).expanduser()
    files = [file for file in (_visible(path) if path.is_dir() else [path]) if file.is_file()]
    return bool(files) and all(_suffix(file) in _SUFFIXES for file in files)


def text_files(place: str | os.PathLike[str]) -> list[Path]:
    path = Path(place).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists fails on a long text passed by mistake)
        raise DataError(
            f"{str(place)[:200]!r} does not exist. Give a .txt or .jsonl file, a folder, or a list of texts."
        )
    candidates = _visible(path) if path.is_dir() else [path]
    files = sorted(file for file in candidates if file.is_file() and _suffix(file) in _SUFFIXES)
    if not files:
        raise DataError(f"Found no .txt or .jsonl file, plain or gzipped, at {path}. Save the text as one of those.")
    return files


def survey(texts: Iterable[str], name: str) -> dict[str, Any]:
    """What a run records of its text. Reading all of it here finds a bad line before any long work."""
    digest = hashlib.sha256()
    count = 0
    for document in texts:
        digest.update(document.encode())
        digest.update(b"\0")
        count += 1
    if not count:
        raise DataError(f"{name} holds no text. Check the file.")
    return {"name": name, "fingerprint": digest.hexdigest(), "documents": count}


def _visible(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        if not any(part.startswith(".") for part in path.relative_to(folder).parts):
            yield path


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _usable(texts: Iterable[str]) -> Iterator[str]:
    for document in texts:
        if not isinstance(document, str):
            raise InputError(f"Each document must be a string; got {type(document).__name__}.")
        if document.strip():
            # JSON can spell half an emoji, which no tokenizer takes.
            yield document.encode(errors="replace").decode()


def _in_files(files: Sequence[Path], longest: int) -> Iterator[str]:
    return _usable(itertools.chain.from_iterable(_read(path, longest) for path in files))


def _read(path: Path, longest: int) -> Iterator[str]:
    if _suffix(path) != ".txt":
        return _json_documents(path, longest)
    # A first document that can be trained on ends within this reach. To look further would hold up a stream.
    if _SEPARATOR in lines.start(path, LONGEST_TRAINING_DOCUMENT + len(_SEPARATOR)):
        return _separated_documents(path, longest)
    return _line_documents(path, longest)


def _line_documents(path: Path, longest: int) -> Iterator[str]:
    for _, line in lines.numbered(path, longest):
        if _SEPARATOR in line:
            lines.note_once(
                f"{path} has no {_SEPARATOR} in its first {LONGEST_TRAINING_DOCUMENT:,} characters, so each line "
                "was taken for a document. If the later ones separate documents, put one at the start of the file."
            )
        yield line.removesuffix("\n")


def _separated_documents(path: Path, longest: int) -> Iterator[str]:
    pieces: list[str] = []
    length = 0
    # A line may hold many documents, so it has the wider limit.
    for number, line in lines.numbered(path, LONGEST_DOCUMENT):
        for place, piece in enumerate(line.split(_SEPARATOR)):
            if place > 0:
                yield "".join(pieces).strip()
                pieces = []
                length = 0
            pieces.append(piece)
            length += len(piece)
            if length > longest:
                raise DataError(
                    f"{path}, line {number}, is in a document of more than {longest:,} characters, which is the "
                    f"limit. Split it with {_SEPARATOR}."
                )
    yield "".join(pieces).strip()


def _json_documents(path: Path, longest: int) -> Iterator[str]:
    for number, line in lines.numbered(path, longest):
        if line.strip():
            yield _text_field(path, number, line)


def _text_field(path: Path, number: int, line: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}, line {number}, is not JSON ({error}). Put one whole object on each line.") from error
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        keys = f" Its keys are: {', '.join(record)}." if isinstance(record, dict) else ""
        raise DataError(f'{path}, line {number}, has no string under "text".{keys} Write lines as {{"text": "..."}}.')
    return text
