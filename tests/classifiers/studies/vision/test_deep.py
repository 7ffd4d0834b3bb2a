import re

import jax
import numpy as np
import pandas as pd
import pytest
import tree_reference as reference
from foreign_classifier import Net, saved
from helpers import open_alone, write_images
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import ConfigError, InputError, plots, sweep
from jaxbil.classifiers.studies.config import members
from jaxbil.classifiers.studies.vision.deep import DeepRecord, deep_task
from jaxbil.classifiers.studies.vision.study import make_page
from jaxbil.cli import main
from jaxbil.report.html import write_report

pytestmark = pytest.mark.slow

MLP = {
    "embed": "embed",
    "left": "blocks.{}.mlp.L",
    "right": "blocks.{}.mlp.R",
    "down": "blocks.{}.mlp.D",
    "head": "head",
}


def float64_logits(weights, x):
    h = x @ reference.wide(weights["embed.weight"]).T
    for name in sorted(name for name in weights if name.startswith("blocks.")):
        left, right = np.split(h @ reference.wide(weights[name]).T, 2, axis=1)
        h = h + left * right
    return h @ reference.wide(weights["head.weight"]).T


def numbers(text):
    return [float(number) for number in re.findall(r"[+-]\d[\d.]*(?:e-\d+)?", text.replace(". ", " ").rstrip("."))]


def test_a_deep_net_starts_linear_whatever_the_inputs_scale(tiny_config):
    data = jaxbil.load_dataset(tiny_config.dataset)
    weights = deep_task(tiny_config, data, 4, noisy=False, bias=True).init(jax.random.key(0), {})
    x = 1000 * data.test.x
    logits = jaxbil.BilinearMLP.from_weights(weights, residual=True)(x)
    assert_allclose(logits, x @ (weights["head.weight"] @ weights["embed.weight"]).T, atol=1e-2)


@pytest.mark.parametrize("layers", [2, 4])
def test_deep_nets_train_stably_and_beat_linear_regression(layers):
    config = jaxbil.load_config("vision.py:quick", regimes=["none", "full"], seeds=1, width=32, epochs=10)
    data = jaxbil.load_dataset(config.dataset)
    task = deep_task(config, data, layers, noisy=True)
    trained = sweep.train(task, members(config, config.regimes), (data.train, data.test), progress=False)
    x, y = data.train
    ridge = np.linalg.solve(x.T @ x + 10 * np.eye(x.shape[1]), x.T @ np.eye(10)[y])
    linear = np.mean((data.test.x @ ridge).argmax(1) == data.test.y)
    assert min(trained.history(index)["accuracy"][-1] for index in range(2)) > linear + 0.05 > 0.8


def test_the_table_matches_float64_from_the_stored_weights(deep_run, tiny_config):
    x, y = jaxbil.load_dataset(tiny_config.dataset).test
    row = pd.read_csv(deep_run.path / "runs.csv").iloc[2]
    where = {"regime": row["regime"], "seed": row["seed"]}
    expected = float64_logits(deep_run.weights(**where), x)
    chain = deep_run.model(**where).chain()
    assert_allclose(chain(x), expected, atol=1e-4 * np.abs(expected).max())
    assert row["accuracy"] == np.mean(expected.argmax(1) == y) > 0.9

    narrow = chain.truncate(2, covariance=1)  # 30% of 8, rounded down
    assert row["narrowed_bond_spectra"] == pytest.approx(np.mean(np.argmax(narrow(x), 1) == y))
    assert row["narrowed_error_bound"] == pytest.approx(narrow.error_bound)
    assert row["model_similarity"] > row["model_similarity_control"]
    record = deep_run.record(DeepRecord)
    assert_allclose(
        record.spectra[2], jaxbil.bond_spectra(chain, constant=False, covariance=1), atol=1e-9 * record.spectra[2].max()
    )
    assert record.tree_sizes[2, :3].tolist() == [1, 8, 27]
    assert record.tree_accuracy[2, -1] == row["accuracy"]  # at this width, the largest tree is the whole net


