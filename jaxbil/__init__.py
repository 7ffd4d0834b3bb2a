"""Read what a neural network computes from its weights.

The supported names are those in `__all__` of this package, `jaxbil.boolean`, `jaxbil.plots` and `jaxbil.sweep`.
`__init__.pyi` lists this package's, and each is imported when it is first used.
"""

from importlib.metadata import version

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `from jaxbil import *` should not load matplotlib, nor hide a variable of these names.
__all__ = [name for name in _names if name not in ("plots", "sweep")]
__version__ = version("jaxbil")
