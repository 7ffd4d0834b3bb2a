"""Each image study, end to end, on small images whose bright row tells the class."""

import re
import string
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import open_alone, reference_matrices

import jaxbil
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.challenge_task import challenge_labels, make_task
from jaxbil.classifiers.studies.sizes_claims import judge as judge_sizes
from jaxbil.classifiers.studies.sizes_measure import measure as measure_sizes
from jaxbil.classifiers.studies.vision.columns import interaction_table
from jaxbil.study.claims import Protocol
from jaxbil.study.registry import _shipped

SMALL = {"seeds": (1, 2), "epochs": 8, "batch_size": 16, "learning_rate": 0.02, "width": 8}


@pytest.fixture(scope="module")
def small(tiny_config):
    return {**SMALL, "dataset": tiny_config.dataset}


def claims(run):
    return [claim["mean"] for claim in run.results["claims"]]


@pytest.mark.parametrize("path", sorted(_shipped().glob("*.py")), ids=lambda path: path.name)
def test_every_config_has_a_quick_variant_and_names_its_others(path):
    assert jaxbil.load_config(f"{path}:quick") != jaxbil.load_config(path)
    with pytest.raises(jaxbil.ConfigError, match="Choose from") as caught:
        jaxbil.load_config(f"{path}:nonsense")
    for variant in str(caught.value).split("Choose from: ")[1].rstrip(".").split(", "):
        jaxbil.load_config(f"{path}:{variant}")


