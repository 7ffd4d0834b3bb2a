"""Documents, streamed from text files.

A .jsonl file has one on each line. So has a .txt file, unless `<|endoftext|>` separates them.
"""

import functools
import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxbil.errors import DataError, InputError
from jaxbil.runtime.resources import require_memory
from jaxbil.storage import decoding
from jaxbil.storage.data_files import PICTURES, is_paperwork, listed, visible_files

_log = logging.getLogger(__name__)

Text = str | os.PathLike[str] | Iterable[str]

# In characters. Analysis tokenizes only the start of a document, but training all of it, which takes gigabytes.
LONGEST_DOCUMENT = 50_000_000
LONGEST_TRAINING_DOCUMENT = 5_000_000
_MOST_JSON_VALUES = 2_000_000  # in a line; each takes up to 200 bytes once it is parsed

_SUFFIXES = (".txt", ".jsonl", ".ndjson")
_UNREADABLE_SHARDS = (".parquet", ".arrow", ".zst", ".xz", ".bz2", ".json.gz")
_SEPARATOR = "<|endoftext|>"
_SEPARATOR_LINE = re.compile(rf"^[ \t]*{re.escape(_SEPARATOR)}[ \t]*$", re.MULTILINE)
# The separator where it ends a text, and is not mentioned: after a sentence, or against a word at a line's edge.
_BOUNDARY = re.compile(
    r"""[.!?\u3002]["'\u201d\u2019]? ?@|^@\w|\w@$|^@$""".replace("@", re.escape(_SEPARATOR)), re.MULTILINE
)
_FEWEST_BOUNDARIES = 3


def documents(text: Text, encoding: str | None = None) -> Iterator[str]:
    """The documents in a file, a folder, or a list of strings. Blank ones are left out.

    `encoding` is that of the files without a byte-order mark; by default UTF-8.
    """
    if isinstance(text, str | os.PathLike):
        return _documents_in(text_files(text), LONGEST_DOCUMENT, encoding)
    if not isinstance(text, Iterable):
        raise InputError(f"text must be a path or a list of strings; got {type(text).__name__}.")
    return _non_blank(text)


def training_files(place: str | os.PathLike[str]) -> list[Path]:
    """As `text_files`, once it is known that their tokens fit in memory."""
    files = text_files(place)
    size = 0

    def check(more: float) -> None:
        # A token of 4 bytes stands for 2 to 4 bytes of text.
        require_memory(2 * (size + more), f"Holding the tokens of {place}", "Train on a part of the text.")

    for path in files:
        size += decoding.unpacked_size(path, check)
    return files


def training_documents(files: Sequence[Path], encoding: str | None = None) -> Iterator[str]:
    """The documents in some of the `training_files`, each short enough to tokenize whole."""
    return _documents_in(files, LONGEST_TRAINING_DOCUMENT, encoding)


def is_text(place: str | os.PathLike[str]) -> bool:
    """Whether this is meant as text: a file of it, or a folder that holds such files and no other data."""
    path = Path(place).expanduser()
    files = _data_files(visible_files(path)) if path.is_dir() else [path] if path.is_file() else []
    return bool(files) and all(_is_readable(file) or file.name.lower().endswith(_UNREADABLE_SHARDS) for file in files)


def text_files(place: str | os.PathLike[str]) -> list[Path]:
    """The file, or all of a folder's files but its paperwork. A folder that can be read only in part is refused."""
    path = Path(place).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists fails on a long text passed by mistake)
        raise DataError(
            f"{str(place)[:200]!r} does not exist. Give a .txt or .jsonl file, a folder, or a list of texts."
        )
    everything = visible_files(path) if path.is_dir() else [path]
    files = _data_files(everything) if path.is_dir() else everything
    if path.is_dir() and (unreadable := [file for file in files if not _is_readable(file)]):
        raise DataError(
            f"{path} holds {listed(unreadable, path)}, which cannot be read as text. Save them as .txt or .jsonl, "
            "plain or gzipped, or if they are no part of the text, move them out of the folder."
        )
    if paperwork := sorted(set(everything) - set(files)):
        _warn_once(f"{path}: Its files {listed(paperwork, path)} are no documents by their names, and were left out.")
    if not any(map(_is_readable, files)):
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


