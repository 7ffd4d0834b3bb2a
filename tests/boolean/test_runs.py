import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

import jaxbil
from jaxbil import Formula
from jaxbil.boolean.study import study, task
from jaxbil.boolean.study.measure import BooleanRecord, measure
from jaxbil.boolean.study.net_section import _evidence_parts, _formula_parts
from jaxbil.boolean.study.problems import Problem
from jaxbil.boolean.study.task import shallow_logits
from jaxbil.boolean.study.topics import TOPICS
from jaxbil.cli import main

SMALL = {"seeds": (0, 1), "examples": 4096, "epochs": 30, "learning_rate": 0.01, "batch_size": 64}


def test_a_users_formula_comes_back(tmp_path):
    text = "(x0 & x3) | (x1 & ~x2)"
    assert main(["train", "--config", "boolean.py:quick", f"--config.formula={text}", "--out", str(tmp_path)]) == 0
    table, model = pd.read_csv(tmp_path / "runs.csv"), jaxbil.load_runs(tmp_path).model(seed=1)
    assert table[["seed", "accuracy", "recovered"]].to_numpy().tolist() == [[0, 1, text], [1, 1, text]]
    assert table["epochs"].max() < 30
    assert jaxbil.recover_formula(model) == Formula.parse(text)
    assert table["recovered_from_weights"].tolist() == [text, text]
    page = (tmp_path / "report.html").read_text()
    assert "Neurons that fire for it" in page
    assert "unexplained:" not in page

    runs = jaxbil.load_runs(tmp_path)
    mean = float(np.mean(runs.model(seed=0)([[1, x1, x2, 1] for x1 in (0, 1) for x2 in (0, 1)])))
    net, _ = BooleanRecord.of(runs).inspected
    assert float(_evidence_parts(net)[-1].rows["Mean logit there"][0]) == pytest.approx(mean, abs=0.051)
    estimated = dataclasses.replace(net, support=net.support.rename(columns=lambda name: name.removeprefix("mean_")))
    assert not any("logit" in heading for heading in _evidence_parts(estimated)[-1].rows)


@pytest.mark.slow
def test_a_wide_clause_that_training_spread_over_many_neurons_is_read_from_the_weights(tmp_path):
    config = jaxbil.load_config("boolean.py:quick", formula="x0 & x1 & x2 & x3 & x4 | x5 & x6", seeds=0)
    assert jaxbil.run_experiment(config, tmp_path).table["exact_from_weights"].all()


def test_the_page_says_what_a_recovered_formula_leaves_unexplained():
    config = jaxbil.BooleanConfig(formula="x0 & x1", inputs=7, seeds=0).resolved()
    (member,) = study.members_of(config)
    majority = jaxbil.BooleanNet.from_weights(np.ones((1, 7)), [-4], [2], [-1])
    row = pd.Series(member | measure(majority, Problem.of(config, member), member, recover=True))
    assert "#" not in row["recovered_from_codes"]
    *_, from_codes = _formula_parts(row)
    assert "Part of the net is unexplained: it differs from the formula" in from_codes.text


@pytest.mark.slow
def test_trained_nets_of_each_family_and_of_the_papers_sampler_are_recovered(tmp_path):
    for name, settings in (
        ("general", {"family": "signed,cnf"}),
        ("paper", {"sampler": "paper", "embedding": "hadamard"}),
    ):
        run = jaxbil.run_experiment(
            jaxbil.BooleanConfig(**{**SMALL, "examples": 8192}, clauses=4, **settings), tmp_path / name
        )
        assert run.table[["exact", "exact_from_weights"]].all(axis=None)
        assert run.table["formula"].is_unique
    assert (run.table["positive_4P"] > 2 * run.table["positive_4P_by_chance"]).all()
    np.testing.assert_allclose(np.abs(run.model(seed=0).weights()["embedding"]), 32**-0.5)


