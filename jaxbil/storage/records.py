"""Typed results as the flat, named arrays that files hold. Only this module builds or parses those names.

A record is a dataclass or a NamedTuple. Its fields are arrays, tables, further records, or dicts of arrays, and
each may be None. Nested names are joined by an underscore, and a table's columns are `table/<name>/<column>`.

A field's name is its stored name, unless the class has another for it in a dict `STORED_AS`. That is how a field is
renamed. With "" there, a nested record's names stand alone.

>>> class Curves(typing.NamedTuple):
...     history: dict[str, np.ndarray]
...     best: np.ndarray | None = None
>>> to_arrays(Curves({"loss": np.ones(2)}))
{'history_loss': array([1., 1.])}
>>> from_arrays(Curves, _)
Curves(history={'loss': array([1., 1.])}, best=None)
"""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd

R = TypeVar("R")

_TABLE = "table/"


class IncompleteRecord(KeyError):
    """A part that may be None is stored, but lacks the named field."""


def to_arrays(value: Any, name: str = "") -> dict[str, np.ndarray]:
    if value is None:
        return {}
    if isinstance(value, pd.DataFrame):
        return {f"{_TABLE}{name}/{column}": _column_array(cells) for column, cells in value.items()}
    if isinstance(value, Mapping):
        parts = [(_joined(name, key), part) for key, part in value.items()]
    elif _is_record(type(value)):
        parts = [(stored, getattr(value, field)) for field, stored in _stored_names(type(value), name).items()]
    else:
        return {name: np.asarray(value)}
    return {key: array for stored, part in parts for key, array in to_arrays(part, stored).items()}


def from_arrays(kind: type[R], arrays: Mapping[str, np.ndarray]) -> R:
    """The record that `to_arrays` flattened. Raises KeyError for a missing field that may not be None.

    A field that may be None is so only if nothing of it is stored.
    """
    return _read(kind, "", arrays, tables_in(arrays))


def tables_in(arrays: Mapping[str, np.ndarray]) -> dict[str, pd.DataFrame]:
    columns: dict[str, dict[str, np.ndarray]] = {}
    for key, cells in arrays.items():
        if key.startswith(_TABLE):
            name, column = key.removeprefix(_TABLE).split("/", 1)
            columns.setdefault(name, {})[column] = cells
    return {name: pd.DataFrame(table) for name, table in columns.items()}


def _read(kind: Any, name: str, arrays: Mapping[str, np.ndarray], tables: Mapping[str, pd.DataFrame]) -> Any:
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        if not _is_stored(kind, name, arrays, tables):
            return None
        try:
            return _read(typing.get_args(kind)[0], name, arrays, tables)
        except KeyError as missing:
            raise IncompleteRecord(*missing.args) from None
    if kind is pd.DataFrame:
        return tables[name]
    if typing.get_origin(kind) is dict:
        prefix = _joined(name, "")
        return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
    if _is_record(kind):
        hints = typing.get_type_hints(kind)
        names = _stored_names(kind, name)
        return kind(**{field: _read(hints[field], stored, arrays, tables) for field, stored in names.items()})
    return arrays[name]


def _is_stored(kind: Any, name: str, arrays: Mapping[str, np.ndarray], tables: Mapping[str, pd.DataFrame]) -> bool:
    """Whether any part of it is."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    if _is_record(kind):
        hints = typing.get_type_hints(kind)
        names = _stored_names(kind, name)
        return any(_is_stored(hints[field], stored, arrays, tables) for field, stored in names.items())
    if typing.get_origin(kind) is dict:
        return bool(_read(kind, name, arrays, tables))
    return name in (tables if kind is pd.DataFrame else arrays)


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _stored_names(kind: Any, name: str) -> dict[str, str]:
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    renamed = getattr(kind, "STORED_AS", {})
    return {field: _joined(name, stored) if (stored := renamed.get(field, field)) else name for field in fields}


def _joined(name: str, part: str) -> str:
    return f"{name}_{part}" if name else part


def _column_array(cells: pd.Series) -> np.ndarray:
    return cells.to_numpy(None if pd.api.types.is_numeric_dtype(cells) else str)
