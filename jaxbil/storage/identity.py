"""What makes two runs the same run: their settings, and fingerprints of their data and weights.

An `Identity` also tells which changes a run can take in without altering its finished numbers.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jaxbil.errors import InputError

# Any other key that names files has its fingerprint under "<key>_fingerprint".
_FINGERPRINT_KEYS = {"dataset": "data_fingerprint", "model": "weights_fingerprint", "checkpoint": "weights_fingerprint"}
_LONGEST_QUOTE = 120

# The fields of each model's config in format 1. Any other enters a fingerprint only where it departs from its default.
_FORMAT_1_FIELDS = {
    "SAEConfig": (
        "activation", "k", "center", "normalize", "bilinear", "passthrough", "transcoder", "point", "layer",
    ),
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Identity:
    """The `values` that config.json stores: settings, and fingerprints of the files that those only name.

    Attributes:
        growing: the keys whose list or dict may gain entries, such as the seeds.
        free: the keys that may take any value, because no saved stage depends on them.
        defaults: what a key meant in the runs from before it existed.
        idle: the keys that have no effect on this run, so that their saved values do not count.
    """

    values: dict[str, Any]
    growing: Collection[str] = ()
    free: Collection[str] = ()
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    idle: Collection[str] = ()

    @property
    def paths(self) -> dict[str, Any]:
        """The values that name files. Only their fingerprints count, however the path is spelt."""
        return {key: value for key, value in self.values.items() if _fingerprint_key(key) in self.values}

    def equals(self, saved: Mapping[str, Any]) -> bool:
        return not any(_changes(self._completed(saved), self.values))

    def conflicts(self, saved: Mapping[str, Any]) -> list[str]:
        """The differences from the `saved` values that would alter or drop finished numbers."""
        saved = self._completed(saved)
        found = []
        for path, old, new in _changes(saved, self.values):
            if path[0] in self.free or (path[0] in self.growing and _only_adds(path, old, new)):
                continue
            if path[-1].endswith("_fingerprint") and old and new:
                found.append(f"{path[-1]} differs, so the contents of that input have changed")
            else:
                found.append(f"{'.'.join(path)} is {_quoted(old)} there and {_quoted(new)} here")
        return found

    def asks_otherwise(self, saved: Mapping[str, Any]) -> bool:
        """Whether a free key has changed, so that the new results may lack some of the `saved` run's."""
        changed = {path[0] for path, _, _ in _changes(self._completed(saved), self.values)}
        return not changed.isdisjoint({*self.free} - {"data_fingerprint"})  # which is free only where the data grows

    def _completed(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **saved, **{key: self.values[key] for key in self.idle}}


def as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as they will read back from a file."""

    def plain(value: Any) -> Any:
        return np.asarray(value).tolist() if hasattr(value, "__array__") else os.fspath(value)

    try:
        return json.loads(json.dumps(dict(values), default=plain, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A run's config must be a dict of text, finite numbers, lists and dicts: {error}") from error


def _fingerprint_key(key: str) -> str:
    return _FINGERPRINT_KEYS.get(key, f"{key}_fingerprint")


def _changes(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[tuple[list[str], Any, Any]]:
    """The path of keys to each value that differs, with the old value and the new."""
    for key in {**saved, **wanted}:
        old = saved.get(key)
        new = wanted.get(key)
        fingerprint = _fingerprint_key(key)
        same_files = fingerprint in saved and saved[fingerprint] == wanted.get(fingerprint)
        new_switch_left_off = key not in saved and new is False
        if isinstance(old, dict) and isinstance(new, dict):
            for path, old_part, new_part in _changes(old, new):
                yield [key, *path], old_part, new_part
        elif old != new and not same_files and not new_switch_left_off:
            yield [key], old, new


def _only_adds(path: list[str], old: Any, new: Any) -> bool:
    """Whether a change is a new entry of a dict, or more values of a list. A single value counts as a list of one."""
    if old is None:
        return len(path) > 1 and isinstance(new, dict)
    return isinstance(new, list) and all(entry in new for entry in (old if isinstance(old, list) else [old]))


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"


def fingerprint(weights: Mapping[str, Any], settings: object = "") -> str:
    """A SHA-256 of the arrays, and of the `settings`: a model's config, or anything with a stable `str`."""
    digest = hashlib.sha256(_as_text(settings).encode())
    for name in sorted(weights):
        digest.update(np.ravel(np.asarray(weights[name])).view(np.uint8).data)
    return digest.hexdigest()


def _as_text(settings: Any) -> str:
    if hasattr(settings, "fingerprint_text"):
        return settings.fingerprint_text()
    if not dataclasses.is_dataclass(settings):
        return str(settings)
    kind = type(settings).__name__
    always = _FORMAT_1_FIELDS.get(kind, ())
    later = [field for field in dataclasses.fields(settings) if field.name not in always and field.compare]
    changed = sorted(field.name for field in later if getattr(settings, field.name) != _default(field))
    values = ", ".join(f"{name}={getattr(settings, name)!r}" for name in (*always, *changed))
    return f"{kind}({values})"


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
