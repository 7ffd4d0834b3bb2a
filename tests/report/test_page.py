import csv
import dataclasses
import re

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, open_alone, table_rows
from matplotlib.image import BboxImage

import jaxbil
from jaxbil import InputError, Regime, plots
from jaxbil.boolean.study.config import AXES
from jaxbil.boolean.study.page import opening
from jaxbil.language.quadratic import page as quadratic_page
from jaxbil.language.quadratic.errors import labelled_losses
from jaxbil.language.quadratic.study import QuadraticAnalysis

HOSTILE = ["<script>window.ran = 1</script>", "=1+1", r"$\bad{$ ../NA"]


@pytest.fixture(scope="module")
def odd_run(tiny_config, tmp_path_factory):
    regimes = dict(zip(HOSTILE, [Regime(), Regime(noise=0.1), Regime(learning_rate=1e12)], strict=True))
    return jaxbil.run_experiment(tiny_config.replace(regimes=regimes, seeds=1), tmp_path_factory.mktemp("odd"))


@pytest.mark.browser
def test_the_page_works_offline(browser, quick_run, tmp_path):
    page, trouble = open_alone(browser, quick_run, tmp_path)
    assert page.locator("h2").first.inner_text() == "Eigenvectors"
    assert page.locator("img").first.bounding_box()["y"] < page.viewport_size["height"] - 100
    assert page.locator("#claims, .verdict").count() == 0  # a sample of MNIST is not the paper's data
    accuracy = quick_run.table.query("regime == 'full'")["accuracy"].mean()
    assert "“full” (input noise 0.5, weight decay 1)" in page.inner_text(".lead")
    commonest = np.bincount(jaxbil.load_dataset("mnist_sample").test.y).max() / 2000
    assert re.findall(r"[\d.]+%", page.inner_text(".lead"))[:2] == [f"{accuracy:.1%}", f"{commonest:.1%}"]

    gallery, seen = page.locator(".chooser").first, set()
    for regime, label in [("full", "3"), ("full", "7"), ("none", "7")]:
        gallery.get_by_label("Regime").select_option(regime)
        gallery.get_by_label("Class").select_option(label)
        assert f"class {label}, regime {regime}," in gallery.locator("h3:visible").first.inner_text()
        seen.add(gallery.locator("img:visible").first.get_attribute("src"))
    assert len(seen) == 3
    assert "white at zero" in gallery.locator(".key:visible").first.inner_text()
    top = jaxbil.decompose(quick_run.model(regime="none", seed=42).interaction()).values[7].max()
    assert float(gallery.locator("figcaption:visible").first.inner_text()) == pytest.approx(float(top), rel=0.01)

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert trouble == []


@pytest.mark.slow
@pytest.mark.browser
def test_the_page_says_that_noise_makes_strokes_and_shows_the_regimes_together(browser, quick_run, tmp_path):
    page, trouble = open_alone(browser, quick_run, tmp_path)
    shares = quick_run.table.groupby("regime")["stroke_share"].mean()
    lead = page.locator(".lead").nth(1).inner_text()
    assert lead.startswith("Noise makes strokes: ")
    assert re.findall(r"\d+%", lead)[:2] == [f"{shares['full']:.0%}", f"{shares['wd']:.0%}"]
    counts = {row["Regime"]: row["Models with strokes"] for row in table_rows(page.locator("#section-strokes table"))}
    assert counts == {"none": "0 of 2", "noise": "2 of 2", "wd": "0 of 2", "full": "2 of 2"}

    gallery = page.locator(".chooser").first
    assert "of each regime" in gallery.locator("figcaption:visible").inner_text()
    gallery.get_by_label("Class").select_option("7")
    titles = gallery.locator("h3:visible").all_inner_texts()
    assert [re.search(r"class 7, regime (\w+)", title)[1] for title in titles] == list(counts)
    together = gallery.locator(".tiles:visible").nth(1).locator("img").first.get_attribute("src")
    gallery.get_by_label("Regime").select_option("noise")
    assert gallery.locator("img:visible").first.get_attribute("src") == together

    predictions = page.locator("#section-single-predictions")
    images = set()
    for regime in counts:
        predictions.get_by_label("Regime").select_option(regime)
        images.add(predictions.locator("figcaption:visible").last.inner_text().partition(";")[0])
    assert len(images) == 1
    assert trouble == []


@pytest.mark.slow
@pytest.mark.browser
def test_a_diverged_model_is_named_and_has_no_score_or_picture(browser, odd_run, tmp_path):
    page, _ = open_alone(browser, odd_run, tmp_path)
    assert f"left out of every figure: regime {HOSTILE[2]}," in page.inner_text("header .notice")
    *finished, diverged = table_rows(page.locator("#section-accuracy-against-effective-rank table"))
    assert (diverged["Regime"], diverged["Seeds"], diverged["Accuracy, %"]) == (HOSTILE[2], "0", "n/a")
    assert [row["Accuracy, %"] for row in finished] == [f"{100 * value:.2f}" for value in odd_run.table.accuracy[:2]]
    assert page.get_by_label("Regime").first.locator("option").all_inner_texts()[1:] == HOSTILE[1::-1]
    assert not re.search(r"\bnan\b", page.inner_text("body"))


