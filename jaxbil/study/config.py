"""What every config shares: strict types, and errors that name the key."""

import os
import reprlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
import pydantic

from jaxbil.errors import ConfigError, suggest

MOST_VALUES = 10_000  # of a key that lists several
_LARGEST_NUMBER = 10**15
_MOST_PROBLEMS = 10  # in one message
_ONE, _SEVERAL = "<one>", "<several>"  # the forms of a `OneOrAxis`, which pydantic adds to the name of a faulty key

_quote = reprlib.Repr()
_quote.maxstring = 200


class Settings(pydantic.BaseModel):
    """Values that are checked when given and when assigned. Nothing is coerced: 2.5 is no epoch count.

    A stored run takes in more values under its `GROWING` keys, and any value under its `FREE` keys.
    """

    GROWING: ClassVar[tuple[str, ...]] = ()
    FREE: ClassVar[tuple[str, ...]] = ()

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, validate_assignment=True, allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        with self._explained():
            super().__init__(**{key: _plain(value) for key, value in values.items()})

    def __setattr__(self, key: str, value: Any) -> None:
        were_idle = self.idle_keys()
        with self._explained():
            super().__setattr__(key, _plain(value))
        self.model_fields_set.difference_update(self.idle_keys().keys() - were_idle.keys() - {key})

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
        copy = type(self)(**values)
        # A named config's value that these changes leave without effect is no mistake of the caller's.
        inherited = self.model_fields_set - (copy.idle_keys().keys() - self.idle_keys().keys())
        copy.model_fields_set.intersection_update(inherited | {key.partition(".")[0] for key in changes})
        return copy

    def axis_sizes(self) -> dict[str, int]:
        """How many values each axis of the grid has."""
        return {key: len(getattr(self, key)) for key in self.GROWING}

    def idle_keys(self) -> dict[str, str]:
        """The keys that have no effect beside the others' values, each with the reason and a remedy."""
        return {}

    def refuse_idle_keys(self, typed: Collection[str] = ()) -> None:
        """Those that were given a value other than their default, or that were `typed` on the command line."""
        fields = type(self).model_fields
        for key, reason in self.idle_keys().items():
            is_default = self.model_dump()[key] in (fields[key].default, self.values_if_absent()[key])
            if key in typed or (key in self.model_fields_set and not is_default):
                raise ConfigError(f"{key} has no effect {reason}, or leave {key} out.")

    def uncompared_keys(self) -> list[str]:
        """Those that a stored run may have been given in vain, which must not keep it from resuming.

        Nor does `encoding` count: what it changes shows in the data's fingerprint and names.
        """
        return [*self.idle_keys(), *({"encoding"} & type(self).model_fields.keys())]

    def protocol_values(self) -> dict[str, Any]:
        """The values to compare with a paper's. Two spellings of one protocol must give the same."""
        return self.model_dump()

    def values_if_absent(self) -> dict[str, Any]:
        """What each key means in a run that was stored before the key existed."""
        return type(self).model_construct().model_dump()

    @pydantic.field_validator("*")
    @classmethod
    def _countable(cls, value: Any) -> Any:
        """JAX and NumPy overflow on larger counts, before any check of the memory can name them."""
        for number in value if isinstance(value, tuple) else (value,):
            if isinstance(number, int) and number > _LARGEST_NUMBER:
                raise ValueError(f"{number} is too large. Give at most {_LARGEST_NUMBER:.0e}.")
        return value

    @classmethod
    @contextmanager
    def _explained(cls) -> Iterator[None]:
        try:
            yield
        except pydantic.ValidationError as error:
            raise ConfigError("\n".join(map(cls._explain, error.errors()[:_MOST_PROBLEMS]))) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(str(part) for part in problem["loc"] if part not in (_ONE, _SEVERAL))
        if problem["type"] in ("extra_forbidden", "no_such_attribute"):
            return f"Unknown config key {key!r}. {suggest(key, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"Config key {key!r} needs a value."
        if problem["type"] == "value_error":
            return f"In config key {key!r}: {problem['ctx']['error']}"
        rule = problem["msg"].removeprefix("Input ")
        return f"Config key {key!r} {rule[0].lower()}{rule[1:]}; got {_quote.repr(problem['input'])}."


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, list | tuple | range) and value[MOST_VALUES:]:
        raise ValueError(f"give at most {MOST_VALUES:,} values. Split them over several runs.")
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | range) else (value,)


def comma_separated(value: Any) -> Any:
    """Text such as "a, b" or "(a,b)" as a list. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    inside = value.strip("()[]") if value.startswith(("(", "[")) else value
    return [part.strip() for part in inside.split(",")]


def _names(value: Any) -> tuple[Any, ...]:
    """The command line reads a name such as 2020 as a number."""
    names = _as_tuple(comma_separated(value))
    return tuple(str(name) if type(name) is int else name for name in names)


def _repeated(values: tuple[Any, ...]) -> list[Any]:
    counts = Counter(value for value in values if isinstance(value, Hashable))
    return [value for value, count in counts.items() if count > 1]


def _axis(value: Any) -> tuple[Any, ...]:
    values = _as_tuple(comma_separated(value))
    if not values or _repeated(values):
        raise ValueError(f"give one or more values, each once; got {list(values)}.")
    return values


def _one_or_axis(value: Any) -> Any:
    values = _axis(value) if isinstance(value, list | tuple | range) else (value,)
    return values[0] if len(values) == 1 else values


def axis_values(value: Any) -> tuple[Any, ...]:
    """Those of a `OneOrAxis`, also as it reads back from JSON."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _seed_tuple(value: Any) -> tuple[Any, ...]:
    seeds = _as_tuple(value)
    if not seeds:
        raise ValueError('give at least one seed, such as "(1,2)".')
    if repeated := _repeated(seeds):
        raise ValueError(f"seed {repeated[0]!r} appears twice, which would understate the spread. List it once.")
    return seeds


T = TypeVar("T")
Several = Annotated[tuple[T, ...], pydantic.BeforeValidator(_as_tuple)]
Axis = Annotated[tuple[T, ...], pydantic.BeforeValidator(_axis)]  # of a sweep's grid
OneOrAxis = Annotated[  # a single value stays as it is
    Annotated[T, pydantic.Tag(_ONE)] | Annotated[tuple[T, ...], pydantic.Tag(_SEVERAL)],
    pydantic.Discriminator(lambda value: _SEVERAL if isinstance(value, tuple) else _ONE),
    pydantic.BeforeValidator(_one_or_axis),
]
Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_names)]
PathText = Annotated[str, pydantic.BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Seeds = Annotated[tuple[Annotated[int, pydantic.Field(ge=0, lt=2**32)], ...], pydantic.BeforeValidator(_seed_tuple)]
