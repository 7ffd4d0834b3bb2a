"""A program written against a release keeps working. Never regenerate the fixture: only add to it."""

import json
import subprocess
import sys

import surface
from helpers import FIXTURES

RELEASED = json.loads((FIXTURES / "released-surface.json").read_text())


def accepts_every_call(now, released):
    def positional(arguments):
        return [name for name, kind, _ in arguments if kind.startswith("POSITIONAL")]

    def required(arguments):
        return {name for name, _, is_required in arguments if is_required}

    same_order = positional(now)[: len(positional(released))] == positional(released)
    none_gone = {name for name, *_ in released} <= {name for name, *_ in now}
    return same_order and none_gone and required(now) <= required(released)


def test_every_released_name_takes_its_arguments():
    now = surface.names()
    assert [name for name in RELEASED["names"] if name not in now] == []
    assert [name for name, old in RELEASED["names"].items() if not accepts_every_call(now[name], old)] == []


def test_every_released_flag_remains():
    now = surface.flags()
    assert [(name, flag) for name, flags in RELEASED["flags"].items() for flag in flags if flag not in now[name]] == []


def test_submodules_are_attributes():
    code = "import jaxbil; assert jaxbil.errors.InputError is jaxbil.InputError; jaxbil.sweep.Task; jaxbil.nonsense"
    assert "attribute nonsense" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
