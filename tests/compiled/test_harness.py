"""Each check passes a good program, and fails one that is built to be bad."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import harness
from compiled.harness import check_no_host_calls, check_precision, shapes
from jax.experimental import io_callback
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbil.runtime import backends

SQUARE = jax.ShapeDtypeStruct((128, 128), jnp.float32)
only_tpu = pytest.mark.parametrize("target", ["tpu"], indirect=True)
only_cuda = pytest.mark.parametrize("target", ["cuda"], indirect=True)


@pytest.fixture(autouse=True)
def figures(monkeypatch):
    """These toys stay out of the closing table."""
    monkeypatch.setattr(harness, "FIGURES", [])
    return harness.FIGURES


def full(x):
    return jnp.matmul(x, x, precision="highest")


def mixed(x):
    return jnp.matmul(x.astype(jnp.bfloat16), x.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def convolved(x, precision=None):
    return jax.lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME", precision=precision)[0, 0]


def in_a_loop(target, step):
    def program(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.jit(step)(x), x)

    return target.lower(program, shapes(SQUARE, target.devices()[0]))


def test_jaxbil_takes_the_target_for_its_backend(target):
    assert backends.current().name == {"tpu": "tpu", "cuda": "gpu"}[target.platform]


@pytest.mark.parametrize(
    ("step", "promised"),
    [
        (full, "float32"),
        (lambda x: convolved(x, "highest"), "float32"),
        (lambda x: jnp.matmul(x, x, precision="F32_F32_F32"), "float32"),
        (lambda x: full(mixed(x)), "bfloat16"),
    ],
)
def test_promised_precision_passes(target, step, promised):
    check_precision(in_a_loop(target, step), promised)


@pytest.mark.parametrize(
    ("step", "promised", "message"),
    [
        (lambda x: full(x) @ x, "float32", "in reduced precision"),
        (lambda x: jnp.matmul(x, x, precision="high"), "float32", "in reduced precision"),
        (lambda x: jnp.matmul(x, x, precision=("highest", "default")), "float32", "in reduced precision"),
        (lambda x: jnp.matmul(x, x, precision="BF16_BF16_F32"), "float32", "in (reduced precision|bfloat16)"),
        (lambda x: convolved(full(x)), "float32", "in reduced precision"),
        (lambda x: full(mixed(x)), "float32", "in bfloat16"),
        (lambda x: mixed(x) @ x, "bfloat16", "in reduced precision"),
        (full, "bfloat16", "no product is in bfloat16"),
        (jnp.sin, "float32", "no products"),
    ],
)
def test_other_precision_fails(target, step, promised, message):
    with pytest.raises(AssertionError, match=message):
        check_precision(in_a_loop(target, step), promised)


def test_a_solver_on_the_device_is_no_host_call(target):
    check_no_host_calls(in_a_loop(target, lambda x: jnp.linalg.eigh(x)[1]))


def printed(x):
    jax.debug.print("{}", x)
    return x


@pytest.mark.parametrize(
    "step",
    [
        lambda x: jax.pure_callback(np.sin, SQUARE, x),
        lambda x: io_callback(np.sin, SQUARE, x),
        lambda x: jax.ffi.ffi_call("lapack_ssyevd_ffi", SQUARE)(x),
        lambda x: jax.device_put(jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device),
        printed,
    ],
)
def test_a_host_call_fails(target, step):
    with pytest.raises(AssertionError, match="calls the host"):
        check_no_host_calls(in_a_loop(target, step))


def test_a_callback_that_can_be_lowered_fails():
    with pytest.raises(AssertionError, match="calls the host: .*callback"):
        check_no_host_calls(jax.jit(printed).lower(SQUARE))


@pytest.mark.parametrize("transfer", ["infeed", "outfeed", "send", "recv"])
def test_a_transfer_fails(transfer):
    """JAX writes these only with a TPU's client, so the program is given as text."""
    text = f'%0 = stablehlo.create_token : !stablehlo.token\n%1 = "stablehlo.{transfer}"(%0) '
    if transfer in ("send", "recv"):
        kind = 2 if transfer == "send" else 3
        text += f"{{channel_handle = #stablehlo.channel_handle<handle = 1, type = {kind}>, is_host_transfer = true}}"
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(text + " : (!stablehlo.token) -> !stablehlo.token")
    with pytest.raises(AssertionError, match=f"calls the host: stablehlo.{transfer}"):
        check_no_host_calls(SimpleNamespace(compiler_ir=lambda: module))


