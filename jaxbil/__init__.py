"""Read what a neural network computes from its weights.

The supported names are those in `__all__` of this package, `jaxbil.boolean`, `jaxbil.plots` and `jaxbil.sweep`.
`__init__.pyi` lists this package's, and each is imported when it is first used.
"""

import importlib.util
from importlib.metadata import version
from typing import Any

import lazy_loader

_public_name, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `from jaxbil import *` should not hide a variable of these names.
__all__ = [name for name in _names if name not in ("plots", "sweep")]
__version__ = version("jaxbil")


def __getattr__(name: str) -> Any:
    """A public name, or a submodule as in `jaxbil.errors.InputError`."""
    module = f"{__name__}.{name}"
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(module):
        return importlib.import_module(module)
    return _public_name(name)
