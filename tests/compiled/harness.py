"""Checks of a program for a TPU or a GPU, from its shapes alone and with neither at hand.

    def test_a_step(target):  # runs once for "tpu" and once for "cuda", with `backends.current` patched to match
        mesh = Mesh(target.devices(4), ("data",))
        arguments = shapes((weights, batch), (NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))))
        target.check("a step", jax.jit(step), *arguments, budget=V5E_BYTES, precision="float32")

Lowering needs only JAX, so precision and calls to the host are always read from the TPU's and CUDA's own programs.
Bytes need a compiler, and XLA's CPU compiler stands in on eight virtual devices. It partitions the program as a TPU's
does, but fuses differently, pads nothing to tiles and widens bfloat16, so its figures are no v5e's.

`target.count(function, *arrays)` runs a program, and counts how often a GPU would wait for the host, and what `eigh`
would get.

Run `pytest tests/compiled` (`make compiled`), apart from other tests.
"""

import dataclasses
import math
import re
from collections import Counter
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import Sharding, make_single_device_sharding

V5E_BYTES = 16 * 10**9

PRODUCTS = {"stablehlo.dot", "stablehlo.dot_general", "stablehlo.convolution", "chlo.ragged_dot"}
TRANSFERS = {"stablehlo.infeed", "stablehlo.outfeed", "stablehlo.send", "stablehlo.recv"}
HOST_TARGETS = re.compile("callback|lapack|cpu|host|hybrid", re.IGNORECASE)  # "hybrid" kernels run LAPACK for a GPU
HOST_PLACEMENTS = re.compile(r'_xla_compute_type = "host"|pinned_host')
EIGH_TARGETS = re.compile("syevd")

FIGURES = []


class Counts(NamedTuple):
    """`matrices` says how many of each width `eigh` got."""

    waits: int
    matrices: Counter


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform to lower for: "tpu" or "cuda"."""

    platform: str

    def devices(self, chips=1):
        """Stand-ins for one chip, a 2x2 slice (4) or a 2x4 slice (8)."""
        devices = jax.devices("cpu")
        assert chips <= len(devices)
        return list(devices[:chips])

    def lower(self, function, *args, **kwargs):
        return self._lower(_trace(function, *args, **kwargs))

    def _lower(self, traced):
        try:
            return traced.lower(lowering_platforms=(self.platform,))
        except ValueError as error:
            # Only a callback asks for the platform's own client while it is lowered, and that is not here.
            assert "different from the lowering platform" not in str(error), "the program calls the host: a callback"
            raise

    def check(self, name, function, /, *args, budget=V5E_BYTES, precision="float32", **kwargs):
        """Every check, of `function(*args, **kwargs)`. Returns the bytes a chip for "tpu", and None for "cuda"."""
        traced = _trace(function, *args, **kwargs)
        lowered = self._lower(traced)
        check_precision(lowered, precision)
        check_no_host_calls(lowered)
        return check_memory(name, traced.lower().compile(), budget) if self.platform == "tpu" else None

    def count(self, function, /, *args):
        """The result of `function(*args)` and its `Counts`, from the CPU's program with a counter at each event."""
        visits = Counter()

        def with_counter(*args):
            jax.debug.callback(lambda event: visits.update([int(event)]), np.int32(-1))
            return function(*args)

        lowered = jax.jit(with_counter).lower(*args)
        module = lowered.compiler_ir()
        events, places = zip(*_events(module), strict=True)
        own = [event for event, _ in _events(self.lower(function, *args).compiler_ir())]
        assert Counter(own) == Counter(events), "the CPU's program has other loops, branches or solves"

        [counter] = [operation for operation in _operations(module.operation) if "callback" in _target(operation)]
        with module.context, ir.Location.unknown():
            for number, place in enumerate(places):
                with ir.InsertionPoint(place):
                    argument = stablehlo.constant(ir.DenseElementsAttr.get(np.array(number, np.int32)))
                    counter.clone().operands[0] = argument
        result = jax.block_until_ready(lowered.compile()(*args))

        waits, matrices = 0, Counter()
        for number, event in enumerate(events):
            if event == "wait":
                waits += visits[number]
            else:
                matrices += {event[-1]: visits[number] * math.prod(event[:-2])}
        return result, Counts(waits, matrices)


