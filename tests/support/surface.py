"""The public surface as it is now: signatures, attributes and command-line flags."""

import argparse
import functools
import inspect
import re
from unittest import mock

import pydantic

import jaxbil
from jaxbil.cli import main


def resolve(path):
    """What `path` names in jaxbil. "f()" is the class that `f` returns, and a field stands for its type."""

    def step(owner, name):
        if name.endswith("()"):
            return inspect.signature(getattr(owner, name[:-2])).return_annotation
        return getattr(owner, name) if hasattr(owner, name) else inspect.get_annotations(owner)[name]

    return functools.reduce(step, path.split("."), jaxbil)


def parameters(function):
    """Without `self`. Those of a class are its constructor's, which Flax and pydantic would hide."""
    if not inspect.isclass(function):
        return [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    if not issubclass(function, pydantic.BaseModel):
        return parameters(function.__init__)
    key = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    fields = function.model_fields.items()
    return [key(name) if field.is_required() else key(name, default=...) for name, field in fields]


def attributes(kind):
    """Those of its instances, found without making one."""
    found = set(dir(kind))
    for base in kind.__mro__:
        if base.__module__.startswith("jaxbil"):
            found.update(inspect.get_annotations(base))
            found.update(re.findall(r"\bself\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(base)))
    return found


def flags():
    """For each command, its flags and the names of its positional arguments."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=EOFError) as parse:
        try:
            main([])
        except EOFError:
            top = parse.call_args.args[0]
    commands = top._subparsers._group_actions[0].choices
    return {
        parser.prog: [flag for action in parser._actions for flag in action.option_strings or [action.metavar]]
        for parser in (top, *commands.values())
    }
