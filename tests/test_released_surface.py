"""A program written from a release's manual keeps working.

The fixture has each released name, config key and flag, and those members that the manual or a public class's docstring
shows. A class that only jaxbil makes has attributes, and no constructor. Add each release's new ones, and remove none.
"""

import importlib
import inspect
import json
import subprocess
import sys

import pytest
import surface
from helpers import FIXTURES

RELEASED = json.loads((FIXTURES / "released-surface.json").read_text())


def parsed(signature):
    return list(inspect.signature(eval(f"lambda {signature}: None")).parameters.values())


def accepts_every_call(now, released):
    def by_place(parameters):
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def by_name(parameters):
        """With the kinds of any *args and **kwargs, whose names do not matter."""
        named = [p for p in parameters if p.kind != p.POSITIONAL_ONLY]
        return {p.kind if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) else p.name for p in named}

    def required(parameters):
        return {p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    same_order = by_place(now)[: len(by_place(released))] == by_place(released)
    return same_order and by_name(released) <= by_name(now) and required(now) <= required(released)


def missing(section, present):
    return [
        (owner, name) for owner, names in RELEASED[section].items() for name in set(names.split()) - {*present(owner)}
    ]


def test_every_released_name_is_public():
    assert missing("names", lambda module: importlib.import_module(module).__all__) == []


def test_every_released_call_is_accepted():
    now = {path: surface.parameters(surface.resolve(path)) for path in RELEASED["calls"]}
    assert [path for path, old in RELEASED["calls"].items() if not accepts_every_call(now[path], parsed(old))] == []


def test_every_released_attribute_remains():
    assert missing("attributes", lambda path: surface.attributes(surface.resolve(path))) == []


def test_every_released_flag_remains():
    assert missing("flags", surface.flags().__getitem__) == []


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        ("a, b=..., c=..., d=..., **others", True),
        ("a=..., b=..., *, d=..., c=..., **rest", True),
        ("b=..., a=..., *, c=..., **rest", False),
        ("a, *, b=..., c=..., **rest", False),
        ("a, /, b=..., *, c=..., **rest", False),
        ("a, b, *, c=..., **rest", False),
        ("a, b=..., **rest", False),
        ("a, b=..., *, c=...", False),
        ("a, b=..., *, c=..., d, **rest", False),
    ],
)
def test_a_change_that_breaks_a_call_is_told_from_one_that_does_not(now, accepted):
    assert accepts_every_call(parsed(now), parsed("a, b=..., *, c=..., **rest")) == accepted


def test_submodules_are_attributes():
    code = "import jaxbil; assert jaxbil.errors.InputError is jaxbil.InputError; jaxbil.sweep.Task; jaxbil.nonsense"
    assert "attribute nonsense" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