def test_kept_weights_give_the_spectra_over_training(deep_run):
    stored = deep_run.record(DeepRecord).over_training
    assert stored.models["epoch"].unique().tolist() == [0, 2, 6]
    weights = {name: copies[1] for name, copies in deep_run.kept(regime="none", seed=1).items()}
    weights["head.weight"] = weights["head.weight"] - weights["head.weight"].mean(0)
    spectra = jaxbil.bond_spectra(jaxbil.BilinearMLP.from_weights(weights, residual=True), constant=False, covariance=1)
    assert_allclose(stored.bonds.query("member == 0 and epoch == 2")["eigenvalue_1"], np.max(spectra, 1), rtol=1e-5)
    pd.testing.assert_frame_equal(jaxbil.spectra_over_training(deep_run, progress=False).bonds, stored.bonds)
    assert "Spectra over training" in (deep_run.path / "report.html").read_text()


def test_an_exported_deep_model_keeps_its_residual_connection(deep_run, tiny_config, tmp_path, capsys):
    x = jaxbil.load_dataset(tiny_config.dataset).test.x
    command = ["export", str(deep_run.path), str(tmp_path / "net.safetensors"), "--where", "regime=full", "seed=1"]
    assert main([*command, "--spectrum"]) == 2
    assert "model.chain()" in capsys.readouterr().err
    assert main(command) == 0
    assert_allclose(jaxbil.load_classifier(tmp_path / "net.safetensors")(x), deep_run.model(regime="full", seed=1)(x))


@pytest.mark.browser
def test_the_tree_can_be_walked_and_its_numbers_add_up(browser, deep_run, tiny_config, tmp_path):
    page, trouble = open_alone(browser, deep_run, tmp_path)
    page.wait_for_selector("#levels canvas")
    levels = page.locator("#levels .level")
    assert [text[:7] for text in levels.locator("h3").all_inner_texts()] == ["Layer 3", "Layer 2", "Layer 1"]

    page.select_option("#tree-model", index=1)
    page.select_option("#tree-example", index=2)
    x = jaxbil.load_dataset(tiny_config.dataset).test.x[1]
    tree = jaxbil.class_tree(deep_run.model(regime="none", seed=1).chain(), 5, covariance=1)
    explained = tree.explain(x)
    output, *path = explained.path(int(explained.logits.argmax()))
    page.wait_for_function(f"document.getElementById('tree-class').selectedIndex === {output}")
    assert levels.nth(0).locator("button").nth(path[0]).get_attribute("aria-pressed") == "true"
    assert numbers(levels.nth(0).locator("p").inner_text())[0] == pytest.approx(explained.logits[output], rel=0.01)

    levels.nth(0).locator("button").nth(2).click()
    levels.nth(1).locator("button").nth(1).click()
    assert "eigenvector 1 above" in levels.nth(2).locator("h3").inner_text()
    terms = [numbers(text)[0] for text in levels.nth(2).locator(".term").all_inner_texts()]
    expected = explained.terms[2][output, 2, 1]
    assert_allclose(terms, expected, rtol=0.05, atol=1e-4 * np.abs(expected).max())
    value, shown, rest = numbers(levels.nth(2).locator("p").inner_text())
    assert shown + rest == pytest.approx(value, abs=0.01 * max(abs(shown), abs(rest)))
    assert trouble == []


@pytest.mark.browser
def test_the_lead_scores_the_tree_that_is_shown(browser, deep_run, tiny_config, tmp_path):
    page, _ = open_alone(browser, deep_run, tmp_path)
    page.wait_for_selector("#levels canvas")
    leaves = np.prod([level.locator(".node").count() for level in page.locator("#levels .level").all()])
    x, y = jaxbil.load_dataset(tiny_config.dataset).test
    tree = jaxbil.class_tree(deep_run.model(regime="full", seed=1).chain(), 5, covariance=1)
    assert leaves == tree.size < deep_run.record(DeepRecord).tree_sizes.max()
    score = (
        f"“full, seed 1” has {leaves} pictures for each class. By itself it gets {np.mean(tree(x).argmax(1) == y):.1%}"
    )
    assert score in page.locator(".lead").last.inner_text()


@pytest.mark.browser
def test_another_model_opens_at_the_same_image_class_and_nodes(browser, tiny_config, tmp_path):
    rng = np.random.default_rng(0)
    data = (rng.random((200, 4, 5)), rng.integers(0, 3, 200))  # on which each model makes mistakes of its own
    runs = jaxbil.run_experiment(tiny_config.replace(layers=2, seeds=1), tmp_path / "run", data=data)
    page, trouble = open_alone(browser, runs, tmp_path)
    page.wait_for_selector("#levels canvas")

    def place():
        pressed = [button.get_attribute("aria-pressed") for button in page.locator("#levels button").all()]
        image = re.search(r"test image \d+", page.inner_text("#levels .example"))[0]
        return image, page.input_value("#tree-class"), pressed.index("true")

    for example in (4, 5, 6):  # the mistakes
        page.select_option("#tree-example", index=example)
        page.select_option("#tree-class", index=example % 3)
        page.locator("#levels button").nth(example - 1).click()
        before = place()
        for regime in ("none", "full"):
            page.select_option("#tree-model", label=f"{regime}, seed 1")
            page.locator("#levels").get_by_text(f"The tree shown for “{regime}").wait_for()
            assert place() == before
    assert trouble == []


