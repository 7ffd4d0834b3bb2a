import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from bfloat16 import set_bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from toy_task import DATA, toy_task, train

from jaxbil import InputError, sweep
from jaxbil.sweep.chunking import Chunking
from jaxbil.sweep.group import Group
from jaxbil.tensor.arrays import einsum

MEMBERS = sweep.grid(seed=[0, 1], rate=[0.001, 0.1], noise=[0.1])


@pytest.mark.slow
def test_parts_cut_a_pass_without_changing_it_and_keep_holds_the_weights_between():
    whole = train(MEMBERS, toy_task(epochs=2))
    cut = train(MEMBERS, dataclasses.replace(toy_task(epochs=8), parts=2, keep=[0, 4, 8]))
    start = train(sweep.grid(seed=[1], rate=[0.0], noise=[0.1]), toy_task(epochs=2)).weights(0)["w"]
    assert_allclose(cut.kept(3)["w"], [start, whole.weights(3)["w"], cut.weights(3)["w"]], atol=1e-6)


def test_a_member_stops_alone_and_stays_stopped(tmp_path):
    task = dataclasses.replace(
        toy_task(epochs=12), stop=lambda history, epoch: history["error"][epoch] < 0.1, keep=[12]
    )
    free = train(MEMBERS, toy_task(epochs=12))
    with sweep.claim(tmp_path, {}) as folder:
        trained = train(MEMBERS, task, folder=folder)
    ends = [next(iter(np.flatnonzero(free.history(i)["error"] < 0.1) + 1), 12) for i in range(4)]
    assert [trained.epochs(i) for i in range(4)] == ends
    assert min(ends) < 12 == max(ends)
    assert not any(map(trained.diverged, range(4)))
    assert np.isnan(trained.history(1)["loss"][ends[1] :]).all()
    assert_allclose(trained.weights(1)["w"], train(MEMBERS, toy_task(epochs=int(ends[1]))).weights(1)["w"], atol=1e-6)
    assert_array_equal(trained.kept(1)["w"][0], trained.weights(1)["w"])


def test_a_member_with_its_own_data_equals_its_solo_run():
    plain, own = toy_task(), [{**DATA, "y": DATA["y"] * n} for n in range(4)]
    task = dataclasses.replace(
        plain,
        draw=lambda key, data, rows: plain.draw(key, data[1], rows),
        evaluate=lambda w, data, h: plain.evaluate(w, data[1], h),
    )
    together = sweep.train(task, MEMBERS, None, member_data=own, progress=False)
    assert_allclose(
        together.weights(3)["w"], sweep.train(plain, MEMBERS[3:], own[3], progress=False).weights(0)["w"], atol=1e-5
    )
    with pytest.raises(InputError, match="one structure and shape"):
        sweep.train(task, MEMBERS, None, member_data=[*own[:3], {**DATA, "y": DATA["y"][1:]}])


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("multiply", [functools.partial(einsum, "ij,jk->ik"), jnp.matmul], ids=["ours", "a user's"])
def test_mixed_precision_applies_to_the_loss_alone(mixed, multiply, monkeypatch):
    set_bfloat16(monkeypatch, True)

    def product(weights, x):
        return multiply(x, weights["w"]).mean()

    task = sweep.Task(
        init=lambda key, hyper: {"w": jnp.ones((8, 8))},
        draw=lambda key, x, rows: x,
        loss=lambda weights, x, hyper: product(weights, x),
        optimizer=lambda hyper: optax.sgd(0),
        evaluate=lambda weights, x, hyper: {"exact": product(weights, x)},
        examples=1,
        batch_size=1,
        epochs=1,
        mixed_precision=mixed,
    )
    group = Group(task, [{"seed": 0}], [], np.ones((8, 8), np.float32))
    site = jax.sharding.make_single_device_sharding(jax.devices()[0])
    program, arguments = group.planner.program(Chunking(members=1, rows=1, columns=1), site)
    dots = [line for line in program.lower(*arguments).as_text().splitlines() if "dot_general" in line]
    assert sorted(("bf16" in line, "HIGHEST" in line) for line in dots) == [(False, True), *[(mixed, not mixed)] * 2]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU calls LAPACK")
def test_programs_that_call_lapack_run_one_at_a_time(monkeypatch):
    monkeypatch.setattr("jaxbil.sweep.chunking.cpu_cores", lambda: 2)
    plain, workers = toy_task(epochs=1), []
    for task in (plain, dataclasses.replace(plain, evaluate=lambda w, data, h: {"top": jnp.linalg.svd(w["w"])[1][0]})):
        group = Group(task, MEMBERS, ["rate", "noise"], jax.device_put(DATA))
        group.compile(10**9)
        workers.append(group.at_once)
    assert workers == [2, 1]


def test_a_fingerprint_stands_in_for_data_that_rounds_otherwise(tmp_path):
    for data in (DATA, {**DATA, "y": np.nextafter(DATA["y"], 9)}):
        with sweep.claim(tmp_path, {"data_fingerprint": "same files"}) as folder:
            trained = sweep.train(toy_task(), MEMBERS, data, folder=folder, progress=False)
    assert trained.resumed_from_step == trained.step


def test_models_that_cannot_fit_are_refused_before_any_is_made():
    with pytest.raises(InputError, match="Holding 4 models takes"):
        train(MEMBERS, toy_task(width=10**11))


@pytest.mark.parametrize(
    ("axis", "message"), [(-1, "must be None or a whole number"), (1, "no array with 16 examples")]
)
def test_a_wrong_batch_axis_is_refused_also_on_one_device(axis, message):
    with pytest.raises(InputError, match=message):
        train(MEMBERS, dataclasses.replace(toy_task(), batch_axis=axis))
