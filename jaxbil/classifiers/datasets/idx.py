"""IDX, the file format of MNIST and its relatives."""

import math
from pathlib import Path

import numpy as np

from jaxbil.errors import DataError
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.decoding import unpacked, unpacked_size

_UNSIGNED_BYTE = 0x08
_BLOCK = 1 << 24
_ALWAYS_FITS = 1 << 28


def read_idx(path: Path, axes: int) -> np.ndarray:
    """An array of bytes with that many axes."""

    def damaged(cause: str) -> DataError:
        return DataError(f"{path} {cause}. Replace it with a good copy.")

    with unpacked(path) as file:
        header = file.read(4 + 4 * axes)
        if header.lstrip().startswith(b"<"):
            raise damaged("is a web page, not an IDX file")
        if len(header) < 4 + 4 * axes:
            raise damaged("is truncated: it ends inside its header")
        if header[:3] != bytes([0, 0, _UNSIGNED_BYTE]):
            raise damaged(f"is not an IDX file of unsigned bytes: it starts with {header[:4].hex(' ')}")
        if header[3] != axes:
            raise damaged(f"has {header[3]} axes, not {axes} (are images and labels swapped?)")
        shape = tuple(int(size) for size in np.frombuffer(header, ">u4", offset=4))
        size = math.prod(shape)
        if size > _ALWAYS_FITS:  # a pixel is held as its byte and as a float
            unpacked_size(path, lambda found: require_memory(5 * found, f"Reading {path}", "Use fewer examples."))
        # In blocks, so that a header which claims terabytes allocates nothing.
        body = bytearray()
        while len(body) <= size and (block := file.read(_BLOCK)):
            body += block
    if size == 0:
        raise damaged(f"holds no examples: its shape is {list(shape)}")
    if len(body) < size:
        raise damaged(f"is truncated: its header promises {size:,} bytes and {len(body):,} follow")
    if len(body) > size:
        raise damaged(f"holds more than the {size:,} bytes that its header promises")
    return np.frombuffer(body, np.uint8).reshape(shape)
