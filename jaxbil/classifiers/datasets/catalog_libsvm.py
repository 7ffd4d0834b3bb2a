"""The LIBSVM text format, in which USPS is published."""

import math
from pathlib import Path

import numpy as np

from jaxbil.errors import DataError
from jaxbil.storage import decoding

_MOST_LINES = 100_000  # ten times USPS


def read_libsvm(path: Path, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `width` values, zero where absent, and their labels."""
    rows, labels = [], []
    for number, line in decoding.numbered(path, 100 * width):
        if number > _MOST_LINES:
            raise DataError(f"{path} has more than {_MOST_LINES:,} lines, which is the limit. Replace the file.")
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
