"""IDX, the file format of MNIST and its relatives, and a folder of such files."""

import math
import re
from pathlib import Path

import numpy as np

from jaxbil.classifiers.datasets.assemble import Examples, RawSplit
from jaxbil.errors import DataError
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.decoding import unpacked, unpacked_size

_UNSIGNED_BYTE = 0x08
_BLOCK = 1 << 24
_ALWAYS_FITS = 1 << 28

IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def read(folder: Path, prefix: str = r"[^.]*") -> Examples:
    paths = find(folder, prefix)
    paths = paths if any(paths[2:]) else paths[:2]
    if missing := [file for file, path in zip(IDX_FILES, paths, strict=False) if path is None]:
        raise DataError(f"{folder} lacks {', '.join(missing)}. Put them there, gzipped or unpacked.")
    files = [path for path in paths if path]
    if len({re.sub(r"(train|t10k|test)-(images|labels)[-.]idx.*", "", path.name) for path in files}) > 1:
        raise DataError(f"{folder} mixes data sets: {', '.join(path.name for path in files)}. Give all one prefix.")
    return Examples([_split(images, labels) for images, labels in zip(files[::2], files[1::2], strict=True)])


def find(folder: Path, prefix: str = r"[^.]*") -> list[Path | None]:
    """The files that stand for `IDX_FILES`, also with a prefix and as archive tools rename them."""
    names = sorted(path.name for path in folder.glob("*") if path.is_file())
    found = []
    for file in IDX_FILES:
        pattern = file.removesuffix(".gz").replace("t10k", "(?:t10k|test)").replace("-idx", "[-.]idx")
        matches = [m for name in names if (m := re.fullmatch(rf"({prefix}){pattern}(\.gz)?", name))]
        if len({match[1] for match in matches}) > 1:
            raise DataError(
                f"{folder} holds several data sets: {', '.join(m[0] for m in matches)}. Give each a folder."
            )
        found.append(folder / matches[-1][0] if matches else None)
    return found


def _split(images: Path, labels: Path) -> RawSplit:
    x = read_idx(images, axes=3)
    x = x.swapaxes(1, 2) if images.name.startswith("emnist") else x  # EMNIST stores columns first
    return RawSplit(x, read_idx(labels, axes=1), f"{images}, with {labels.name},")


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
