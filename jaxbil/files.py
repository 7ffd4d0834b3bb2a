"""File writes that a crash cannot leave half done."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from jaxbil.errors import StorageError

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step, so that it holds the old content or the new, never a part."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Free some space or fix the permissions, then run again."
        ) from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False, ensure_ascii=False) + "\n")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    write_atomically(path, table.map(as_text).to_csv(index=False))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"Cannot read {path}: {error}. Restore it from a copy, or use another folder.") from error
    if not isinstance(content, dict):
        raise StorageError(f"{path} should hold a JSON object. Restore it from a copy, or use another folder.")
    return content
