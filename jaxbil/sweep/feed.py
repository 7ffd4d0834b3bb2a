"""The data that a sweep trains on: the same in every epoch, or fresh for each."""

from typing import Any

import jax

from jaxbil import devices
from jaxbil.errors import InputError


class Feed:
    """`data` is a pytree of arrays, or a function from an epoch's index to one. `first` is that of epoch 0."""

    def __init__(self, data: Any) -> None:
        # A pytree may be callable too, as a model is.
        self.varies = callable(data) and jax.tree_util.all_leaves([data])
        self._load = data if self.varies else None
        self.first = devices.place(data(0) if self.varies else data, devices.WHOLE)

    def at(self, epoch: int) -> Any:
        """That epoch's data, on the devices."""
        if self._load is None or epoch == 0:
            return self.first
        data = devices.place(self._load(epoch), devices.WHOLE)
        if _types(data) != _types(self.first):
            raise InputError(
                f"The data of epoch {epoch} is {_types(data)}, but that of epoch 0 is {_types(self.first)}. "
                "Give every epoch the same shapes and types."
            )
        return data


def _types(data: Any) -> str:
    return str(jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", data))
