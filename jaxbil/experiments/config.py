"""What every config shares: strict types, and errors that name the key."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Self, TypeVar

import numpy as np
import pydantic

from jaxbil.errors import ConfigError, suggest


class Settings(pydantic.BaseModel):
    """Values that are checked when given and when assigned. Nothing is coerced: 2.5 is no epoch count."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, validate_assignment=True, allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        with self._explained():
            super().__init__(**{key: _plain(value) for key, value in values.items()})

    def __setattr__(self, key: str, value: Any) -> None:
        with self._explained():
            super().__setattr__(key, _plain(value))

    def replace(self, /, **changes: Any) -> Self:
        """A copy with other values. A key with dots reaches into nested values."""
        whole = {key: value for key, value in changes.items() if "." not in key}
        values = type(self)(**{**self.model_dump(), **whole}).model_dump()
        for key in changes.keys() - whole.keys():
            *parents, last = key.split(".")
            place = values
            for depth, parent in enumerate(parents):
                if not isinstance(place.get(parent), dict):
                    nested = [name for name, inner in place.items() if isinstance(inner, dict)]
                    path = ".".join(parents[: depth + 1])
                    raise ConfigError(f"Cannot set {key}: {path!r} has no keys. {suggest(parent, nested or place)}")
                place = place[parent]
            place[last] = changes[key]
        return type(self)(**values)

    @classmethod
    @contextmanager
    def _explained(cls) -> Iterator[None]:
        try:
            yield
        except pydantic.ValidationError as error:
            raise ConfigError("\n".join(cls._explain(problem) for problem in error.errors())) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] in ("extra_forbidden", "no_such_attribute"):
            return f"Unknown config key {key!r}. {suggest(key, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"Config key {key!r} needs a value."
        if problem["type"] == "value_error":
            return f"In config key {key!r}: {problem['ctx']['error']}"
        rule = problem["msg"].removeprefix("Input ")
        return f"Config key {key!r} {rule[0].lower()}{rule[1:]}; got {problem['input']!r}."


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | range) else (value,)


def _axis(value: Any) -> tuple[Any, ...]:
    values = _as_tuple([part.strip() for part in value.strip("()[]").split(",")] if isinstance(value, str) else value)
    if not values or any(values.count(item) > 1 for item in values):
        raise ValueError(f"give one or more values, each once; got {list(values)}.")
    return values


def _seed_tuple(value: Any) -> tuple[Any, ...]:
    seeds = _as_tuple(value)
    if not seeds:
        raise ValueError('give at least one seed, such as "(1,2)".')
    if repeated := [seed for seed in seeds if seeds.count(seed) > 1]:
        raise ValueError(f"seed {repeated[0]!r} appears twice, which would understate the spread. List it once.")
    return seeds


T = TypeVar("T")
Several = Annotated[tuple[T, ...], pydantic.BeforeValidator(_as_tuple)]
Axis = Annotated[tuple[T, ...], pydantic.BeforeValidator(_axis)]  # of a sweep's grid
PathText = Annotated[str, pydantic.BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Seeds = Annotated[tuple[Annotated[int, pydantic.Field(ge=0, lt=2**32)], ...], pydantic.BeforeValidator(_seed_tuple)]
