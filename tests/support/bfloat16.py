"""Taking or leaving the bfloat16 path on any CPU, and seeing what it compiles to."""

import re

import jax.numpy as jnp
import numpy as np

from jaxbil.runtime import backends


def set_bfloat16(monkeypatch, has_instructions):
    monkeypatch.setattr(backends, "_cpu_has_bfloat16", lambda: has_instructions)


def rounded(array):
    """To bfloat16, as float64."""
    return np.asarray(array).astype(jnp.bfloat16).astype(float)


def compiled_operands(function, *arguments):
    """The types, such as "f32", in which the compiled program multiplies matrices. XLA may widen what it is given."""
    text = function.lower(*arguments).compile().as_text()
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    return {types[name] for pair in re.findall(r" dot\((%[\w.-]+), (%[\w.-]+)\)", text) for name in pair}
