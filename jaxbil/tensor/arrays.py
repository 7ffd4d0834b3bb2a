"""How arrays enter the library: checked, at least float32, and multiplied at full precision."""

import contextlib
import contextvars
import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError

T = TypeVar("T")

MIXED = jax.lax.DotAlgorithmPreset.BF16_BF16_F32

_mixed = contextvars.ContextVar("mixed", default=False)


def einsum(subscripts: str, *operands: Any, result: Any = None) -> Array:
    """`result` is the type in which products are added and returned, by default that of the operands."""
    # GPUs and TPUs otherwise round a float32 matmul's operands to 10 or 7 bits.
    precision = None if _mixed.get() else jax.lax.Precision.HIGHEST
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=result)


@contextlib.contextmanager
def training_precision(mixed: bool) -> Iterator[None]:
    """If `mixed`, matmuls traced here ask to round their operands to bfloat16 and to add in float32."""
    token = _mixed.set(mixed)
    try:
        with jax.default_matmul_precision(MIXED.name) if mixed else contextlib.nullcontext():
            yield
    finally:
        _mixed.reset(token)


def in_a_branch(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, which XLA neither merges with the code around it nor starts before all arrays are ready.

    A CPU's compiler drops a barrier before it has done either, but too late to see that this branch is always taken.
    """

    def never(*arrays: Array) -> Array:
        return jnp.zeros_like(jax.eval_shape(function, *arrays))

    return jax.lax.cond(jax.lax.optimization_barrier(jnp.bool_(True)), function, never, *arrays)


def as_floats(name: str, value: Any, **axes: int | None) -> Array:
    """`value` as a float array. With `axes`, it must have those, of the sizes given; None is any size."""
    try:
        given = _gathered(value)
        with np.errstate(over="ignore"):  # reported below
            array = jnp.asarray(given)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"{name} must be an array of numbers; got {type(value).__name__}: {error}") from error
    if jnp.iscomplexobj(array):
        raise InputError(f"{name} must be real; got {array.dtype}.")
    fits = array.ndim == len(axes) and all(
        size > 0 and wanted in (None, size) for wanted, size in zip(axes.values(), array.shape, strict=True)
    )
    if axes and not fits:
        shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise InputError(f"{name} must have shape [{shape}], with no empty axis; got {list(array.shape)}.")
    if isinstance(given, np.ndarray) and given.itemsize > array.itemsize and given.size:
        largest = max(given.max(), -given.min())
        limits = jnp.finfo(array.dtype)
        if 0 < largest < limits.tiny or limits.max < largest < np.inf:
            raise InputError(
                f"{name} reaches {largest:.1e}, which float32 cannot hold. Rescale it, or set JAX_ENABLE_X64=1."
            )
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _gathered(value: Any) -> np.ndarray | Array:
    """One array, with wide integers already as floats: JAX would wrap them around to fit 32 bits."""
    if isinstance(value, Array):
        return value
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:  # a list of traced values
        return jnp.asarray(value)
    if array.dtype.kind in "iu" and array.itemsize > 4:
        return array.astype(np.float32)
    # NumPy keeps integers beyond 64 bits as objects.
    if array.dtype == object and all(isinstance(item, numbers.Real) for item in array.flat):
        return array.astype(np.float64)
    return array


def as_inputs(x: Any, width: int) -> Array:
    x = as_floats("x", x)
    if x.shape[-1:] != (width,):
        raise InputError(f"x must have shape [..., {width}], with images flattened; got {list(x.shape)}.")
    return x


def as_labels(y: Any, rows: int, classes: int) -> np.ndarray:
    y = np.asarray(y)
    if y.shape != (rows,) or not np.isin(y, np.arange(classes)).all():
        raise InputError(f"y must hold a label from 0 to {classes - 1} for each of the {rows} rows of x.")
    return y


def as_python(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python number, and anything else as it is."""
    scalar = isinstance(value, np.generic | np.ndarray | Array) and not isinstance(value, jax.core.Tracer)
    return value.item() if scalar and value.ndim == 0 else value


def as_count(name: str, value: Any, most: int | None = None) -> int:
    value = as_python(value)
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or value < 1 or (most is not None and value > most):
        limits = "of at least 1" if most is None else f"from 1 to {most}"
        raise InputError(f"{name} must be a whole number {limits}; got {value!r}.")
    return int(value)


def pytree(cls: type[T]) -> type[T]:
    """Register a dataclass with JAX. Rebuilding skips `__init__`, whose checks would reject batched leaves."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]

    def unflatten(_: None, leaves: Any) -> T:
        instance = object.__new__(cls)
        vars(instance).update(zip(names, leaves, strict=True))
        return instance

    jax.tree_util.register_pytree_with_keys(
        cls, lambda self: ([(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names], None), unflatten
    )
    return cls