@pytest.mark.draws
@pytest.mark.slow
def test_noise_on_colour_arrays(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(120) % 3
    x = (rng.random((120, 4, 4, 3)) + np.eye(3)[y][:, None, None]) / 2
    run = jaxbil.run_experiment(jaxbil.NoiseConfig(**SMALL, noise=(2.0, 0.0)), tmp_path, data=(x, y))
    ranks = run.table.pivot(index="seed", columns="noise", values="effective_rank_embed")
    assert claims(run)[0] == pytest.approx((ranks[2.0] / ranks[0.0]).mean())
    assert run.table.query("noise == 0")["accuracy"].min() == 1
    assert run.table.groupby("noise")["train_loss"].mean().diff().iloc[1] > 0.1
    assert "a fifth of each class was held out" in (tmp_path / "report.html").read_text()
    assert {claim["verdict"] for claim in run.results["claims"]} == {"not comparable"}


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


def test_truncation_loses_what_float64_says_at_a_width_above_twenty():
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
    table, record = measure_sizes(trained, Split(x, y), progress=False)
    claim = judge_sizes(table, record.similarity, Protocol(jaxbil.SizeConfig(width=48), jaxbil.SizeConfig()))[2]

    values, vectors = np.linalg.eigh(reference_matrices(model.interaction("embed")))
    terms = values[:, None] * (x @ np.asarray(model.embed[...], np.float64).T @ vectors) ** 2
    by_size = np.take_along_axis(terms, np.argsort(-np.abs(values))[:, None], -1)
    lost = [100 * np.mean(by_size[..., :kept].sum(-1).argmax(0) != y) for kept in (20, 2)]
    assert 2 < lost[0] < lost[1]
    assert [*claim.values, *claim.control_values] == pytest.approx(lost, abs=0.21)


@pytest.mark.slow
def test_the_challenge_task(small, tmp_path):
    assert challenge_labels(
        np.array([[1, 0, 0], [0, 1, 1], [1, 1, 0], [0, 0, 0]]), np.array([1, 0, 0]), 0.75
    ).tolist() == [1, 1, 0, 0]
    run = jaxbil.run_experiment(jaxbil.ChallengeConfig(**small, regimes="none,full", threshold=0.85), tmp_path)
    assert run.table["decomposition_error"].max() < 1e-5
    assert run.table.query("regime == 'none'").eval("accuracy > majority").all()
    assert run.model(regime="none", seed=1).interaction().linear is not None
    with pytest.raises(jaxbil.ConfigError, match="no class of"):
        jaxbil.run_experiment(jaxbil.ChallengeConfig(**small, target="cat"), tmp_path / "other")


@pytest.mark.parametrize("clamp", [True, False])
def test_the_challenge_clamps_its_noise_only_if_asked_to(clamp):
    train = Split(np.zeros((4, 9), np.float32), np.arange(4) % 2)
    task = make_task(jaxbil.ChallengeConfig(clamp=clamp, width=4, batch_size=4), train)
    weights = task.init(jax.random.key(0), {})
    darkening = -np.ones_like(train.x)
    clean, darkened = (task.loss(weights, (*train, darkening), {"noise": noise}) for noise in (0.0, 1.0))
    assert (clean == darkened) == clamp


@pytest.mark.slow
def test_masks_from_the_weights_send_images_to_the_target(small, tmp_path):
    effects = jaxbil.run_experiment(jaxbil.MaskConfig(**small, target=2, masks=1), tmp_path).tables["effects"]
    assert effects.query("strength == 0")["accuracy"].min() == 1
    sent = effects.query("strength == 5 and method == 'study'").groupby("mask")["to_target"].mean()
    assert sent["weights"] > max(0.9, sent["random"] + 0.3)


@pytest.mark.slow
def test_transfer_to_letters_that_are_the_digits_own_shapes(tmp_path):
    rng = np.random.default_rng(0)
    shapes = dict(
        zip(
            string.digits + string.ascii_uppercase,
            np.pad(rng.random((36, 6, 6)) < 0.4, ((0, 0), (1, 1), (1, 1))),
            strict=True,
        )
    )
    shapes.update({letter: shapes[digit] for digit, letter in ("0O", "1I", "2Z", "5S")})
    for name, classes in (("digits", string.digits), ("letters", string.ascii_uppercase)):
        y = np.array(list(classes) * 10)
        np.savez(tmp_path / name, x=np.stack([shapes[label] for label in y]) * rng.uniform(0.8, 1, (len(y), 8, 8)), y=y)
    paths = dict.fromkeys(("dataset", "digits", "usps"), tmp_path / "digits.npz")
    config = jaxbil.TransferConfig(
        **{**SMALL, "seeds": 1, "width": 24, "epochs": 60}, **paths, letters=tmp_path / "letters.npz", noise=0.1
    )
    run = jaxbil.run_experiment(config, tmp_path / "run")
    assert run.table.query("source == 'main'")[["on_usps", "O_as_0", "S_as_5"]].min().tolist() == [1, 1, 1]
    exact = run.tables["tests"].set_index("measure").loc["exact"]
    assert (exact["similar"] > exact["dissimilar"] + 0.3, exact["p_permutation"] < 0.01) == (True, True)
    forms = [run.model(source=source, regime="full").interaction() for source in ("main", "letters")]
    np.testing.assert_allclose(run.analysis["exact_letters"][0], jaxbil.similarity(*forms), atol=1e-5)


@pytest.mark.slow
def test_penalties_prune_and_validation_chooses(small, tmp_path):
    settings = {**small, "seeds": 1, "epochs": 40}
    config = jaxbil.CPConfig(
        **settings, variants="lambda,gated", ranks=12, penalty=(0.0, 0.03), full_batch=False, dense=1.0, validation=0.2
    )
    run = jaxbil.run_experiment(config, tmp_path)
    active = run.table.pivot(index="variant", columns="penalty", values="active_factors").drop("dense")
    assert (active[0.03] <= 6).all()
    assert (active[0.0] >= 10).all()
    assert run.table["accuracy"].min() > 0.9
    assert np.count_nonzero(run.model(variant="gated", penalty=0.03).scales()) == active.loc["gated", 0.03]
    assert run.table.loc[run.table["chosen"], "validation_accuracy"].tolist() == [
        run.table["validation_accuracy"][1:].max()
    ]
    assert run.results["steps"] == 3 * 40 * (78 // 16)  # the held-out rows are not trained on


def test_the_published_cp_protocol_takes_one_step_an_epoch(small, tmp_path):
    run = jaxbil.run_experiment(jaxbil.CPConfig(**small).replace(variants="fixed", ranks=4, dense=()), tmp_path)
    assert run.results["steps"] == 8


@pytest.mark.browser
@pytest.mark.slow
def test_a_table_reports_which_features_interact(browser, tmp_path):
    names = ["dose", "<b>age</b>", "=noise", "$w$"]
    table = pd.DataFrame(np.random.default_rng(0).normal(50, 10, (600, 4)), columns=names)
    table["label"] = np.where((table["dose"] - 50) * (table[names[1]] - 50) > 0, "ill", "well")
    table.to_csv(tmp_path / "table.csv", sep=";", decimal=",")
    run = jaxbil.run_experiment(
        jaxbil.VisionConfig(**SMALL, dataset=tmp_path / "table.csv", regimes="wd"), tmp_path / "run"
    )
    top, second = (row for _, row in run.tables["interactions"].query("`class` == 'ill'").head(2).iterrows())
    assert (top["first"], top["second"]) == tuple(names[:2])
    assert top["value"] > 5 * abs(second["value"])
    page, trouble = open_alone(browser, run, tmp_path)
    header = page.inner_text("header")
    assert page.inner_text("h1") == "Bilinear classifiers on table.csv"
    assert f"The largest interaction is dose \N{MULTIPLICATION SIGN} {names[1]}" in header
    assert page.locator("h2").first.inner_text() == "Which columns interact"
    assert not re.search("feature|pixel|image|not comparable", page.inner_text("body"))

    x, y = jaxbil.load_dataset(tmp_path / "table.csv").test
    forms = [run.model(seed=seed).interaction() for seed in SMALL["seeds"]]
    linear = np.mean([np.argmax(x @ np.asarray(form.linear).T + form.constant, 1) == y for form in forms])
    assert f"The linear part alone gets {linear:.1%}" in header
    assert linear < 0.7 < 0.9 < run.table["accuracy"].min()
    assert trouble == []


@pytest.mark.slow
def test_the_categories_of_one_column_do_not_interact(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"port": rng.choice(list("CQSS"), 200), "age": rng.normal(size=200)})
    table["child"] = rng.random(200) < 0.3
    data = jaxbil.load_dataset((table, ((table["port"] == "C") == (table["age"] > 0)).to_numpy()))
    run = jaxbil.run_experiment(jaxbil.VisionConfig(**{**SMALL, "seeds": 1}, regimes="wd"), tmp_path, data=data)
    terms = run.tables["interactions"].query("`class` == @data.classes[0]")
    assert not (terms["first"].str.startswith("port") & terms["second"].str.startswith("port")).any()
    assert terms.query("first == second")["first"].tolist() == ["age"]  # the square of 0 or 1 is linear

    # The terms that remain still add up to the logit, but for a constant.
    z = pd.DataFrame(data.test.x, columns=data.features).assign(**{"": 1.0})
    total = sum(term.value * z[term.first] * z[term.second] for term in terms.itertuples())
    logits = np.asarray(run.model()(data.test.x))
    assert np.ptp(logits[:, 0] - logits.mean(1) - total) < 1e-3 < np.ptp(total)

    # The linear part is the listed linear terms, with that constant.
    products = sum(term.value * z[term.first] * z[term.second] for term in terms.itertuples() if term.second)
    says_second_class = logits[:, 0] - logits.mean(1) - products < 0
    assert run.table["accuracy_linear"].item() == np.mean(says_second_class == data.test.y)


def test_terms_that_cancel_between_categories_are_not_listed():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=200), "dose": rng.normal(size=200)})
    table["port"] = rng.choice(list("CQSS"), 200)
    data = jaxbil.load_dataset((table, (table["age"] > 0).to_numpy()))
    age, dose = np.eye(5)[:2]
    always_zero = np.r_[0, 0, data.standardisation[1][2:]]
    assert np.abs(data.train.x @ always_zero).max() < 1e-5

    form = jaxbil.Interaction(np.array([age, age]), np.array([dose, always_zero]), np.array([[1, 50], [-1, -50]]))
    model = SimpleNamespace(interaction=lambda: form)
    terms = interaction_table(pd.Series(["wd"]), {0: model}, data).query("`class` == @data.classes[0]")
    assert terms.iloc[0][["first", "second", "value"]].tolist() == ["age", "dose", pytest.approx(1)]
    assert terms["value"].iloc[1:].abs().max() < 1e-4
