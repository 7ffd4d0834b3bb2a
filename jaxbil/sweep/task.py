"""What a sweep is given: a `Task`, which is one run as pure functions, and the members that run it.

`trapezoid` is a schedule of learning rates for a task's optimiser.
"""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_count, as_python

Weights = dict[str, Array]
Hyper = Mapping[str, Array]
Member = dict[str, Any]

_LARGEST_GRID = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """One training run as pure functions. `hyper` holds the member's numeric settings as scalars.

    Attributes:
        init: `(key, hyper) -> weights`, a flat dict of arrays.
        draw: `(key, data, rows) -> batch`. The members of one seed share each batch, so whatever depends
            on `hyper`, such as the scale of the noise, belongs in `loss`.
        loss: `(weights, batch, hyper) -> scalar`.
        optimizer: `hyper -> optax transformation`.
        evaluate: `(weights, data, hyper) -> {name: scalar}`, recorded after every epoch.
        examples: how many rows to shuffle each epoch. The last partial batch is dropped.
        parts: how many epochs make one pass over the examples. Checkpoints fall between epochs, so cut long passes.
        shuffle: `(key, examples) -> order`, for each pass.
        keep: epochs after which to keep a copy of the weights; 0 is the start.
        stop: `(history, epoch index) -> bool`, which ends one member early. Its later history stays NaN.
        mixed_precision: multiply in bfloat16 inside `loss`, on a device that can. Weights, sums and `evaluate` stay
            float32.
        batch_axis: the axis along which the batch's arrays list the examples. Given this, a group with fewer
            members than devices splits each batch over all of them. `loss` still sees the whole batch.
    """

    init: Callable[[Array, Hyper], Weights]
    draw: Callable[[Array, Any, Array], Any]
    loss: Callable[[Weights, Any, Hyper], Array]
    optimizer: Callable[[Hyper], optax.GradientTransformation]
    evaluate: Callable[[Weights, Any, Hyper], dict[str, Array]] = lambda weights, data, hyper: {}
    examples: int
    batch_size: int
    epochs: int
    parts: int = 1
    shuffle: Callable[[Array, int], Array] = jax.random.permutation
    keep: Sequence[int] = ()
    stop: Callable[[dict[str, Array], Array], Array] | None = None
    mixed_precision: bool = False
    batch_axis: int | None = None

    def __post_init__(self) -> None:
        for name in ("examples", "batch_size", "epochs", "parts"):
            as_count(name, getattr(self, name))
        if self.batch_size > self.examples:
            raise InputError(
                f"batch_size is {self.batch_size}, but there are only {self.examples} training examples. "
                f"Set batch_size to {self.examples} or less."
            )
        as_count("parts", self.parts, self.examples // self.batch_size)
        if any(epoch not in range(self.epochs + 1) for epoch in self.keep):
            raise InputError(f"keep lists epochs from 0 to {self.epochs}; got {list(self.keep)}.")
        if self.batch_axis is not None and (type(self.batch_axis) is not int or self.batch_axis < 0):
            raise InputError(f"batch_axis must be None or a whole number from 0; got {self.batch_axis!r}.")

    @property
    def steps_per_epoch(self) -> int:
        return self.examples // self.batch_size // self.parts


def trapezoid(peak: float, steps: int) -> optax.Schedule:
    """Up over the first twentieth of the steps, and down to zero over the last third."""
    return lambda step: peak * jnp.minimum(1, jnp.minimum(20 * (step + 1) / steps, 3 * (1 - step / steps)))


def grid(**axes: Iterable[Any]) -> list[Member]:
    """Every combination of the values, as members of a sweep.

    >>> grid(seed=[0, 1], noise=[0.5])
    [{'seed': 0, 'noise': 0.5}, {'seed': 1, 'noise': 0.5}]
    """
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"Each axis of a grid is a list of values: write {name}=[{values!r}].")
    lists = [list(itertools.islice(values, _LARGEST_GRID + 1)) for values in axes.values()]
    if math.prod(map(len, lists)) > _LARGEST_GRID:
        raise InputError(f"A grid has at most {_LARGEST_GRID:,} members. Give fewer values, or train several sweeps.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*lists)]


def check_members(members: Sequence[Mapping[str, Any]], shapes: Sequence[str]) -> list[Member]:
    """The members as plain Python values, which JSON can store."""
    plain = [{key: as_python(value) for key, value in member.items()} for member in members]
    if not plain:
        raise InputError("A sweep needs at least one member, such as {'seed': 0}.")
    keys = {"seed", *shapes, *plain[0]}
    for member in plain:
        if set(member) != keys:
            raise InputError(f"Every member needs exactly the keys {sorted(keys)}; got {member}.")
        if type(member["seed"]) is not int or not 0 <= member["seed"] < 2**32:
            raise InputError(f"A seed is a whole number from 0 to 2**32 - 1; got {member['seed']!r}.")
        for key, value in member.items():
            if not (isinstance(value, str) or (isinstance(value, numbers.Real) and math.isfinite(value))):
                raise InputError(f"{key} must be a finite number or a text label; got {value!r}.")
            if isinstance(value, str) != isinstance(plain[0][key], str):
                raise InputError(f"{key} mixes numbers and text: {plain[0][key]!r} and {value!r}.")
    return plain


def varied_settings(members: Sequence[Member]) -> list[str]:
    """The keys beside the seed in which the members differ."""
    return [key for key in members[0] if key != "seed" and len({member[key] for member in members}) > 1]