@functools.cache
def _warn_once(message: str) -> None:
    """A run reads its text many times over, and should not repeat what it found there."""
    _log.warning(message)


def _data_files(files: Sequence[Path]) -> list[Path]:
    return [file for file in files if not is_paperwork(file) and file.suffix.lower() not in PICTURES]


def _is_readable(path: Path) -> bool:
    return _suffix(path) in _SUFFIXES


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _non_blank(texts: Iterable[str]) -> Iterator[str]:
    for document in texts:
        if not isinstance(document, str):
            raise InputError(f"Each document must be a string; got {type(document).__name__}.")
        if document.strip():
            # JSON can spell half an emoji, which no tokenizer takes.
            yield document.encode(errors="replace").decode()


def _documents_in(files: Sequence[Path], longest: int, encoding: str | None) -> Iterator[str]:
    return _non_blank(itertools.chain.from_iterable(_file_documents(path, longest, encoding) for path in files))


def _file_documents(path: Path, longest: int, encoding: str | None) -> Iterator[str]:
    if _suffix(path) != ".txt":
        return _json_documents(path, longest, encoding)
    # A first document that can be trained on ends within this start. To look further would hold up a stream.
    start = decoding.read(path, LONGEST_TRAINING_DOCUMENT + len(_SEPARATOR), encoding)
    if _SEPARATOR in start:
        _require_separators(start, path)
        return _separated_documents(path, longest, encoding)
    return _line_documents(path, longest, encoding)


def _require_separators(start: str, path: Path) -> None:
    """Refuse a file whose `start` may only mention the separator."""
    count = start.count(_SEPARATOR)
    is_frequent = 2 * count >= sum(1 for line in start.split("\n") if line.strip())
    ends_texts = len(_BOUNDARY.findall(start)) >= max(_FEWEST_BOUNDARIES, count / 2)
    if not (_SEPARATOR_LINE.search(start) or is_frequent or ends_texts):
        raise _ambiguous_separator(path, 1 + start.count("\n", 0, start.index(_SEPARATOR)))


def _ambiguous_separator(path: Path, number: int) -> DataError:
    return DataError(
        f"{path}, line {number}, has {_SEPARATOR}, which is too rare in the file to tell whether it separates the "
        "documents or is only mentioned. If it separates them, add it as the file's first line. If each line is a "
        "document, remove it, or save the text as .jsonl."
    )


def _line_documents(path: Path, longest: int, encoding: str | None) -> Iterator[str]:
    for number, line in decoding.numbered(path, longest, encoding):
        if _SEPARATOR in line and _BOUNDARY.search(line):
            raise _ambiguous_separator(path, number)
        yield line.removesuffix("\n")


def _separated_documents(path: Path, longest: int, encoding: str | None) -> Iterator[str]:
    pieces: list[str] = []
    length = 0
    # A line may hold many documents, so it has the wider limit.
    for number, line in decoding.numbered(path, LONGEST_DOCUMENT, encoding):
        for index, piece in enumerate(line.split(_SEPARATOR)):
            if index > 0:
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


def _json_documents(path: Path, longest: int, encoding: str | None) -> Iterator[str]:
    return (_text_field(path, number, record) for number, record in json_lines(path, longest, encoding))


def json_lines(path: Path, longest: int, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """The value on each line that is not blank, with the line's number."""
    for number, line in decoding.numbered(path, longest, encoding):
        if line.strip():
            yield number, _parsed(path, number, line)


def _parsed(path: Path, number: int, line: str) -> Any:
    if len(line) > _MOST_JSON_VALUES and sum(map(line.count, ",[{")) > _MOST_JSON_VALUES:
        raise DataError(
            f"{path}, line {number}, has more than {_MOST_JSON_VALUES:,} commas and brackets, which is the limit. "
            'Write one document on each line, as {"text": "..."}.'
        )
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}, line {number}, is not JSON ({error}). Put one whole object on each line.") from error


def _text_field(path: Path, number: int, record: Any) -> str:
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        keys = f" Its keys are: {', '.join(record)[:500]}." if isinstance(record, dict) else ""
        raise DataError(f'{path}, line {number}, has no string under "text".{keys} Write lines as {{"text": "..."}}.')
    return text
