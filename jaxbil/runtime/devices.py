"""Arrays on this host's devices: whole on each of them, or split over them.

Weights that are too large for one device are split, and one scheme serves every model. Each matrix is split along one
axis, and the rows of tokens are split too. A program gathers the weights that it reads, such as one layer's, for as
long as it runs.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxbil.errors import InputError
from jaxbil.runtime import backends
from jaxbil.runtime.resources import format_bytes, resolve_budget

T = TypeVar("T")
Placement = Callable[[np.ndarray], Array]

AXIS = "devices"
SPLIT = PartitionSpec(AXIS)
WHOLE = PartitionSpec()


def local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (AXIS,))


def place(tree: T, spec: PartitionSpec) -> T:
    """Arrays on this host's devices: `SPLIT` along their first axis, or `WHOLE` on each."""
    mesh = local_mesh()
    return jax.device_put(tree, NamedSharding(mesh, spec) if mesh.size > 1 else None)


def on_devices(tree: T) -> T:
    """Arrays that are split stay so, and every device gets a copy of the others."""
    return jax.tree.map(lambda leaf: leaf if is_split(leaf) else place(leaf, WHOLE), tree)


def on_one_device(tree: T) -> T:
    """Split weights as ordinary arrays. They pass through the host, so that no other device holds them whole."""
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), tree) if is_split(tree) else tree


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


def checked_choice(shard: Any) -> bool | None:
    """The user's `shard`, for `placement`."""
    if not isinstance(shard, bool | None):
        raise InputError(f"shard must be True, False or None; got {shard!r}.")
    return shard


def placement(tensors: Iterable[tuple[Sequence[int], int]], shard: bool | None, budget: int) -> Placement:
    """How to put a model's tensors, each given by its shape and bytes, on the devices. Refuses what cannot fit."""
    tensors = list(tensors)
    total = sum(size for _, size in tensors)
    count = jax.local_device_count()
    is_sharded = count > 1 and (total > budget if shard is None else shard)
    whole = sum(size for shape, size in tensors if not is_sharded or spec_of(shape, count) == WHOLE)
    needed = whole + (total - whole) // count
    if not backends.current().is_host and needed > device_memory():
        remedy = "Use more devices, in a number that divides the model's width."
        raise InputError(
            f"The model's weights take {format_bytes(needed)} on a device, which has {format_bytes(device_memory())}. "
            f"{'Pass shard=True.' if count > 1 and not is_sharded else remedy}"
        )
    return split if is_sharded else jnp.asarray


def split(array: np.ndarray | Array) -> Array:
    """From the host, each device is sent its own part and no more."""
    if (count := jax.local_device_count()) == 1:
        return jnp.asarray(array)
    return jax.device_put(array, NamedSharding(local_mesh(), spec_of(array.shape, count)))


def spec_of(shape: Sequence[int], count: int) -> PartitionSpec:
    """Along the first axis that `count` devices divide. A vector stays whole, as does a matrix with no such axis."""
    axes = [axis for axis, size in enumerate(shape) if size % count == 0]
    return PartitionSpec(*[None] * axes[0], AXIS) if axes and len(shape) > 1 else WHOLE


def split_by_row(array: np.ndarray | Array) -> Array:
    """Along the first axis whatever its length, with zeros after the last row so that all parts are equal."""
    count = jax.local_device_count()
    if len(array) % count == 0:
        return place(array, SPLIT)  # type: ignore[return-value]
    rows = np.asarray(array)
    share = math.ceil(len(rows) / count)

    def part(index: Any) -> np.ndarray:
        some = rows[index]
        return np.pad(some, [(0, share - len(some))] + [(0, 0)] * (rows.ndim - 1)) if len(some) < share else some

    by_row = NamedSharding(local_mesh(), SPLIT)
    return jax.make_array_from_callback((share * count, *rows.shape[1:]), by_row, part)


class ByRows(Generic[T]):
    """`jax.jit` for a `function(weights, x, ...)` whose results have a row for each row of `x`.

    If the rows are split, it gathers the weights, and each device works on its own rows. If `x` is whole, as in
    generating text, the weights stay where they are, and each device computes its part of every product.

    `apart` is for a function of the weights and `x` alone, in which no row depends on another. Each device then runs
    it by itself. The compiler would otherwise gather all rows for a `top_k`.
    """

    def __init__(self, function: Callable[..., T], static_argnames: Sequence[str] = (), *, apart: bool = False) -> None:
        def program(weights: Any, x: Array, *rest: Any, over: Mesh | None, **static: Any) -> T:
            call = functools.partial(function, **static)
            if over is None:
                return call(weights, x, *rest)
            if apart:
                specs = (WHOLE, SPLIT)
                return jax.shard_map(call, mesh=over, in_specs=specs, out_specs=SPLIT)(weights, x)
            weights = jax.lax.with_sharding_constraint(weights, NamedSharding(over, WHOLE))
            return jax.lax.with_sharding_constraint(call(weights, x, *rest), NamedSharding(over, SPLIT))

        program.__name__ = function.__name__
        self._program = jax.jit(program, static_argnames=("over", *static_argnames))

    def __call__(self, weights: Any, x: Any, *rest: Any, **static: Any) -> T:
        return self._program(weights, x, *rest, over=mesh_of_rows(x), **static)

    def trace(self, weights: Any, x: Any, *rest: Any, **static: Any) -> Any:
        return self._program.trace(weights, x, *rest, over=mesh_of_rows(x), **static)


def mesh_of_rows(x: Any) -> Mesh | None:
    """None unless jaxbil has split them. An array that the user has sharded is left to the compiler."""
    if _shape_on_a_device(x)[:1] == np.shape(x)[:1] or not isinstance(x.sharding, NamedSharding):
        return None
    over = x.sharding.mesh
    return over if isinstance(over, Mesh) and over.axis_names == (AXIS,) else None


def is_split(tree: Any) -> bool:
    """Whether any of its arrays is. A traced array does not say, and is left to the compiler."""
    leaves = jax.tree.leaves(tree) if jax.local_device_count() > 1 else []
    return any(_shape_on_a_device(leaf) != np.shape(leaf) for leaf in leaves)


def device_memory() -> int:
    """All of one device's. The default budget is half of it."""
    return 2 * resolve_budget(None)


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(_shape_on_a_device(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def whole_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _shape_on_a_device(leaf: Any) -> tuple[int, ...]:
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return np.shape(leaf) if sharding is None else sharding.shard_shape(leaf.shape)
