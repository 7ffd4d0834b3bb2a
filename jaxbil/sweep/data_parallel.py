"""One member on many devices: each has all the weights and a part of every batch.

The task's functions are unchanged, and XLA partitions them. So a loss need be no plain mean over the examples.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxbil.errors import InputError
from jaxbil.sweep.task import Task

T = TypeVar("T")

_AXIS = "examples"
_SHARDY = "jax_use_shardy_partitioner"


def mesh_of(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))


def check_batch(task: Task, batch: Any) -> None:
    arrays = jax.tree.leaves(batch)
    if not any(_lists_examples(task, array) for array in arrays):
        raise InputError(
            f"batch_axis is {task.batch_axis}, but `draw` returns no array with {task.batch_size} examples along that "
            f"axis: its shapes are {[list(array.shape) for array in arrays]}. Correct batch_axis, or leave it out."
        )


def split_batch(task: Task, batch: T, mesh: Mesh | None) -> T:
    if mesh is None:
        return batch
    assert task.batch_axis is not None
    parts = NamedSharding(mesh, PartitionSpec(*[None] * task.batch_axis, _AXIS))
    return jax.tree.map(lambda a: lax.with_sharding_constraint(a, parts) if _lists_examples(task, a) else a, batch)


def whole(tree: T, mesh: Mesh | None) -> T:
    return tree if mesh is None else lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def by_parts(function: Callable[..., Array], *arrays: Array, summed: bool = False) -> Array:
    """`function(*arrays)`, which each device computes for its own examples if the batch is split.

    It is for what XLA partitions badly, such as `top_k`. The first axis of each array lists the examples. So does
    that of the result, unless it is `summed` over them.
    """
    mesh = jax.typeof(arrays[0]).sharding.mesh
    if _AXIS not in mesh.axis_names or len(arrays[0]) % mesh.size:
        return function(*arrays)

    def on_one_device(*parts: Array) -> Array:
        return lax.psum(function(*parts), _AXIS) if summed else function(*parts)

    split = PartitionSpec(_AXIS)
    result = PartitionSpec() if summed else split
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=split, out_specs=result, check_vma=False)(*arrays)


@contextlib.contextmanager
def working_partitioner() -> Iterator[None]:
    """For lowering and compiling. In earlier versions of JAX the default partitioner fails on the Philox generator."""
    if jax.__version_info__ >= (0, 12, 1):
        yield
        return
    before = jax.config.values[_SHARDY]
    jax.config.update(_SHARDY, False)
    try:
        yield
    finally:
        jax.config.update(_SHARDY, before)


def _lists_examples(task: Task, array: Any) -> bool:
    axis = task.batch_axis
    return axis is not None and np.shape(array)[axis : axis + 1] == (task.batch_size,)
