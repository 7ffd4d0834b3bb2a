"""Another library's JSON config, read so that no setting passes unnoticed."""

import reprlib
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from jaxbil.errors import CheckpointError
from jaxbil.storage.files import JsonLimits, JsonTooDeep, JsonTooLarge
from jaxbil.storage.source import check_contents, unreadable

LARGEST_JSON = 3 * 10**6
MOST_LAYERS = 1024
_LARGEST_COUNT = 2**31 - 1
_IN_A_HEADER = JsonLimits(depth=32)
_IN_A_FILE = _IN_A_HEADER._replace(containers=150_000)
_REQUIRED: Any = object()


class Options:
    def __init__(self, path: Path, values: Any) -> None:
        if not isinstance(values, dict):
            raise unreadable(path, f"expected a JSON object, found {reprlib.repr(values)}")
        self.path = path
        self.values = values
        self._read: set[str] = set()

    @classmethod
    def load(cls, path: Path, largest: int = LARGEST_JSON) -> Self:
        check_contents(path, largest)
        return cls.parse(path, path.read_bytes(), _IN_A_FILE)

    @classmethod
    def parse(cls, path: Path, text: bytes, limits: JsonLimits = _IN_A_HEADER) -> Self:
        try:
            return cls(path, limits.parse(text))
        except JsonTooLarge:
            fault = f"has over {limits.containers:,} lists and objects"
        except JsonTooDeep:
            fault = f"is nested more than {limits.depth} levels deep, as no config is"
        except ValueError as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}. Mend it there, or download it again.") from error
        raise CheckpointError(f"{path} {fault}. Is it the right file?")

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The value, which must be of type `kind`. A null counts as absent."""
        self._read.add(key)
        value = self.values.get(key)
        if value is None and default is _REQUIRED:
            raise CheckpointError(f"{self.path} lacks {key!r}. Is it the config that was saved with these weights?")
        if value is not None and (not isinstance(value, kind) or (kind is int and isinstance(value, bool))):
            raise self.invalid(key, f"of type {getattr(kind, '__name__', kind)}")
        return default if value is None else value

    def is_null(self, key: str) -> bool:
        """Whether the key is there and null, which for some settings means "off" where absence means the default."""
        self._read.add(key)
        return key in self.values and self.values[key] is None

    def positive(self, key: str, default: Any = _REQUIRED) -> float:
        value = self.get(key, int | float, default)
        if isinstance(value, bool) or not 0 < value <= sys.float_info.max:
            raise self.invalid(key, "a positive number")
        return float(value)

    def count(self, key: str, most: int = _LARGEST_COUNT, default: Any = _REQUIRED) -> int:
        value = self.get(key, int, default)
        if not 1 <= value <= most:
            raise self.invalid(key, "at least 1" if value < 1 and most == _LARGEST_COUNT else f"from 1 to {most}")
        return value

    def choice(self, key: str, choices: Collection[Any], default: Any = _REQUIRED) -> Any:
        """The value, which must be among those that jaxbil implements."""
        value = self.get(key, object, default)
        if not any(value == choice for choice in choices):
            raise CheckpointError(
                f"{self.path} sets {key} to {reprlib.repr(value)}, which jaxbil does not implement. "
                f"It supports: {', '.join(map(repr, choices))}."
            )
        return value

    def invalid(self, key: str, rule: str) -> CheckpointError:
        return CheckpointError(f"In {self.path}, {key} must be {rule}; got {reprlib.repr(self.values.get(key))}.")

    def ignore(self, *keys: str) -> None:
        """Count these settings as known."""
        self._read.update(keys)

    def unread(self) -> list[str]:
        return [key for key in self.values if key not in self._read]

    def refuse_unknown(self, harmless: Collection[str]) -> None:
        """Refuse the settings that were neither read nor are known to leave the model's function alone."""
        if unknown := [key for key in self.unread() if key not in harmless]:
            raise CheckpointError(
                f"{self.path} has settings that jaxbil does not know: {', '.join(unknown)[:500]}. They may change what "
                "the model computes. If you know that they do not, remove them from a copy of the config."
            )
