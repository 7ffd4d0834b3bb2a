import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from toy_task import DATA, toy_task, train

from jaxbil import InputError, sweep
from jaxbil.runtime import backends
from jaxbil.sweep import chunking
from jaxbil.sweep.chunking import Chunking
from jaxbil.sweep.group import Group

GRID = sweep.grid(noise=[0.0, 0.3], seed=[7, 3, 5], rate=[0.01, 0.05])


@pytest.fixture(scope="module")
def solos():
    return {index: train([GRID[index]]) for index in (0, 7, 11)}


def assert_same(trained, index, other, other_index=0):
    assert_allclose(trained.weights(index)["w"], other.weights(other_index)["w"], atol=1e-5)
    for name in ("loss", "error"):
        assert_allclose(trained.history(index)[name], other.history(other_index)[name], rtol=1e-4)


@pytest.mark.parametrize("plan", ["small steps", "large steps", "accelerator"])
def test_members_equal_their_solo_runs_in_one_program(plan, solos, monkeypatch, compilations):
    if plan == "large steps":
        monkeypatch.setattr(chunking, "_LARGE_STEP_FLOPS", 0)
    if plan == "accelerator":
        monkeypatch.setattr(backends, "current", lambda: backends.GPU)
    trained = train(GRID)
    assert compilations.count("program") == 1
    for index, solo in solos.items():
        assert_same(trained, index, solo)
    assert len({trained.weights(index)["w"].tobytes() for index in range(len(GRID))}) == len(GRID)
    assert trained.history(1)["error"][-1] < trained.history(1)["error"][0] / 3


@pytest.mark.slow
def test_ragged_members_and_shape_groups(solos):
    members = [
        {**GRID[7], "width": 3},
        {**GRID[0], "width": 2},
        {**GRID[0], "width": 3},
        {**GRID[1], "width": 3},
    ]
    trained = train([{**member, "label": "text"} for member in members], toy_task, shapes=["width"])
    assert [trained.weights(index)["w"].shape[1] for index in range(4)] == [3, 2, 3, 3]
    assert_same(trained, 0, solos[7])
    assert_same(trained, 2, solos[0])


def test_a_tight_budget_cuts_chunks_and_changes_nothing(solos, monkeypatch):
    chunkings, within = [], Chunking.within
    monkeypatch.setattr(Chunking, "within", lambda *a: chunkings.append(within(*a)) or chunkings[-1])
    budget = 16_000 if jax.default_backend() == "cpu" else 8_000  # a GPU's program needs less
    trained = train(GRID, memory_budget=budget)
    assert chunkings[0].rows * chunkings[0].columns * chunkings[0].workers < len(GRID) / 2
    assert_same(trained, 11, solos[11])
    with pytest.raises(InputError, match="One member needs .* over the memory budget of 2.0 kB"):
        train(GRID[:1], memory_budget=2000)


@pytest.mark.parametrize(("optimizer", "rate"), [(optax.sgd, 1e6), (optax.adam, 1e4)], ids=["to NaN", "finite"])
@pytest.mark.slow
def test_a_diverging_member_is_flagged_and_harms_no_other(optimizer, rate, caplog):
    task = toy_task(optimizer=optimizer)
    trained = train([{**GRID[0], "rate": rate}, GRID[0]], task)
    assert [trained.diverged(0), trained.diverged(1)] == [True, False]
    assert "Diverged" in caplog.text
    assert_same(trained, 1, train(GRID[:1], task))


def test_each_epoch_reshuffles_and_drops_the_partial_batch():
    # With a rate of 1, each weight counts down how often its row was drawn.
    task = sweep.Task(
        init=lambda key, hyper: {"w": jnp.zeros(70)},
        draw=lambda key, data, rows: rows,
        loss=lambda weights, rows, hyper: weights["w"][rows].sum(),
        optimizer=lambda hyper: optax.sgd(1.0),
        examples=70,
        batch_size=16,
        epochs=1,
    )
    assert sorted(-train([{"seed": 0}], task).weights(0)["w"]) == [0] * 6 + [1] * 64
    counts = -train([{"seed": 0}], dataclasses.replace(task, epochs=5)).weights(0)["w"]
    assert (counts.sum(), counts.max()) == (5 * 64, 5)
    assert counts.min() > 0


def test_progress_shows_a_time_estimate(capsys, monkeypatch):
    # On the bar's clock, each epoch takes a minute.
    visits = []
    advance = Group.advance

    def timed(group, epochs, *rest):
        visits.append(epochs)
        advance(group, epochs, *rest)

    monkeypatch.setattr(Group, "advance", timed)
    monkeypatch.setattr("tqdm.std.time", lambda: 60.0 * sum(visits))
    sweep.train(toy_task(), GRID[:1], DATA)
    shown = re.findall(r"(\d)/4 model-epochs, (\S+) gone, (\S+) left", capsys.readouterr().err)
    assert ("1", "01:00", "03:00") in shown
    assert shown[-1] == ("4", "04:00", "00:00")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([], "at least one member"),
        ([{"rate": 1}], "exactly the keys"),
        ([{"seed": 0, "rate": 1}, {"seed": 1}], "exactly the keys"),
        ([{"seed": -1}], "A seed is"),
        ([{"seed": 0, "rate": np.nan}], "rate must be a finite number"),
        ([{"seed": 0, "rate": 1}, {"seed": 0, "rate": "1"}], "mixes numbers and text"),
    ],
)
def test_bad_members(members, message):
    with pytest.raises(InputError, match=message):
        train(members)


def test_tasks_that_would_silently_do_the_wrong_thing():
    with pytest.raises(InputError, match="a function that makes a Task"):
        train([{**GRID[0], "width": 8}], toy_task(), shapes=["width"])
    members = sweep.grid(seed=jnp.arange(1), noise=[0], rate=jnp.ones(1) / 99)
    too_long = dataclasses.replace(toy_task(), examples=99)
    with pytest.raises(InputError, match="no axis of the data is longer than 70"):
        train(members, too_long)
    wrapping = dataclasses.replace(too_long, draw=lambda key, data, rows: too_long.draw(key, data, rows % 70))
    assert train(members, wrapping).step == 4 * (99 // 16)
