"""A sweep with more members trains only those, and leaves the others as they were."""

import dataclasses
import shutil

import numpy as np
import optax
import pytest
from helpers import contents
from numpy.testing import assert_allclose, assert_array_equal
from toy_task import DATA, interrupted, toy_task, train

import jaxbil
from jaxbil import StorageError, sweep
from jaxbil.storage.stage import Stage
from jaxbil.sweep.snapshot import from_checkpoint

pytestmark = pytest.mark.slow


def members(seeds=(0, 1), rates=(0.05,), widths=(2,)):
    return sweep.grid(width=widths, rate=rates, seed=seeds, noise=[0.2])


def run(path, wanted):
    with sweep.claim(path, {"task": "toy"}) as folder:
        return train(wanted, toy_task, shapes=["width"], folder=folder)


def test_only_the_new_members_train_and_equal_those_of_one_sweep(tmp_path, trained_members):
    first = run(tmp_path, members())
    before = contents(tmp_path)
    wanted = members(seeds=(2, 1, 0), rates=(0.01, 0.05), widths=(2, 3))
    trained_members.clear()
    grown = run(tmp_path, wanted)
    assert sum(trained_members) == (len(wanted) - 2) * 4
    assert before.items() <= contents(tmp_path).items()
    assert grown.members == wanted

    whole = train(wanted, toy_task, shapes=["width"])
    for index, member in enumerate(wanted):
        assert_allclose(grown.weights(index)["w"], whole.weights(index)["w"], atol=1e-5)
        if member in first.members:
            old = first.members.index(member)
            assert grown.weights(index)["w"].tobytes() == first.weights(old)["w"].tobytes()
            assert_array_equal(grown.history(index)["error"], first.history(old)["error"])

    trained_members.clear()
    again = run(tmp_path, wanted[::-1])
    assert trained_members == []
    assert_array_equal(again.weights(0)["w"], grown.weights(-1)["w"])


def test_an_interrupted_growth_leaves_the_finished_members_readable_and_resumes(tmp_path, trained_members, caplog):
    run(tmp_path, members())
    with interrupted():
        run(tmp_path, members(seeds=(0, 1, 2)))
    assert jaxbil.load_runs(tmp_path).table["seed"].tolist() == [0, 1]
    assert "have not finished" in caplog.text
    with pytest.raises(StorageError, match="'seed': 2.*deleting .*added-1"):
        run(tmp_path, members(seeds=(0, 1, 3)))

    trained_members.clear()
    run(tmp_path, members(seeds=(0, 1, 2, 3)))
    assert sum(trained_members) == 3 + 4
    assert jaxbil.load_runs(tmp_path).table["seed"].tolist() == [0, 1, 2, 3]


def test_growth_checks_each_old_members_own_data(tmp_path):
    plain = toy_task()
    task = dataclasses.replace(
        plain,
        draw=lambda key, data, rows: plain.draw(key, data[1], rows),
        evaluate=lambda weights, data, hyper: plain.evaluate(weights, data[1], hyper),
    )

    def with_scales(*scales):
        member_data = [{**DATA, "y": DATA["y"] * scale} for scale in scales]
        with sweep.claim(tmp_path, {}) as folder:
            twins = members(seeds=[0]) * len(scales)
            return sweep.train(task, twins, None, member_data=member_data, folder=folder, progress=False)

    with_scales(1)
    with pytest.raises(StorageError, match="other members, data"):
        with_scales(2, 3)
    grown = with_scales(1, -1)
    assert np.sum(grown.weights(0)["w"].sum(1) * grown.weights(1)["w"].sum(1)) < 0


@pytest.mark.parametrize("change", [{"epochs": 5}, {"keep": [2]}])
def test_another_task_is_refused_even_beside_new_members(tmp_path, change):
    task = dataclasses.replace(toy_task(), keep=[1])
    with sweep.claim(tmp_path, {}) as folder:
        train(members(), task, folder=folder)
    before = contents(tmp_path)
    with sweep.claim(tmp_path, {}) as folder, pytest.raises(StorageError, match="epochs or batches"):
        train(members(seeds=(0, 1, 2)), dataclasses.replace(task, **change), folder=folder)
    assert contents(tmp_path) == before


def test_an_optimiser_that_holds_a_key_follows_optax_and_resumes(tmp_path):
    def noisy(rate):
        return optax.noisy_sgd(rate, eta=1.0, key=0)

    # With no gradient, the weights are the sum of the optimiser's noise.
    task = dataclasses.replace(toy_task(optimizer=noisy), loss=lambda weights, batch, hyper: 0.0 * weights["w"].sum())
    task = dataclasses.replace(task, keep=[0])
    with interrupted(), sweep.claim(tmp_path, {}) as folder:
        train(members(), task, folder=folder)
    with sweep.claim(tmp_path, {}) as folder:
        resumed = train(members(), task, folder=folder)
    assert resumed.resumed_from_step == 4

    weights = {"w": resumed.kept(1)["w"][0]}
    state = noisy(0.05).init(weights)
    for _ in range(16):
        updates, state = noisy(0.05).update({"w": np.zeros((5, 3), np.float32)}, state)
        weights = optax.apply_updates(weights, updates)
    assert_allclose(resumed.weights(1)["w"], weights["w"], atol=1e-5)
    assert np.abs(resumed.weights(1)["w"] - resumed.kept(1)["w"][0]).max() > 0.05


def test_a_checkpoint_that_fails_to_load_once_is_not_lost(tmp_path):
    first = run(tmp_path, members())
    manifest = tmp_path / "checkpoint" / "16" / "checkpoint.json"
    text = manifest.read_text()
    manifest.write_text("")
    run(tmp_path, members())
    [aside] = tmp_path.glob("checkpoint/16.unreadable-*")
    (aside / "checkpoint.json").write_text(text)
    assert (
        from_checkpoint(Stage(aside.parent).load(aside.name)).weights(1)["w"].tolist() == first.weights(1)["w"].tolist()
    )


def test_a_missing_cohort_is_named(tmp_path):
    for seeds in ([0], [0, 1], [0, 1, 2]):
        run(tmp_path, members(seeds))
    shutil.rmtree(tmp_path / "checkpoint" / "added-1")
    for use in (lambda: jaxbil.load_runs(tmp_path), lambda: run(tmp_path, members([0, 1, 2]))):
        with pytest.raises(StorageError, match="added-1 has no checkpoint, though the later added-2 has"):
            use()