@pytest.mark.browser
def test_users_text_stays_text_on_the_page(browser, odd_run, tmp_path):
    page, trouble = open_alone(browser, odd_run, tmp_path)
    assert page.evaluate("window.ran") is None
    assert all(name in page.inner_text("body") for name in HOSTILE)
    assert "Diverged" in page.locator("header .notice").inner_text()
    assert trouble == []


def test_users_text_stays_text_in_files(odd_run):
    with (odd_run.path / "runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["regime"] for row in rows] == [HOSTILE[0], "'=1+1", HOSTILE[2]]
    assert (rows[2]["diverged"], rows[2]["accuracy"]) == ("True", "")
    assert jaxbil.load_runs(odd_run.path).table.regime.tolist() == HOSTILE
    assert {path.suffix for path in (odd_run.path / "figures").iterdir()} == {".png"}


@pytest.mark.draws
def test_a_run_in_which_everything_diverged_still_reports(tiny_config, tmp_path):
    runs = jaxbil.run_experiment(tiny_config.replace(learning_rate=1e12, seeds=1), tmp_path)
    assert runs.table.diverged.all()
    assert "Try a lower learning rate" in (tmp_path / "report.html").read_text()


@pytest.mark.draws
def test_notebook_plots_show_the_runs_numbers(tiny_run):
    runs = jaxbil.load_runs(tiny_run.path)
    runs.table = runs.table.sort_values("seed", ascending=False).reset_index(drop=True)
    figure = plots.training_curves(runs)
    expected = sum(runs.history(regime="full", seed=seed).loss for seed in (1, 2)) / 2
    assert figure.axes[0].lines[1].get_ydata() == pytest.approx(expected.to_numpy())
    assert figure._repr_png_().startswith(b"\x89PNG")
    ranks = plots.accuracy_vs_rank(runs).axes[1].collections[0].get_offsets()[:, 0]
    assert sorted(ranks) == sorted(runs.table.query("regime == 'none'").effective_rank_input)


def test_eigenvectors_need_an_image_shape(tiny_run):
    spectrum = jaxbil.decompose(tiny_run.model(regime="full", seed=1).interaction())
    images = plots.eigenvectors(spectrum, image_shape=(4, 5), count=1).findobj(BboxImage)
    assert [image.get_array().shape for image in images] == [(4, 5, 3)] * 6
    with pytest.raises(InputError, match="image_shape"):
        plots.eigenvectors(spectrum)


def test_a_checkpoint_that_was_trained_on_a_table_reports_its_columns(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez(tmp_path / "signs.npz", x=x, y=x[:, 0] * x[:, 2] > 0)
    weights = {"embed.weight": np.eye(3), "blocks.0.weight": np.eye(3)[[0, 2]], "head.weight": [[-1], [1]]}
    jaxbil.save_model(jaxbil.BilinearMLP.from_weights(weights), tmp_path / "model")
    config = jaxbil.ClassifierConfig(checkpoint=tmp_path / "model", dataset=tmp_path / "signs.npz")
    page = (jaxbil.run_experiment(config, tmp_path / "run").path / "report.html").read_text()
    assert "The largest interaction is x0 \N{MULTIPLICATION SIGN} x2, at -1 for class “False”" in page


def test_a_quadratic_page_has_no_negative_divergence_and_counts_what_it_replaces():
    runs = jaxbil.load_runs(FIXTURES / "format-2" / "runs" / "quadratic")
    errors = runs.record(QuadraticAnalysis).held_out
    exact = errors.layers.assign(kl=-3e-8)
    assert "KL divergence of 0 nats" in quadratic_page._effect_on_predictions(exact)
    assert quadratic_page._by_layer(exact)["KL: quadratic"].item() == "0.0000"
    assert "The rows replace" not in quadratic_page._losses("", errors).text

    losses = labelled_losses(pd.DataFrame({"kl": [-3e-8] * 6, "loss": 1, "real_loss": 1}), [0, 1])
    section = quadratic_page._losses("", dataclasses.replace(errors, layers=pd.concat([exact] * 2), losses=losses))
    assert "The rows replace 1 and all 2 of the fitted MLPs" in section.text
    assert section.parts[0].rows["KL: quadratic"].tolist() == ["0.000"] * 2


def test_the_boolean_lead_sets_each_score_beside_its_baseline():
    settings = {**dict.fromkeys(AXES, 1), "family": "cnf_pairs", "positives": 0.3, "inputs": 11}
    codes = {"positive_aligned": 9, "positive_aligned_by_chance": 9, "negative_aligned_by_chance": 2}
    measures = {
        "hidden": [8, 16, 32],
        "diverged": [False, False, True],
        "accuracy": [0.8, 1, np.nan],
        "exact": [False, True, np.nan],
        "paired": [0.5, 0.5, np.nan],
        "negative_aligned": [4, 4, np.nan],  # the code of a CNF
    }
    assert opening(pd.DataFrame({**settings, **codes, **measures}), None) == [
        "The formula was recovered exactly from 1 of 2 nets. The rate runs from 0% (neurons 8) to 100% (neurons 16).",
        "Correlating the first layer's columns finds the partner of 50% of the variables; chance finds 10%.",
        "A clause's code is the neurons whose weights have its signs. "
        "Its mean size is 4.0; random signs would give 2.0.",
        "The test accuracy is 90.0%; the best constant answer gets 70.0%. "
        "The accuracy runs from 80.0% (neurons 8) to 100.0% (neurons 16).",
    ]
