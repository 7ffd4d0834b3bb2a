import json

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import reference_matrices
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import InputError, sweep
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.config import members
from jaxbil.classifiers.studies.images import mlp_task
from jaxbil.classifiers.studies.models import Models
from jaxbil.classifiers.studies.vision.one_layer import decomposed
from jaxbil.study.measuring import chunk_program
from jaxbil.tensor.decomposition import whole_spectrum


def test_training_matches_float64_adamw_with_a_cosine_by_epoch(tiny_config):
    # Rows and noise are fixed, so that NumPy can follow without JAX's random numbers.
    config = tiny_config.replace(regimes=["full"], seeds=1, batch_size=40, epochs=3)
    data = jaxbil.load_dataset(config.dataset)
    x, y = data.train.x[:40], data.train.y[:40]
    noise = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    real = mlp_task(config, data, noisy=any(r.noise for r in config.regimes.values()))
    start = real.init(jax.random.key(0), {})
    task = sweep.Task(**{**vars(real), "init": lambda *_: start, "draw": lambda *_: (x, y, noise)})
    trained = sweep.train(task, members(config, config.regimes), (data.train, data.test), progress=False)

    names = ("embed.weight", "blocks.0.weight", "head.weight")
    weights = [np.asarray(start[name], np.float64) for name in names]
    first, second = [0] * 3, [0] * 3
    for step in range(6):
        embed, both, head = weights
        inputs = x + 0.5 * noise
        h = inputs @ embed.T
        left, right = np.split(h @ both.T, 2, axis=1)
        odds = np.exp((left * right) @ head.T)
        error = (odds / odds.sum(1, keepdims=True) - np.eye(3)[y]) / 40
        d_both = np.hstack([error @ head * right, error @ head * left])
        rate = 0.02 * (1 + np.cos(np.pi * (step // 2) / 3)) / 2
        for i, gradient in enumerate([(d_both @ both).T @ inputs, d_both.T @ h, error.T @ (left * right)]):
            first[i], second[i] = 0.9 * first[i] + 0.1 * gradient, 0.999 * second[i] + 0.001 * gradient**2
            move = first[i] / (1 - 0.9 ** (step + 1)) / (np.sqrt(second[i] / (1 - 0.999 ** (step + 1))) + 1e-8)
            weights[i] = weights[i] * (1 - rate) - rate * move
    for name, expected in zip(names, weights, strict=True):
        assert_allclose(trained.weights(0)[name], expected, atol=2e-5)


def test_a_clean_member_equals_its_solo_run_which_draws_no_noise(tiny_config, tiny_run):
    config, data = tiny_config.replace(regimes=["none"], seeds=2), jaxbil.load_dataset(tiny_config.dataset)
    task = mlp_task(config, data, noisy=False)
    assert task.draw(jax.random.key(0), (data.train, data.test), np.arange(16))[2] is None
    solo = sweep.train(task, members(config, config.regimes), (data.train, data.test), progress=False)
    for name, weight in tiny_run.model(regime="none", seed=2).weights().items():
        assert_allclose(weight, solo.weights(0)[name], atol=1e-4)


def test_the_table_matches_float64_from_the_stored_weights(quick_run):
    x, y = jaxbil.load_dataset("mnist_sample").test
    row = pd.read_csv(quick_run.path / "runs.csv").query("regime == 'wd' and seed == 43").iloc[0]
    model = quick_run.model(regime="wd", seed=43)
    assert (row.noise, row.weight_decay) == (0, 1)
    assert row.accuracy == np.mean(np.asarray(model(x)).argmax(1) == y)
    assert row.accuracy == pytest.approx(quick_run.history(regime="wd", seed=43).accuracy[20], abs=1e-3)
    form = model.interaction("embed")
    # The embedding's Gram matrix gives the input-basis eigenvalues without a 784 x 784 matrix.
    embed = np.asarray(model.embed[...], np.float64)
    for basis, gram in (("embed", np.eye(len(embed))), ("input", embed @ embed.T)):
        sizes = np.abs(np.linalg.eigvals(reference_matrices(form) @ gram))
        assert row[f"effective_rank_{basis}"] == pytest.approx(np.mean(sizes.sum(1) ** 2 / (sizes**2).sum(1)), rel=1e-4)
        assert quick_run.analysis[f"truncation_{basis}"][row.name, -1] == pytest.approx(row.accuracy, abs=1e-3)


@pytest.mark.parametrize(("inputs", "size"), [(12, 1), (5, 2)])
def test_compiled_measures_match_float64_alone_and_side_by_side(inputs, size):
    """With biases and a residual path, and with more inputs than the width or fewer."""
    rng = np.random.default_rng(0)
    shapes = {"embed": (8, inputs), "blocks.0": (16, 8), "head": (3, 8)}
    stacked = {f"{name}.weight": rng.normal(size=(size, *shape)) for name, shape in shapes.items()}
    stacked |= {f"{name}.bias": rng.normal(size=(size, shape[0])) for name, shape in shapes.items()}
    x, y = rng.normal(size=(2601, inputs)), rng.integers(0, 3, 2601)  # more than is read at once

    def model(weights):
        return jaxbil.BilinearMLP.from_weights(weights, residual=True)

    program = chunk_program(lambda weights, test: decomposed(model(weights), test, whole_spectrum))
    found = jax.tree.map(lambda array: np.asarray(array[-1]), program(stacked, Split(x, y)))
    last = model({name: array[-1] for name, array in stacked.items()})
    assert (found.is_right == (np.asarray(last(x)).argmax(1) == y)).all()
    for basis, rows in (("embed", x @ stacked["embed.weight"][-1].T), ("input", x)):
        form = last.interaction(basis)
        values, vectors = np.linalg.eigh(reference_matrices(form))
        order = np.argsort(-np.abs(values))[:, :8]
        terms = np.stack([v[o] * (rows @ u[:, o]) ** 2 for v, u, o in zip(values, vectors, order, strict=True)], 1)
        logits = terms.cumsum(-1) + (rows @ np.asarray(form.linear).T + np.asarray(form.constant))[..., None]
        assert_allclose(getattr(found.values, basis), np.take_along_axis(values, order, 1), atol=1e-5 * values.max())
        assert getattr(found.hits, basis).tolist() == (logits.argmax(1) == y[:, None]).sum(0).tolist()
    assert_allclose(np.abs(np.sum(found.top_positive * vectors[..., -1], 1)), 1, atol=1e-4)


def test_a_model_whose_terms_cancel_is_measured_again_and_matches_float64(tmp_path):
    """Large products and their negatives, of which float32 would leave more than the true matrices."""
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 12, 6))
    small, large = rng.normal(size=(3, 12)), rng.integers(1, 100, (3, 12)) * 2.0**17
    sides = np.vstack([left, 3 * left, rng.normal(size=(12, 6)), right, right, rng.normal(size=(12, 6))])
    sound = {"embed.weight": np.eye(6), "blocks.0.weight": sides, "head.weight": np.hstack([small] * 3)}
    cancelling = {**sound, "head.weight": np.hstack([3 * large, -large, small])}
    weights = {row: jax.tree.map(np.float32, each) for row, each in enumerate([sound, cancelling])}
    calls = []

    def values(model, _, solve):
        calls.append(solve)
        return solve(model.interaction("embed")).values

    with sweep.claim(tmp_path / "run", {}) as workspace:
        models = Models(pd.DataFrame(), weights, workspace)
        found = dict(models.in_chunks([0, 1], values, ()))
    assert len(calls) == 2  # one to compile for both, and one for the second alone
    for row in weights:
        form = models.model(row).interaction("embed")
        expected = np.linalg.eigvalsh(reference_matrices(form))
        assert_allclose(np.sort(found[row]), expected, atol=1e-4 * np.abs(expected).max())
    assert np.abs(np.sort(whole_spectrum(form).values) - expected).max() > 0.1 * np.abs(expected).max()


def test_the_demo_learns_digits_and_claims_nothing(quick_run):
    means = quick_run.table.groupby("regime").mean()
    assert means.accuracy.min() > 0.9
    strokes = next(claim for claim in quick_run.results["claims"] if claim["label"] == "V2")
    assert strokes["mean"] == pytest.approx(100 * (means.stroke_share - means.stroke_share_control)["full"])
    assert min(strokes["values"]) > strokes["above"] > max(strokes["control_values"])
    assert means.roughness["full"] < 0.5
    assert {claim["verdict"] for claim in quick_run.results["claims"]} == {"not comparable", "not tested"}


def test_the_folder_records_its_origin(tiny_run, tiny_config):
    results = json.loads((tiny_run.path / "results.json").read_text())
    assert (results["format_version"], results["devices"], results["resumed_from_step"]) == (2, 1, 0)
    assert results["versions"]["jax"] == jax.__version__
    assert results["device"] == jax.devices()[0].device_kind
    assert results["wall_seconds"] > results["train_seconds"] >= 0
    assert results["data"]["fingerprint"] == jaxbil.load_dataset(tiny_config.dataset).fingerprint


def test_choosing_a_model(tiny_run):
    with pytest.raises(InputError, match="2 models match .* by seed"):
        tiny_run.model(regime="full")
    with pytest.raises(InputError, match=r"No model has seed=9. Choose from: \[1, 2\]"):
        tiny_run.model(regime="full", seed=9)
    with pytest.raises(InputError, match="Did you mean 'regime'"):
        tiny_run.model(regim="full")
