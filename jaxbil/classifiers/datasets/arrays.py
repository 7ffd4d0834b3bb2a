"""Arrays by name, from Python or an .npz file."""

import math
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.classifiers.datasets import columns
from jaxbil.classifiers.datasets.assemble import Examples, RawSplit
from jaxbil.classifiers.datasets.cells import RawTable
from jaxbil.errors import DataError, InputError
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.data_files import HELD_OUT, TRAINING
from jaxbil.storage.decoding import LARGEST_RATIO

_ANY_RATIO = 256 * 10**6  # bytes; sparse arrays of floats pack very well
_ROLES = {
    **dict.fromkeys(("x", "image", "images", "data", "inputs", "features"), "x"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "y"),
}


def read(
    arrays: Mapping[str, Any], origin: str, drop_columns: Sequence[str] = (), regression: bool = False
) -> Examples:
    keys = _keys(arrays, origin)
    held_out = [split for split in HELD_OUT if ("x", split) in keys or ("y", split) in keys]
    used = ["train", *held_out[:1]]
    if any((role, split) not in keys for role in "xy" for split in used):
        raise DataError(
            f"{origin} holds {', '.join(map(str, arrays)) or 'nothing'}. Name the arrays x and y, or x_train, "
            "y_train, x_test and y_test."
        )
    splits = [RawSplit(arrays[keys["x", s]], arrays[keys["y", s]], f"{keys['x', s]} in {origin}") for s in used]
    notes = [f"Its {split} split was left out, since it has a {held_out[0]} split." for split in held_out[1:]]
    if unused := [str(key) for key in arrays if key not in keys.values()]:
        notes.append(f"Its arrays {', '.join(unused[:10])} were left out.")
    names = None
    if isinstance(splits[0].x, pd.DataFrame) and not splits[0].x.empty:
        found = _features(splits, drop_columns)
        splits = [split._replace(x=x) for split, x in zip(splits, found.values, strict=True)]
        names = found.names
        notes += found.notes
        x, y, origin = splits[0]
        columns.check_identifiers(names, x, origin, np.ravel(y) if regression else None)
    elif drop_columns:
        raise InputError(f"drop_columns needs named columns, and {splits[0].origin} has none. Give a DataFrame.")
    target = str(getattr(splits[0].y, "name", None) or "y") if regression else None
    return Examples(splits, names, notes=notes, target=target)


def has_labels(names: list[str]) -> bool:
    return any(_ROLES.get(word) == "y" for name in names for word in re.split(r"[-_ .]", name.lower()))


def read_npz(path: Path, regression: bool = False) -> Examples:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise zipfile.BadZipFile("it is no zip archive, or is cut short")
            file.seek(0)
            with np.load(file) as arrays:
                _check_size(arrays.zip, path)
                return read(arrays, str(path), regression=regression)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"Cannot read {path}: {error}. Save plain arrays of numbers or text with numpy.savez."
        ) from error


def _check_size(archive: zipfile.ZipFile, path: Path) -> None:
    """From the archive's list and the arrays' headers, before anything is unpacked."""
    size = sum(member.file_size for member in archive.infolist())
    if size > max(_ANY_RATIO, LARGEST_RATIO * path.stat().st_size):
        raise DataError(
            f"{path} unpacks to more than {LARGEST_RATIO} times its size, which is the limit. If it really holds "
            "your data, save it with numpy.savez, which does not compress."
        )
    values = 0
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            with archive.open(member) as file:
                is_first_version = np.lib.format.read_magic(file) == (1, 0)
                reader = (
                    np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
                )
                shape, _, dtype = reader(file)
            if not dtype.hasobject and math.prod(shape) * max(1, dtype.itemsize) > member.file_size:
                raise ValueError(f"{member.filename} is too short for its shape, {list(shape)}")
            values += math.prod(shape)
    require_memory(size + 4 * values, f"Unpacking {path}", "Use fewer examples.")


def _keys(arrays: Mapping[str, Any], origin: str) -> dict[tuple[str, str], str]:
    """The key of each array that has a role, "x" or "y", by that role and its split."""
    found: dict[tuple[str, str], str] = {}
    for key in arrays:
        words = re.split(r"[-_ ]", str(key).lower())
        roles = [_ROLES[word] for word in words if word in _ROLES]
        others = [word for word in words if word not in _ROLES] or ["train"]
        if len(roles) == 1 and len(others) == 1 and others[0] in (*TRAINING, *HELD_OUT):
            place = (roles[0], "train" if others[0] in TRAINING else others[0])
            if found.setdefault(place, key) != key:
                raise DataError(f"{origin} has both {found[place]} and {key}. Keep one of them.")
    return found


def _features(splits: Sequence[RawSplit], drop_columns: Sequence[str]) -> columns.Features:
    names = list(map(str, splits[0].x.columns))
    tables = columns.aligned(columns.dropped([_table(split, names) for split in splits], drop_columns))
    frames = [table.frame for table in tables]
    values = [np.asarray(frame) for frame in frames]
    is_plain = all(x.size and x.dtype.kind in "biuf" and np.isfinite(x).all() for x in values)
    if is_plain and not any(map(columns.named_as_identifier, frames[0].columns)):
        return columns.Features(list(frames[0].columns), values, [])  # plain numbers, which need no copy
    return columns.features(tables)


def _table(split: RawSplit, names: list[str]) -> RawTable:
    """Test inputs that are no DataFrame take the `names` of the training columns."""
    try:
        frame = split.x if isinstance(split.x, pd.DataFrame) else pd.DataFrame(np.asarray(split.x), columns=names)
    except (TypeError, ValueError) as error:
        raise DataError(f"{split.origin} does not fit the training columns ({error}). Give both the same.") from error
    if frame.empty:
        raise DataError(f"{split.origin} holds no examples. Fill it, or leave it out.")
    frame = frame.copy(deep=False)
    frame.index = pd.RangeIndex(len(frame))
    frame.columns = list(map(str, frame.columns))
    return RawTable(frame, split.origin)
