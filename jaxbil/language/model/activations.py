"""What `lm.run` reads in one pass, and the edit by which `lm.patch` puts one prompt's values into another."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language.model.block import HOOK_POINTS, Edit, along, token_axis
from jaxbil.language.model.parts import part

Key = tuple[str, int]


@jax.tree_util.register_pytree_node_class
class Activations(Mapping[Key, Array]):
    """Values by hook point and layer, as in `cache["attn-pattern", 9]`. It is a pytree."""

    def __init__(self, values: Mapping[Key, Array]) -> None:
        self._values = dict(values)

    def axes(self, point: str) -> tuple[str, ...]:
        """The names of that point's last axes. Those before them are the tokens' own leading ones."""
        if (name := _spelt(point)) not in {read for read, _ in self}:
            raise _NotRead(f"{point!r} was not read. This is {self!r}.")
        return HOOK_POINTS[name]

    def __getitem__(self, key: Key) -> Array:
        match key:
            case (point, layer) if (_spelt(point), layer) in self._values:
                return self._values[_spelt(point), layer]
        raise _NotRead(f"{key!r} was not read. Index by a point and a layer, of these {self!r}.")

    def __iter__(self) -> Iterator[Key]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        layers: dict[str, list[int]] = {}
        for point, layer in self:
            layers.setdefault(point, []).append(layer)
        points = (f"{point} [{', '.join(HOOK_POINTS[point])}] of layers {read}" for point, read in layers.items())
        return f"Activations({'; '.join(points)})"

    def tree_flatten(self) -> tuple[tuple[Array, ...], tuple[Key, ...]]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Key, ...], values: Iterable[Array]) -> "Activations":
        return cls(dict(zip(keys, values, strict=True)))


class _NotRead(InputError, KeyError):
    __str__ = InputError.__str__


def _spelt(point: Any) -> str:
    return str(point).replace("_", "-")


@part
class _Take:
    source: Array
    where: Array

    def __call__(self, value: Array, earlier: Mapping[str, Array]) -> Array:
        return jnp.where(self.where, self.source, value)


def patching(point: str, source: Array, head: Any, neuron: Any, position: Any) -> Edit:
    """The edit that takes the `source`'s value at these places, each a number, several, or None for all."""
    sizes = dict(zip(HOOK_POINTS[point], source.shape[1:], strict=True))
    choices = [
        ("head", head, "key_heads" if "key_heads" in sizes else "heads"),
        ("neuron", neuron, "neurons"),
        ("position", position, token_axis(point)),
    ]
    where = np.ones((1,) * len(sizes), bool)
    for name, chosen, axis in choices:
        if axis in sizes:
            title = "head, which here counts the key heads that several heads share," if axis == "key_heads" else name
            places = chosen_places(title, chosen, sizes[axis], from_the_end=name == "position")
            is_chosen = np.isin(range(sizes[axis]), places)
            where = where & along(point, axis, is_chosen)
        elif chosen is not None:
            points = [other for other, axes in HOOK_POINTS.items() if axis in axes]
            raise InputError(f"{point} has no {axis}. Leave out `{name}`, or patch one of {', '.join(points)}.")
    return Edit(point, _Take(source, jnp.asarray(where)))


def chosen_places(name: str, chosen: Any, size: int, *, from_the_end: bool = False) -> list[int]:
    """A number, several, or None for all. With `from_the_end`, a negative one counts backwards."""
    if chosen is None:
        return list(range(size))
    places = np.ravel(list(chosen) if isinstance(chosen, Iterable) and not hasattr(chosen, "ndim") else chosen).tolist()
    allowed = range(-size if from_the_end else 0, size)
    for place in places:
        if isinstance(place, bool) or not isinstance(place, numbers.Integral) or int(place) not in allowed:
            raise InputError(f"{name} must be a whole number from 0 to {size - 1}, or a list of such; got {place!r}.")
    return [place % size for place in places]