def _events(module):
    """Pairs of "wait", or the shape that `eigh` gets, and an operation that runs each time that happens.

    XLA's GPU runtime copies the condition of a branch to the host, and blocks until it is there
    (conditional_thunk.cc). So it does at each test of a loop's condition, unless it knows the trip count
    (while_thunk.cc). Waits inside cuSOLVER cannot be seen here.
    """
    for operation in _operations(module.operation):
        if operation.name in ("stablehlo.case", "stablehlo.if"):
            yield "wait", operation
        elif operation.name == "stablehlo.while" and not _has_trip_count(operation):
            yield "wait", _last(operation.regions[0])
        elif EIGH_TARGETS.search(_target(operation)):
            yield tuple(operation.operands[0].type.shape), operation


def _has_trip_count(loop):
    """Whether it counts from a constant to a constant, by a constant."""
    test, body = loop.regions
    comparison = _last(test).operands[0]
    if _made_by(comparison) != "stablehlo.compare":
        return False
    counter, limit = comparison.owner.operands
    if counter not in (arguments := list(test.blocks[0].arguments)):
        return False
    index = arguments.index(counter)
    advanced = _last(body).operands[index]
    if _made_by(advanced) != "stablehlo.add" or advanced.owner.operands[0] != body.blocks[0].arguments[index]:
        return False
    return {*map(_made_by, (loop.operands[index], limit, advanced.owner.operands[1]))} == {"stablehlo.constant"}


def _made_by(value):
    return None if isinstance(value.owner, ir.Block) else value.owner.operation.name


def _last(region):
    return list(region.blocks[0].operations)[-1]


def _target(operation):
    """What a custom call calls, and "" for any other operation."""
    return operation.attributes["call_target_name"].value if operation.name == "stablehlo.custom_call" else ""


def _trace(function, /, *args, **kwargs):
    """A jitted function keeps its own static and donated arguments."""
    return (function if hasattr(function, "trace") else jax.jit(function)).trace(*args, **kwargs)


def shapes(tree, placement):
    """`tree`, of arrays or shapes, as placed shapes. `placement` is a device, a sharding, or a prefix tree of them."""

    def place(where, subtree):
        sharding = where if isinstance(where, Sharding) else make_single_device_sharding(where)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), subtree)

    return jax.tree.map(place, placement, tree)


def bytes_per_chip(compiled):
    memory = compiled.memory_analysis()
    arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return arrays + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def check_memory(name, compiled, budget):
    """Also records the figure for the closing table."""
    needed = bytes_per_chip(compiled)
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    record(name, max(sharding.num_devices for sharding in shardings), needed, budget)
    assert needed <= budget, f"{name} takes {needed:,} bytes a chip, and the budget is {budget:,.0f}"
    return needed


def record(name, chips, needed, budget):
    FIGURES.append((name, chips, needed, budget))


def check_precision(lowered, promised):
    """With "float32", every product is in full float32. With "bfloat16", some take bfloat16 and the rest are so."""
    found = {}
    for operation in _operations(lowered.compiler_ir().operation):
        if operation.name in PRODUCTS and (precision := _precision(operation)):
            found[precision] = operation
    assert found, "the program has no products"
    for precision, operation in found.items():
        assert precision in (promised, "float32"), f"a product is in {precision}: {operation} at {operation.location}"
    assert promised in found, f"no product is in {promised}"


def _precision(product):
    """None for integers, whose products are exact."""
    types = {str(operand.type.element_type) for operand in list(product.operands)[:2]}
    if all(re.fullmatch(r"u?i\d+", name) for name in types):
        return None
    if types == {"bf16"}:
        return "bfloat16"
    if not types <= {"f32", "bf16"}:
        return " and ".join(sorted(types))
    if "algorithm" in product.attributes:
        algorithm = str(product.attributes["algorithm"])
        if "lhs_precision_type = bf16, rhs_precision_type = bf16, accumulation_type = f32" in algorithm:
            return "bfloat16"  # mixed precision leaves the operands in float32, and has the product round them
        is_full = "lhs_precision_type = f32, rhs_precision_type = f32" in algorithm
    else:
        config = product.attributes["precision_config"] if "precision_config" in product.attributes else ""  # noqa: SIM401
        is_full = str(config).count("HIGHEST") == 2
    return "float32" if is_full else "reduced precision"


def check_no_host_calls(lowered):
    for operation in _operations(lowered.compiler_ir().operation):
        assert operation.name not in TRANSFERS, f"the program calls the host: {operation.name}"
        assert not HOST_TARGETS.search(_target(operation)), f"the program calls the host: {_target(operation)}"
    placed = HOST_PLACEMENTS.search(lowered.as_text())
    assert not placed, f"the program calls the host: {placed[0]}"


def _operations(operation):
    """All of them, also within loops, branches and called functions."""
    yield operation
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _operations(inner.operation)
