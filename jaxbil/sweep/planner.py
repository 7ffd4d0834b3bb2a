"""Choosing and compiling a group's program from shapes alone, before anything is on a device."""

import contextlib
import dataclasses
import enum
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding

from jaxbil.runtime import backends, devices, hosts
from jaxbil.runtime.devices import whole_bytes
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.sweep import data_parallel
from jaxbil.sweep.chunking import Chunking, Footprint
from jaxbil.sweep.program import State, batch_shapes, initial_state, make_program, task_data
from jaxbil.sweep.task import Task

_LINEAR_ALGEBRA = {value for value in vars(jax.lax.linalg).values() if isinstance(value, core.Primitive)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Chunks are dealt to `sites` in turn. A site is one device, or all of them if the batches are split.

    Members never communicate, so each site runs a program of its own. One for all would hold them in lockstep.

    Attributes:
        programs: for the sites on this host.
        serial: whether this host must run one chunk at a time.
    """

    chunking: Chunking
    sites: list[Sharding]
    programs: dict[Sharding, jax.stages.Compiled]
    serial: bool

    @property
    def splits_batches(self) -> bool:
        return self.sites[0].num_devices > 1


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """One chunking as compiled. If the compiler refused it, there is no `program` and `needed` is infinite."""

    program: jax.stages.Compiled | None
    serial: bool
    needed: float


class Planner:
    """`data`, and one member's `member_data`, may be arrays or shapes. `state` has the shapes of one member's."""

    def __init__(self, task: Task, streams: np.ndarray, hyper_keys: Sequence[str], data: Any, member_data: Any) -> None:
        self._task = task
        self._streams = streams
        self._seed = jax.ShapeDtypeStruct((), np.uint32)
        self._hyper = {key: jax.ShapeDtypeStruct((), np.float32) for key in hyper_keys}
        self._data, self._member_data = jax.eval_shape(lambda *both: both, data, member_data)
        # Only the data's shapes matter at the start, and those cost nothing to pass.
        self.initial_state = jax.jit(
            functools.partial(initial_state, task, data=task_data(self._data, self._member_data))
        )
        self.state: State = jax.eval_shape(self.initial_state, self._seed, self._hyper)

    def plan(self, budget: int) -> Plan:
        """It compiles once a site, and again only if the compiler reports more memory than the shapes suggest."""
        sites = self.sites()
        first = next(site for site in sites if _is_on_this_host(site))
        footprint = self._footprint(first)
        fastest = Chunking.fastest(self._streams, self._step_flops, len(sites), in_step=first.num_devices > 1)
        attempts: dict[tuple[int, int], _Attempt] = {}

        def attempt(chunking: Chunking) -> _Attempt:
            shape = (chunking.rows, chunking.columns)
            if shape not in attempts:
                attempts[shape] = self._attempt(chunking, first)
            return attempts[shape]

        chunking = fastest.within(budget, footprint, lambda chunking: attempt(chunking).needed - footprint.data)
        chosen = attempt(chunking)
        assert chosen.program is not None

        sites = sites[: len(chunking.chunks(self._streams))]
        others = [site for site in sites if _is_on_this_host(site) and site != first]
        compiled = in_threads(lambda site: self._compile(chunking, site)[0], others, cpu_cores())
        return Plan(
            chunking=chunking,
            sites=sites,
            programs={first: chosen.program, **dict(zip(others, compiled, strict=True))},
            serial=chosen.serial,
        )

    def program(self, chunking: Chunking, site: Sharding) -> tuple[Any, tuple[Any, ...]]:
        """The jitted function that trains one chunk there, and the shapes of its arguments."""
        mesh: Any = site.mesh if isinstance(site, NamedSharding) else None
        function = make_program(self._task, backends.current(), chunking.vectorize, mesh)
        arguments = self._arguments(chunking.rows, chunking.columns, site)
        return jax.jit(function, donate_argnums=0, out_shardings=site, keep_unused=True), arguments

    def checksum(self) -> int:
        """Of the operations and scalars that the task's functions trace to. It may differ between libraries."""
        start = self.initial_state.trace(self._seed, self._hyper)
        # A TPU takes the products as the task writes them, so the sum does not depend on this device's instructions.
        training = jax.jit(make_program(self._task, backends.TPU, vectorize=True)).trace(*self._arguments(1, 1, None))
        return zlib.crc32(repr([list(_operations(traced.jaxpr.jaxpr)) for traced in (start, training)]).encode())

    def _arguments(self, rows: int, columns: int, site: Sharding | None) -> tuple[Any, ...]:
        def stacked(tree: Any, *axes: int) -> Any:
            return jax.tree.map(lambda a: jax.ShapeDtypeStruct((*axes, *a.shape), a.dtype, sharding=site), tree)

        epoch = stacked(jax.ShapeDtypeStruct((), np.int32))
        return (
            stacked(self.state, rows, columns),
            stacked(self._seed, rows),
            stacked(self._hyper, rows, columns),
            stacked(self._member_data, rows),
            jax.tree.map(lambda shape: shape.update(sharding=site), self._data),
            epoch,
            epoch,
        )

    def sites(self) -> list[Sharding]:
        visible = hosts.visible()
        if self._task.batch_axis is not None:
            data_parallel.check_batch(self._task, self._batch)
            if len(self._streams) < len(visible):
                return [NamedSharding(data_parallel.mesh_of(visible), devices.WHOLE)]
        return [make_single_device_sharding(device) for device in visible]

    def _attempt(self, chunking: Chunking, site: Sharding) -> _Attempt:
        try:
            program, serial = self._compile(chunking, site)
            attempt = _Attempt(program, serial, _bytes_in_use(program))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # a TPU's compiler refuses what the chip cannot hold
                raise
            attempt = _Attempt(None, serial=False, needed=math.inf)
        # All hosts must choose alike.
        return dataclasses.replace(attempt, needed=max(hosts.from_each(attempt.needed)))

    def _compile(self, chunking: Chunking, site: Sharding) -> tuple[jax.stages.Compiled, bool]:
        """The program, and whether it must run alone."""
        function, arguments = self.program(chunking, site)
        with data_parallel.working_partitioner() if site.num_devices > 1 else contextlib.nullcontext():
            traced = function.trace(*arguments)
            # Batched LAPACK calls wait for XLA's thread pool from inside it, so several at once can deadlock.
            serial = backends.current().is_host and _has_linear_algebra(traced.jaxpr.jaxpr)
            return traced.lower().compile(), serial

    @functools.cached_property
    def _batch(self) -> Any:
        return batch_shapes(self._task, task_data(self._data, self._member_data))

    def _footprint(self, site: Sharding) -> Footprint:
        def saved_for_gradient(weights: Any, batch: Any, hyper: Any) -> list[Any]:
            return jax.tree.leaves(jax.vjp(lambda weights: self._task.loss(weights, batch, hyper), weights)[1])

        step = whole_bytes(self.state.weights)  # the gradient
        if len(self._streams) > 1:  # otherwise there is nothing to choose
            saved = jax.eval_shape(saved_for_gradient, self.state.weights, self._batch, self._hyper)
            # The weights are among what is saved, and the rest is split with the batch.
            step += max(0, whole_bytes(saved) - step) // site.num_devices
        return Footprint(
            data=whole_bytes(self._data),
            state=whole_bytes(self.state),
            member_data=whole_bytes(self._member_data),
            step=step,
        )

    def _step_flops(self) -> float:
        """Roughly the arithmetic in one member's step, found without compiling."""
        cost = jax.jit(jax.grad(self._task.loss)).lower(self.state.weights, self._batch, self._hyper).cost_analysis()
        return float((cost or {}).get("flops", 0))


def _bytes_in_use(program: jax.stages.Compiled) -> int:
    use: Any = program.memory_analysis()
    arrays = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return arrays + use.temp_size_in_bytes


def _is_on_this_host(site: Sharding) -> bool:
    its_devices: set[Any] = site.device_set
    return any(device.process_index == jax.process_index() for device in its_devices)


def _operations(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Unlike a printed jaxpr, these hold no names of functions, and nothing that depends on JAX's caches."""
    numbers = {variable: number for number, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def operands(atoms: Sequence[Any]) -> list[Any]:
        return [str(atom.val) if isinstance(atom, core.Literal) else numbers[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        options = [leaf for leaf in jax.tree.leaves(equation.params) if isinstance(leaf, int | float | enum.Enum)]
        yield equation.primitive.name, operands(equation.invars), options, [str(v.aval) for v in equation.outvars]
        for variable in equation.outvars:
            numbers.setdefault(variable, len(numbers))
    yield operands(jaxpr.outvars)
    for inner in core.subjaxprs(jaxpr):
        yield from _operations(inner)


def _has_linear_algebra(jaxpr: core.Jaxpr) -> bool:
    here = any(equation.primitive in _LINEAR_ALGEBRA for equation in jaxpr.eqns)
    return here or any(map(_has_linear_algebra, core.subjaxprs(jaxpr)))
