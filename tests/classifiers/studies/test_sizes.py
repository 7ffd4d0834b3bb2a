from types import SimpleNamespace

import numpy as np
import pytest
from flax import nnx
from helpers import reference_matrices

import jaxbil
from jaxbil import sweep
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.sizes import judge, measure
from jaxbil.study.claims import Protocol


def claims(run):
    return [claim["mean"] for claim in run.results["claims"]]


@pytest.mark.slow
def test_sizes(small, tmp_path):
    run = jaxbil.run_experiment(jaxbil.SizeConfig(**{**small, "width": (8, 4)}), tmp_path)
    tops = []
    for seed in (1, 2):
        model = run.model(width=8, seed=seed)
        vectors = jaxbil.decompose(model.interaction("embed")).vectors[:, 0]
        pictures = np.asarray(vectors) @ np.asarray(model.embed[...])
        tops.append(pictures / np.linalg.norm(pictures, axis=1, keepdims=True))
    assert claims(run)[0] == pytest.approx(np.abs(np.sum(tops[0] * tops[1], 1)).mean(), abs=1e-4)
    controls = np.abs(np.sum(tops[0] * np.roll(tops[1], 1, 0), 1))
    assert run.results["claims"][0]["control_mean"] == pytest.approx(controls.mean(), abs=1e-4)


def test_truncation_loses_what_float64_says_at_a_width_above_twenty(tmp_path):
    """Random weights have a flat spectrum, and the labels are their own answers, so truncation must cost accuracy."""
    model = jaxbil.BilinearMLP(64, 3, width=48, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((500, 64), np.float32)
    y = np.asarray(model(x)).argmax(1)
    trained = SimpleNamespace(
        members=[{"width": 48, "seed": 0}],
        diverged=lambda index: False,
        weights=lambda index: model.weights(),
        history=lambda index: {"accuracy": [1.0]},
    )
    with sweep.claim(tmp_path / "run", {}) as workspace:
        table, record = measure(trained, Split(x, y), workspace)
    claim = judge(table, record.similarity, Protocol(jaxbil.SizeConfig(width=48), jaxbil.SizeConfig()))[2]

    values, vectors = np.linalg.eigh(reference_matrices(model.interaction("embed")))
    terms = values[:, None] * (x @ np.asarray(model.embed[...], np.float64).T @ vectors) ** 2
    by_size = np.take_along_axis(terms, np.argsort(-np.abs(values))[:, None], -1)
    lost = [100 * np.mean(by_size[..., :kept].sum(-1).argmax(0) != y) for kept in (20, 2)]
    assert 2 < lost[0] < lost[1]
    assert [*claim.values, *claim.control_values] == pytest.approx(lost, abs=0.21)
