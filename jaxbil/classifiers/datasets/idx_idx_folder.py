"""A folder of IDX files, named as MNIST's or EMNIST's are."""

import re
from pathlib import Path

from jaxbil.classifiers.datasets.assemble import Examples, Part
from jaxbil.classifiers.datasets.idx import read_idx
from jaxbil.errors import DataError

IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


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


def read(folder: Path, prefix: str = r"[^.]*") -> Examples:
    paths = find(folder, prefix)
    paths = paths if any(paths[2:]) else paths[:2]
    if missing := [file for file, path in zip(IDX_FILES, paths, strict=False) if path is None]:
        raise DataError(f"{folder} lacks {', '.join(missing)}. Put them there, gzipped or unpacked.")
    files = [path for path in paths if path]
    if len({re.sub(r"(train|t10k|test)-(images|labels)[-.]idx.*", "", path.name) for path in files}) > 1:
        raise DataError(f"{folder} mixes data sets: {', '.join(path.name for path in files)}. Give all one prefix.")
    return Examples(_part(*files[:2]), _part(*files[2:]) if files[2:] else None)


def _part(images: Path, labels: Path) -> Part:
    x = read_idx(images, axes=3)
    x = x.swapaxes(1, 2) if images.name.startswith("emnist") else x  # EMNIST stores columns first
    return Part(x, read_idx(labels, axes=1), f"{images}, with {labels.name},")