@pytest.mark.parametrize(
    ("topic", "settings", "check"),
    [
        ("bilinear", {}, "exact"),
        ("emergence", {"epochs": 4}, "epochs == 4"),
        ("outputs", {"outputs": 2, "clauses": 2}, "accuracy > 0.95"),
        ("consecutive", {"inputs": 40, "hidden": 32}, "net_false_positives + net_false_negatives < 0.05"),
        ("cascade", {"clauses": 4}, "variables_grouped > features_by_chance"),
    ],
)
@pytest.mark.draws
@pytest.mark.slow
def test_topics(topic, settings, check, tmp_path):
    run = jaxbil.run_experiment(jaxbil.load_config(f"boolean.py:{topic}", **{**SMALL, **settings}), tmp_path)
    assert run.table.eval(check).all()
    if topic == "emergence":
        course = run.tables["emergence"].query("seed == 1").set_index("epoch")
        assert course.loc[4.0, "positive_4P"] == run.table["positive_4P"][1] > course.loc[0.0, "positive_4P"]
        assert course.loc[4.0, "error"] == pytest.approx(1 - run.table["accuracy"][1])


def test_every_claim_and_figure_names_what_is_measured():
    rng = np.random.default_rng(0)
    for name, topic in TOPICS.items():
        config = jaxbil.BooleanConfig.of_topic(name).replace(seeds=0, examples=2000, outputs=1)
        if config.model != ("relu",) or name == "recovery":
            continue
        member = study.members_of(config)[0]
        w1 = rng.normal(size=(4, member["inputs"]))
        net = jaxbil.BooleanNet.from_weights(w1, np.zeros(4), [1, 1, -1, -1])
        measures = measure(net, Problem.of(config, member), {**member, "embedding": "hadamard"}, recover=False)
        row = pd.DataFrame([{**member, **measures}])
        row = row.map(lambda value: value.item() if isinstance(value, np.ndarray) else value)
        row = row.assign(diverged=False, train_error=0, epoch=0, error=0, exact=False)
        assert {*topic.columns, *(column for plot in topic.plots for column in (plot.x, *plot.columns))} <= set(row)
        for check in topic.checks:
            assert len(row.eval(check.value)) == len(row.eval(check.where or "seed")) == 1
            assert len(pd.DataFrame([member]).eval(check.nets or "seed")) == 1


def test_the_initial_scale_and_the_weight_decay_reach_the_weights():
    def made(**settings):
        config = jaxbil.BooleanConfig(**settings).resolved()
        return task.make_task(config, "relu", inputs=16, hidden=8, outputs=1, embedding="hadamard", examples=640)

    usual = made().init(jax.random.key(0), {})
    small = made(initial_scale=0.25).init(jax.random.key(0), {})
    for name in ("w1", "b1", "w2"):
        np.testing.assert_allclose(small[name], usual[name] / 4, rtol=1e-5)

    optimizer = made(weight_decay=0.1, learning_rate=0.01).optimizer({})
    steps, _ = optimizer.update(jax.tree.map(np.zeros_like, usual), optimizer.init(usual), usual)
    np.testing.assert_allclose(steps["w1"], -0.01 * np.sign(usual["w1"]), rtol=0.01)
    assert not steps["embedding"].any()


def test_the_short_gradient_matches_float64():
    rng = np.random.default_rng(0)
    w1, b1, w2, x, errors = (rng.normal(size=shape) for shape in ((5, 4), 5, 5, (4, 9), 9))
    logits, backward = jax.vjp(lambda *weights: shallow_logits(*weights, np.float32(x)), *map(np.float32, (w1, b1, w2)))
    h = np.maximum(w1 @ x + b1[:, None], 0)
    before = np.outer(w2, errors) * (h > 0)
    for found, expected in zip(
        (logits, *backward(np.float32(errors))), (w2 @ h, before @ x.T, before.sum(1), h @ errors), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("examples", [1, 64, 20_000, 3_000_001])
def test_the_cheap_shuffle_is_a_permutation(examples):
    assert (np.sort(task._strided(jax.random.key(1), examples)) == np.arange(examples)).all()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("formula=x0 & (x1", "column 9"),
        ("formula=x0 | ~x0", "always true"),
        ("batch_size=99999", "batch_size is 99999"),
        ("clauses=30000", "at most 4,096"),
    ],
)
def test_mistakes_exit_with_2(flag, message, tmp_path, capsys):
    assert main(["train", "--config", "boolean.py:quick", f"--config.{flag}", "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
