"""Arrays on this host's devices.

Weights that are too large for one device are split, and one scheme serves every model. Each matrix is split along one
axis, and the rows of tokens are split too. A program gathers the weights that it reads, such as one layer's, for as
long as it runs.
"""

from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

T = TypeVar("T")

SPLIT, WHOLE = PartitionSpec("devices"), PartitionSpec()


def local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("devices",))


def place(tree: T, spec: PartitionSpec) -> T:
    """Arrays on this host's devices: `SPLIT` along their first axis, or `WHOLE` on each."""
    mesh = local_mesh()
    return jax.device_put(tree, NamedSharding(mesh, spec) if mesh.size > 1 else None)


def put_whole(tree: T, where: Sharding) -> T:
    """Host arrays, whole on each device of `where`. If that spans hosts, each must give the same ones."""
    if where.is_fully_addressable:
        return jax.device_put(tree, where)
    # `device_put` would gather every host's arrays, to compare them.
    return jax.tree.map(lambda array: jax.make_array_from_callback(array.shape, where, array.__getitem__), tree)


def copies_on(where: Sharding, tree: T) -> T:
    """Arrays that each host has placed `WHOLE`, as arrays on the devices of `where`. Nothing moves."""

    def copies(array: jax.Array) -> jax.Array:
        shards = [shard.data for shard in array.addressable_shards if shard.device in where.device_set]
        return jax.make_array_from_single_device_arrays(array.shape, where, shards)

    return jax.tree.map(copies, tree)
