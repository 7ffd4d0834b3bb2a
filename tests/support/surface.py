"""The public surface as JSON: each name's arguments and members, and each command's flags."""

import argparse
import importlib
import inspect
from unittest import mock

from jaxbil.cli import main

MODULES = ("jaxbil", "jaxbil.boolean", "jaxbil.plots", "jaxbil.sweep")


def arguments(function):
    """In order, each with how it may be passed and whether it must be."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [[p.name, p.kind.name, p.default is p.empty] for p in parameters if p.name not in ("self", "cls")]


def names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            found[path] = arguments(value)
            if inspect.isclass(value):
                ours = [kind for kind in value.__mro__ if kind.__module__.startswith("jaxbil")]
                members = {key for kind in ours for key in vars(kind) if not key.startswith(("_", "model_"))}
                found.update({f"{path}.{key}": arguments(getattr(value, key, None)) for key in sorted(members)})
    return found


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=EOFError) as parse:
        try:
            main([])
        except EOFError:
            commands = parse.call_args.args[0]._subparsers._group_actions[0].choices
    return {
        command: [flag for action in parser._actions for flag in action.option_strings or [action.metavar]]
        for command, parser in commands.items()
    }
