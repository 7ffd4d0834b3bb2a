"""The grokking study: its measures on nets whose structure is known, and small runs."""

import types

import numpy as np
import pandas as pd
import pytest
from helpers import open_alone, table_rows
from numpy.testing import assert_allclose, assert_array_equal

import jaxbil
from jaxbil.classifiers.analyses import fourier
from jaxbil.classifiers.analyses.fourier import structure
from jaxbil.classifiers.studies.grokking import logits, split_pairs, to_interaction
from jaxbil.classifiers.studies.grokking_page import _course, _with_waves, paragraphs
from jaxbil.cli import main

TINY = jaxbil.GrokkingConfig(modulus=5, seeds=(0, 1), weight_decay=(0.0,), epochs=40, width=8, snapshots=3)


def wave_weights(p, strengths):
    """The logits `sum(strength * cos(2 pi k (a + b - answer) / p))`, from four products for each frequency k."""
    left, right, out = [], [], []
    for k, strength in strengths.items():
        cos, sin = (wave(2 * np.pi * k * np.arange(p) / p) for wave in (np.cos, np.sin))
        for of_a, of_b, of_answer in [(cos, cos, cos), (sin, sin, -cos), (sin, cos, sin), (cos, sin, sin)]:
            left.append(np.pad(of_a, (0, p)))
            right.append(np.pad(of_b, (p, 0)))
            out.append(strength * of_answer)
    return {"left": np.array(left), "right": np.array(right), "out": np.array(out).T}


def random_weights(p):
    left, right, out = np.random.default_rng(0).normal(size=(3, 40, 2 * p))
    return {"left": left, "right": right, "out": out[:, :p].T}


def matrices(weights):
    return np.asarray(to_interaction(weights).matrices(), np.float64)


def test_the_split_holds_every_pair_once_with_its_sum():
    data = split_pairs(TINY)
    x, y = (np.concatenate(both) for both in zip(*data.values(), strict=True))
    a, b = x.reshape(-1, 2, 5).argmax(-1).T
    assert len(data["train"][1]) == 15
    assert sorted(5 * a + b) == list(range(25))
    assert_array_equal(y, (a + b) % 5)


def test_the_exact_rule_scores_one_and_shows_its_frequencies():
    weights = wave_weights(11, {1: 1, 2: 2, 5: 3})
    x, y = split_pairs(TINY.replace(modulus=11))["test"]
    assert_array_equal(logits(weights, x).argmax(-1), y)
    assert_allclose(fourier.fourier_shares(matrices(weights)), np.array([1, 4, 0, 0, 9]) / 14, atol=1e-6)
    assert_allclose(list(structure(matrices(weights)).values()), 1, atol=1e-6)
    halves = fourier.leading_vectors(fourier.wave_matrices(matrices(weights)))[1].reshape(2, 11)
    assert np.abs(np.fft.rfft(halves)).argmax(1).tolist() == [2, 2]


def test_equal_frequencies_mix_the_eigenvectors_of_an_answer_but_not_those_of_a_wave():
    exact = matrices(wave_weights(11, dict.fromkeys(range(1, 6), 1)))
    scores = structure(exact + 1e-4 * matrices(random_weights(11)))
    assert min(scores["fourier_share"], scores["wave_purity"]) > 0.999
    assert scores["answer_purity"] < 0.6


