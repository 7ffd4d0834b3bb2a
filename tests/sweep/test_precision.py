"""Training's products on each kind of device. A CPU without bfloat16 instructions still has kernels for that type."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bfloat16 import compiled_operands, rounded, set_bfloat16
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from toy_task import DATA, toy_task

from jaxbil import BilinearMLP, sweep
from jaxbil.runtime import backends
from jaxbil.sweep.precision import loss_and_gradient

pytestmark = pytest.mark.both_stacks

NEW_CPU = dataclasses.replace(backends.CPU, has_bfloat16=True)
W, X, Y = np.random.default_rng(0).standard_normal((3, 48, 48), np.float32)
MIXED_TASK = dataclasses.replace(toy_task(epochs=2), mixed_precision=True)
MEMBERS = sweep.grid(seed=[0, 1], rate=[0.1], noise=[0.1])


def plain(w, x):
    return jnp.sum(x @ w * Y)


def nested(w, x):
    def step(total, _):
        return total + jax.lax.cond(x[0, 0] < 99, jax.checkpoint(jax.jit(plain)), lambda *_: 0.0, w, x), None

    return jax.lax.scan(step, 0.0, length=2)[0] / 2


def batched(w, x):
    return jnp.sum(jnp.einsum("ibt,oib->bto", jnp.stack([x.T] * 2, 1), jnp.stack([w.T] * 2, 2)) * Y) / 2


def swapped(w, x):
    """Only the right factor has the sum along its last axis."""
    axes = (((0,), (2,)), ((1,), (0,)))
    return jnp.sum(jax.lax.dot_general(jnp.stack([x.T] * 2, 1), jnp.stack([w.T] * 2), axes) * Y) / 2


@pytest.mark.parametrize("loss", [plain, nested, batched, swapped])
def test_a_cpu_rounds_the_factors_of_the_loss_and_its_gradient_and_nothing_else(loss):
    step = jax.jit(loss_and_gradient(loss, True, NEW_CPU))
    value, gradient = step(W, X)
    assert value == pytest.approx(np.sum(rounded(X) @ rounded(W) * Y), abs=2e-3)
    assert_allclose(gradient, rounded(X).T @ rounded(Y), atol=2e-5)
    assert np.abs(gradient - X.T @ Y).max() > 0.01
    assert compiled_operands(step, W, X) == {"bf16"}


def test_every_product_of_several_classifiers_reaches_a_bfloat16_kernel():
    weights = jax.vmap(lambda key: BilinearMLP(48, 10, width=32, layers=2, rngs=nnx.Rngs(key)).weights())(
        jax.random.split(jax.random.key(0))
    )
    step = loss_and_gradient(lambda weights: jnp.sum(BilinearMLP.from_weights(weights)(X) ** 2), True, NEW_CPU)
    assert compiled_operands(jax.jit(jax.vmap(step)), weights) == {"bf16"}


def test_a_product_that_asks_for_full_precision_keeps_it():
    step = loss_and_gradient(lambda w: jnp.sum(jnp.matmul(X, w, precision="highest") * Y), True, NEW_CPU)
    assert_allclose(step(W)[1], X.T.astype(float) @ Y, atol=2e-5)


def test_without_the_instructions_it_says_so_and_trains_in_float32(monkeypatch, caplog):
    set_bfloat16(monkeypatch, False)
    exact = sweep.train(toy_task(epochs=2), MEMBERS, DATA, progress=False)
    assert not caplog.text
    mixed = sweep.train(MIXED_TASK, MEMBERS, DATA, progress=False)
    assert "mixed_precision does nothing on this" in caplog.text
    assert_array_equal(mixed.weights(0)["w"], exact.weights(0)["w"])
    assert mixed.machine["products"] == ["float32"]


def test_a_sweep_grows_on_another_cpu_and_records_both_types(monkeypatch, caplog, tmp_path):
    found = []
    for count, has_them in ((1, True), (2, False)):
        assert not caplog.text
        set_bfloat16(monkeypatch, has_them)
        with sweep.claim(tmp_path, {}) as folder:
            found.append(sweep.train(MIXED_TASK, MEMBERS[:count], DATA, folder=folder, progress=False))
    assert [trained.machine["products"] for trained in found] == [["bfloat16"], ["bfloat16", "float32"]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("flags: avx2 f16c", False), ("flags: avx512f avx512_bf16", True), ("Features: sve bf16", True), (None, False)],
)
def test_a_cpu_is_asked_for_its_instructions(flags, expected, monkeypatch, tmp_path):
    if flags:
        (tmp_path / "cpuinfo").write_text(flags)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(backends, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(backends, "_cpu_has_bfloat16", backends._cpu_has_bfloat16.__wrapped__)
    assert backends.current().has_bfloat16 == expected


@pytest.mark.parametrize(
    ("kind", "capability", "mixed", "expected"),
    [
        ("Tesla T4", "7.5", True, "HIGHEST"),
        ("Tesla T4", "7.5", False, "HIGHEST"),
        ("L4", "8.9", True, "num_primitive_operations = 1"),
        ("L4", "8.9", False, "HIGHEST"),
        ("H100", "9.0", True, "num_primitive_operations = 1"),
        ("H100", "9.0", False, "num_primitive_operations = 6"),
        ("MI300X", "gfx942", True, "num_primitive_operations = 1"),
    ],
)
def test_a_gpu_gets_only_the_algorithms_that_suit_it(kind, capability, mixed, expected, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        device = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(jax, "local_devices", lambda: [device])
        backend = backends.current()
        backends.grants_bfloat16(mixed)
    assert ("does nothing on this Tesla T4" in caplog.text) == (mixed and kind == "Tesla T4")
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(loss_and_gradient(plain, mixed, backend)).trace(W, X)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert [expected in line for line in lines if "stablehlo.dot_general" in line] == [True, True]