def test_check_makes_both_checks_of_the_lowering(target):
    square = shapes(SQUARE, target.devices()[0])
    with pytest.raises(AssertionError, match="reduced precision"):
        target.check("toy", lambda x: x @ x, square)
    with pytest.raises(AssertionError, match="calls the host"):
        target.check("toy", lambda x: printed(full(x)), square)


@only_cuda
@pytest.mark.parametrize(
    ("step", "waits"),
    [
        (lambda x, n: jax.lax.fori_loop(0, 5, lambda _, x: x + 1, x), 0),
        (lambda x, n: jax.lax.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1] + 1), (0, x))[1], 0),
        (lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: x + 1, x), 6),
        (lambda x, n: jax.lax.fori_loop(n, 10, lambda _, x: x + 1, x), 6),
        (lambda x, n: jax.lax.while_loop(lambda s: s[0] < 25, lambda s: (s[0] + n, s[1] + 1), (0, x))[1], 6),
        (lambda x, n: jax.lax.cond(n > 0, lambda: x + 5, lambda: x), 1),
    ],
)
def test_waits_are_counted_each_time_that_they_happen(target, step, waits):
    def program(x, n):
        return jnp.linalg.eigvalsh(jax.lax.fori_loop(0, 3, lambda _, x: jax.jit(step)(x, n), x))

    values, counts = target.count(program, np.zeros((7, 2, 2), np.float32), 5)
    np.testing.assert_allclose(values[:, 1], 30, rtol=1e-5)
    assert counts == (3 * waits, {2: 7})


@only_cuda
def test_only_the_matrices_of_the_branch_taken_count(target):
    def program(x, turns):
        branches = [lambda x, width=width: x + jnp.linalg.eigvalsh(x[:, :width, :width]).sum() for width in (2, 3, 4)]
        return jax.lax.fori_loop(0, turns, lambda turn, x: jax.lax.switch(turn % 2, branches, x), x)

    assert target.count(program, np.ones((5, 4, 4), np.float32), 3)[1] == (4 + 3, {2: 10, 3: 5})


@only_tpu
def test_temporaries_count_against_the_budget(target):
    def sorted_gram(x):
        return jnp.sort(jnp.matmul(x, x.T, precision="highest"))[:, -1]

    tall = shapes(jax.ShapeDtypeStruct((8192, 128), jnp.float32), target.devices()[0])
    with pytest.raises(AssertionError, match="toy takes .* bytes a chip"):
        target.check("toy", sorted_gram, tall, budget=8192**2)


@only_tpu
@pytest.mark.parametrize("chips", [4, 8])
def test_what_fails_on_one_chip_fits_when_sharded(target, figures, chips):
    def project(rows, weights):
        return jnp.matmul(rows, weights, precision="highest")

    arguments = (jax.ShapeDtypeStruct((2**20, 128), jnp.float32), SQUARE)
    whole = 2 * 2**20 * 128 * 4
    with pytest.raises(AssertionError, match="bytes a chip"):
        target.check("whole", project, *shapes(arguments, target.devices()[0]), budget=whole / 2)
    mesh = Mesh(target.devices(chips), ("rows",))
    placement = (NamedSharding(mesh, PartitionSpec("rows")), NamedSharding(mesh, PartitionSpec()))
    needed = target.check("split", project, *shapes(arguments, placement), budget=whole / 2)
    assert needed == pytest.approx(whole / chips, rel=0.05)
    assert figures[-1] == ("split", chips, needed, whole / 2)