@pytest.mark.browser
def test_a_stored_run_whose_models_explain_other_images_shows_none_in_their_place(browser, deep_run, tmp_path):
    runs = jaxbil.load_runs(deep_run.path)
    wanted = runs.analysis["trees_index"][1, -1]
    runs.analysis["trees_index"][0, -1] = 29
    write_report(make_page(runs), tmp_path / "report.html", tmp_path / "figures")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    page.select_option("#tree-example", index=6)
    page.select_option("#tree-model", index=1)
    assert page.inner_text("#levels .notice") == f"This run did not explain test image {wanted} for this model."
    page.select_option("#tree-model", index=0)
    page.get_by_text(f"The net gives test image {wanted} the class").wait_for()


@pytest.mark.parametrize("biased", [(), ("embed", "left", "right", "down", "head")])
def test_report_takes_someone_elses_deep_checkpoint(biased, tmp_path, capsys):
    write_images(tmp_path / "images")
    x, y = jaxbil.load_dataset(tmp_path / "images").test
    net = Net(MLP, layers=2, biased=biased)
    arguments = ["report", saved(net.state, tmp_path), "--dataset", tmp_path / "images", "--out", tmp_path / "run"]
    assert main(list(map(str, arguments))) == 0
    assert "Per-layer SVD" in capsys.readouterr().out
    runs = jaxbil.load_runs(tmp_path / "run")
    accuracy = np.mean(net(x).argmax(1) == y)
    record = runs.record(DeepRecord)
    assert runs.table["accuracy"][0] == record.tree_accuracy[0, -1] == record.narrowing.layer_svd[0, -1] == accuracy
    assert ("linear part alone" in (runs.path / "report.html").read_text()) == bool(biased)


@pytest.mark.browser
def test_the_tree_of_a_table_lists_its_columns_as_text(browser, tiny_config, tmp_path):
    x = np.random.default_rng(0).standard_normal((300, 3))
    table = pd.DataFrame(x, columns=["<b>a</b>", "b", "c"]).assign(label=np.where(x.prod(1) > 0, "</script>", "no"))
    table.to_csv(tmp_path / "table.csv", index=False)
    config = tiny_config.replace(dataset=tmp_path / "table.csv", layers=2, regimes=["none"], seeds=1, epochs=30)
    runs = jaxbil.run_experiment(config, tmp_path / "run")
    assert runs.table["accuracy"][0] > 0.8  # a product of three, which no single layer can learn
    page, trouble = open_alone(browser, runs, tmp_path)
    page.wait_for_selector("#levels .node")
    assert "<b>a</b>" in page.locator("#levels .level").last.inner_text()
    assert "</script>" in page.locator("#tree-class").inner_text()
    assert trouble == []


def test_a_diverged_regime_is_left_out_and_so_is_a_whole_diverged_run(tiny_config, tmp_path):
    wild = {"wild": jaxbil.Regime(learning_rate=1e6)}
    config = tiny_config.replace(layers=3, seeds=1, regimes=wild, keep=(0,))
    assert jaxbil.run_experiment(config, tmp_path / "run").table["diverged"].all()
    runs = jaxbil.run_experiment(config.replace(regimes={**wild, "tame": jaxbil.Regime()}), tmp_path / "run")
    assert runs.table["narrowed_bond_spectra"].notna().tolist() == [False, True]
    assert "Diverged, and left out" in (runs.path / "report.html").read_text()


def test_what_needs_one_layer_says_so(deep_run, tiny_config, tmp_path):
    with pytest.raises(InputError, match="with one layer"):
        plots.spectra(deep_run)
    with pytest.raises(ConfigError, match="'layers'.*Use vision.py"):
        jaxbil.ChallengeConfig(layers=2)
    with pytest.raises(ConfigError, match="keep lists epoch 7, but epochs is 6"):
        jaxbil.run_experiment(tiny_config.replace(keep=(0, 7)), tmp_path / "run")
    assert not (tmp_path / "run").exists()
