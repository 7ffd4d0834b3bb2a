"""The data that a sweep trains on: the same in every epoch, or fresh for each."""

import functools
from typing import Any

import jax

from jaxbil.errors import InputError
from jaxbil.runtime import devices


class Feed:
    """`data` is a pytree of arrays, or a function from an epoch's index to one.

    `first` is that of epoch 0, as it was given. Nothing goes to a device until an epoch asks for it.
    """

    def __init__(self, data: Any) -> None:
        # A pytree may be callable too, as a model is.
        self.varies = callable(data) and jax.tree_util.all_leaves([data])
        self._load = data
        self.first = data(0) if self.varies else data

    def at(self, epoch: int) -> Any:
        """That epoch's data, on the devices."""
        if not self.varies:
            return self._placed
        data = self._load(epoch) if epoch else self.first
        if _types(data) != _types(self.first):
            raise InputError(
                f"The data of epoch {epoch} is {_types(data)}, but that of epoch 0 is {_types(self.first)}. "
                "Give every epoch the same shapes and types."
            )
        return devices.place(data, devices.WHOLE)

    @functools.cached_property
    def _placed(self) -> Any:
        return devices.place(self.first, devices.WHOLE)


def _types(data: Any) -> str:
    return str(jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", jax.tree.map(jax.typeof, data)))
