"""Formulas, samplers and the analyses of Boolean nets. They are plain functions, so they suit any net's weights.

`__init__.pyi` lists the public names, and each is imported when it is first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
