"""The LIBSVM text format, in which USPS is published."""

import bz2
import math
from pathlib import Path

import numpy as np

from jaxbil.errors import DataError


def read_libsvm(path: Path, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `width` values, zero where absent, and their labels. bzip2 is recognised by content."""
    try:
        content = path.read_bytes()
        text = (bz2.decompress(content) if content.startswith(b"BZh") else content).decode("utf-8-sig")
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"Cannot read {path}: {error}. Replace it with a good copy.") from error
    rows, labels = [], []
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        try:
            labels.append(_finite(words[0]))
            rows.append(np.zeros(width))
            for index, _, value in (word.partition(":") for word in words[1:]):
                if not 1 <= int(index) <= width:
                    raise ValueError(f"index {index} is outside 1 to {width}")
                rows[-1][int(index) - 1] = _finite(value)
        except ValueError as error:
            raise DataError(
                f"{path}, line {number}, is not `label index:value ...` ({error}). Replace the file."
            ) from error
    if not rows:
        raise DataError(f"{path} holds no examples. Replace it with a good copy.")
    return np.stack(rows), np.array(labels)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not finite")
    return value
