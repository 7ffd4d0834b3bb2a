"""How a group is cut to its budget, and where its state lies."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from toy_task import DATA, toy_task, train

from jaxbil import InputError, sweep
from jaxbil.runtime import backends, devices
from jaxbil.sweep import chunking
from jaxbil.sweep.chunking import Chunking, Footprint
from jaxbil.sweep.group import Group
from jaxbil.sweep.planner import Planner

MEMBERS = sweep.grid(seed=range(6), rate=[0.1], noise=[0.1])
SEEDS = np.tile(np.arange(5), 6)


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(backends, "current", lambda: backends.GPU)


def fastest(streams, devices=1):
    return Chunking.fastest(streams, lambda: pytest.fail("only a CPU counts flops"), devices)


@pytest.mark.parametrize("step", [0, 7, 50], ids=["guessed low", "guessed right", "guessed high"])
@pytest.mark.parametrize("budget", [111, 150, 196, 260, 300, 400, 10_000])
def test_chunks_cover_all_members_within_the_budget(budget, step, accelerator):
    asked = set()
    footprint = Footprint(data=100, state=3, member_data=0, step=step)
    chosen = fastest(SEEDS).within(budget, footprint, lambda chunking: asked.add(chunking.size) or 10 * chunking.size)
    chunks = chosen.chunks(SEEDS)
    assert 100 + 7 * chunks[0].size + 3 * (chunks if chosen.resident else chunks[0]).size <= budget
    assert np.unique(chunks).tolist() == list(range(30))
    assert (SEEDS[chunks] == SEEDS[chunks][..., :1]).all()
    if step <= 7:
        assert chosen.resident == (budget >= 100 + 30 * 3 + 7)
        assert (len(chunks) == 1) == (budget >= 400)
    if step >= 7:
        assert asked == {chosen.size}


@pytest.mark.parametrize(("seeds", "regimes", "devices"), [(5, 4, 8), (5, 4, 3), (1, 1, 4), (7, 3, 2)])
def test_no_device_gets_more_than_its_share(seeds, regimes, devices, accelerator):
    streams = np.tile(np.arange(seeds), regimes)
    chunks = fastest(streams, devices).chunks(streams)
    assert len(chunks) <= devices
    assert chunks[0].size == math.ceil(len(streams) / devices)
    assert sorted(np.concatenate([np.unique(chunk) for chunk in chunks])) == list(range(len(streams)))
    assert (streams[chunks] == streams[chunks[..., :1]]).all()


def test_a_chunking_that_the_compiler_refuses_is_halved(accelerator, monkeypatch):
    compile_chunking = Planner._compile
    most = 3

    def refusing(planner, chunking, site):
        if chunking.size > most:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
        return compile_chunking(planner, chunking, site)

    monkeypatch.setattr(Planner, "_compile", refusing)
    group = Group(toy_task(), MEMBERS, ["rate", "noise"], DATA)
    assert group.planner.plan(10**9).chunking.size == 3
    most = 0
    with pytest.raises(InputError, match="One member needs more than a device has"):
        group.compile(10**9)


def test_data_over_the_budget_is_neither_placed_nor_compiled_for(monkeypatch, compilations):
    monkeypatch.setattr(devices, "place", lambda *_: pytest.fail("the data was placed"))
    with pytest.raises(InputError, match="beside 1.7 kB of data, over .* 1.0 kB. Raise the budget, or give less data"):
        train(MEMBERS, memory_budget=1000)
    assert "program" not in compilations


@pytest.mark.parametrize("resident", [True, False])
def test_state_moves_only_to_be_read_or_repacked_if_it_is_resident(resident, monkeypatch):
    monkeypatch.setattr(chunking, "_CPU_MEMBERS", 2)
    # The members with the high rate stop at once, and leave gaps in every chunk.
    members = [{**member, "rate": [0.001, 0.3][member["seed"] % 2]} for member in MEMBERS]
    task = dataclasses.replace(toy_task(epochs=8), stop=lambda history, epoch: history["error"][epoch] < 0.4)
    expected = train(members, task)
    assert [expected.epochs(index) < 4 for index in range(6)] == [False, True] * 3

    within = Chunking.within
    monkeypatch.setattr(Chunking, "within", lambda *a: dataclasses.replace(within(*a), resident=resident))
    group = Group(task, members, ["rate", "noise"], DATA)
    group.compile(10**9)
    for _ in range(4):
        group.advance(1)

    moves = []
    for module, name in ((jax, "device_get"), (devices, "put_whole")):
        move = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, move=move, name=name: moves.append(name) or move(*a))
    group.advance(1)
    assert sorted(moves) == ([] if resident else ["device_get"] * 2 + ["put_whole"] * 2)  # two chunks are left
    assert np.isfinite(group.state.history["loss"][0]).sum() == 5
    group.advance(3)
    for index in range(6):
        assert_allclose(group.state.weights["w"][index], expected.weights(index)["w"], atol=1e-6)
        assert_allclose(group.state.history["loss"][index], expected.history(index)["loss"], rtol=1e-5)


def test_hosts_that_split_batches_choose_one_chunking_whatever_their_cores(monkeypatch):
    monkeypatch.setattr(backends, "current", lambda: backends.CPU)

    def with_cores(cores, in_step):
        monkeypatch.setattr("jaxbil.sweep.chunking.cpu_cores", lambda: cores)
        return Chunking.fastest(np.arange(3), lambda: 1e3, in_step=in_step)

    assert with_cores(1, in_step=False) != with_cores(4, in_step=False)
    assert with_cores(1, in_step=True) == with_cores(4, in_step=True)
