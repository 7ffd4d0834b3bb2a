"""What a run records of the libraries and the hardware that made it."""

import functools
import platform
from importlib.metadata import version
from typing import Any

import jax

_LIBRARIES = ("jaxbil", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def machine_record(devices_used: int) -> dict[str, Any]:
    return {"versions": dict(_versions()), "device": jax.local_devices()[0].device_kind, "devices": devices_used}


@functools.cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}}