def test_waves_of_another_rule_have_no_fourier_share():
    weights = wave_weights(11, {1: 1, 2: 2})
    weights["right"][:, 11:] = weights["right"][:, 11:][:, -np.arange(11)]  # a - b
    assert structure(matrices(weights))["fourier_share"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("p", [7, 8])
def test_the_fourier_share_is_what_the_sum_explains_of_the_logits(p):
    weights = random_weights(p)
    a, b = np.divmod(np.arange(p * p), p)
    table = logits(weights, np.hstack([np.eye(p)[a], np.eye(p)[b]]))
    table -= table.mean(1, keepdims=True)
    misses = ((a + b)[:, None] - np.arange(p)) % p
    explained = sum(p * p * table[misses == miss].mean() ** 2 for miss in range(p))
    assert fourier.fourier_shares(matrices(weights)).sum() == pytest.approx(explained / np.sum(table**2), rel=1e-4)


def test_controls_score_low():
    x, y = split_pairs(TINY.replace(modulus=11))["train"]
    assert structure(fourier.lookup_matrices(x, y))["fourier_share"] == pytest.approx(len(y) / 121)
    assert max(structure(matrices(random_weights(11))).values()) < 0.45
    assert np.isnan(list(structure(np.zeros((11, 22, 22))).values())).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_decay": 1.0}, "are the control. Add 0"),
        ({"train_share": 0.99}, "takes 25 of the 25 pairs"),
        ({"modulus": 2}, "modulus"),
        ({"modulus": 10**6}, "Lower modulus"),
    ],
)
def test_a_mistake_writes_nothing(change, message, tmp_path):
    with pytest.raises(jaxbil.JaxbilError, match=message):
        jaxbil.run_experiment(TINY.replace(**change), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("purities", "waves"),
    [
        ([[0.1, 0.7, 0.5, 0.9], [0.1, 0.2, 0.7, 0.9]], "form waves between epochs 10 and 1,000"),
        ([[0.1, 0.7, 0.5, 0.9], [0.1, 0.7, 0.9, np.nan]], "form waves between epochs 100 and 1,000 (1 of 2 nets)"),
        ([[0.1, 0.2, 0.3, 0.5], [0.8, 0.7, 0.7, 0.7]], "never form waves"),
    ],
)
def test_waves_have_formed_once_they_stay_above_the_table_and_the_start(purities, waves):
    kept = pd.DataFrame({"member": np.repeat([0, 1], 4), "epoch": [0, 10, 100, 1000] * 2})
    record = types.SimpleNamespace(
        fourier=kept.assign(wave_purity=np.ravel(purities)), lookup=pd.DataFrame({"wave_purity": [0.6]})
    )
    nets = _with_waves(pd.DataFrame({"memorised_at": [4, 6], "generalised_at": np.nan}), record)
    assert _course(nets, 1) == f"With weight decay 1, the nets memorise at epoch 4 to 6, {waves}, and never generalise."


@pytest.mark.slow
@pytest.mark.browser
def test_a_run_grows_by_a_decay_that_diverges_and_exports(browser, tmp_path, trained_members):
    first = jaxbil.run_experiment(TINY, tmp_path / "run").table
    runs = jaxbil.run_experiment(TINY.replace(weight_decay=(0.0, 1e4)), tmp_path / "run")
    assert sum(trained_members) == 4 * TINY.epochs
    assert runs.table["diverged"].tolist() == [False, False, True, True]
    assert runs.table.iloc[:2].equals(first)
    page, _ = open_alone(browser, runs, tmp_path)
    assert "seed 1 with weight decay 10000" in page.inner_text("header .notice")
    assert table_rows(page.locator("#section-accuracy table"))[1]["Generalised at epoch"] == "diverged"
    x, y = split_pairs(TINY)["test"]
    assert np.mean(runs.model(seed=1, weight_decay=0.0)(x).argmax(1) == y) == pytest.approx(first["test_accuracy"][1])
    where = ["--where", "seed=1", "weight_decay=0"]
    assert main(["export", str(runs.path), str(tmp_path / "spectrum"), "--spectrum", *where]) == 0


@pytest.mark.slow
def test_the_quick_variant_groks_with_decay_alone(tmp_path):
    runs = jaxbil.run_experiment(jaxbil.load_config("grokking.py:quick"), tmp_path)
    without, decayed = (rows for _, rows in runs.table.groupby("weight_decay"))
    assert (runs.table["memorised_at"] < 60).all()
    assert without["test_accuracy"].max() < 0.2 < 0.9 < decayed["test_accuracy"].min()
    assert without["wave_purity"].max() < runs.tables["lookup"]["wave_purity"].item() < decayed["wave_purity"].min()
    assert without["seed_similarity"].max() < 0.4 < decayed["seed_similarity"].min()
    with_decay, without_decay = paragraphs(runs)[1].split(" Without weight decay")
    assert "form waves between epochs" in with_decay
    assert "never form waves, and never generalise" in without_decay
