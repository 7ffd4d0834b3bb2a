"""Arrays by name, from Python or an .npz file."""

import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.data.assemble import Examples, Part
from jaxbil.errors import DataError

_HELD_OUT = ("test", "val", "valid", "validation")  # the first that is there is the test split
_ROLES = {
    **dict.fromkeys(("x", "image", "images", "data", "inputs", "features"), "x"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "y"),
}


def read(arrays: Mapping[str, Any], origin: str) -> Examples:
    found: dict[tuple[str, str], str] = {}
    for key in arrays:
        words = re.split(r"[-_ ]", str(key).lower())
        roles, splits = [_ROLES[w] for w in words if w in _ROLES], [w for w in words if w not in _ROLES]
        if len(roles) == 1 and splits in ([], ["train"], *([name] for name in _HELD_OUT)):
            place = (roles[0], "".join(splits) or "train")
            if found.setdefault(place, key) != key:
                raise DataError(f"{origin} has both {found[place]} and {key}. Keep one of them.")
    splits = ["train", *(name for name in _HELD_OUT if ("x", name) in found or ("y", name) in found)][:2]
    if any((role, split) not in found for role in "xy" for split in splits):
        raise DataError(
            f"{origin} holds {', '.join(map(str, arrays)) or 'nothing'}. Name the arrays x and y, or x_train, "
            "y_train, x_test and y_test."
        )
    parts = [Part(arrays[found["x", s]], arrays[found["y", s]], f"{found['x', s]} in {origin}") for s in splits]
    features = list(map(str, parts[0].x.columns)) if isinstance(parts[0].x, pd.DataFrame) else None
    if features and isinstance(parts[-1].x, pd.DataFrame) and list(map(str, parts[-1].x.columns)) != features:
        raise DataError(
            f"The training and test tables in {origin} have different columns. Give both the same, in order."
        )
    return Examples(parts[0], parts[1] if len(parts) > 1 else None, features)


def has_labels(names: list[str]) -> bool:
    return any(_ROLES.get(word) == "y" for name in names for word in re.split(r"[-_ .]", name.lower()))


def read_npz(path: Path) -> Examples:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise zipfile.BadZipFile("it is no zip archive, or is cut short")
            file.seek(0)
            with np.load(file) as arrays:
                return read(arrays, str(path))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"Cannot read {path}: {error}. Save plain arrays of numbers or text with numpy.savez."
        ) from error
