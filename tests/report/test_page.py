import csv

import pytest
from helpers import open_alone

import jaxbil
from jaxbil import InputError, Regime, plots

HOSTILE = ["<script>window.ran = 1</script>", "=1+1", r"$\bad{$ ../NA"]


@pytest.fixture(scope="module")
def odd_run(tiny_config, tmp_path_factory):
    regimes = dict(zip(HOSTILE, [Regime(), Regime(noise=0.1), Regime(learning_rate=1e12)], strict=True))
    return jaxbil.run_experiment(tiny_config.replace(regimes=regimes, seeds=1), tmp_path_factory.mktemp("odd"))


@pytest.mark.browser
def test_the_page_works_offline(browser, quick_run, tmp_path):
    page, trouble = open_alone(browser, quick_run, tmp_path)
    assert page.locator("h2").first.inner_text() == "Claims"
    assert f"{quick_run.results['claims'][0]['mean']:.2f} ±" in page.locator("#claims tbody tr").first.inner_text()

    gallery, seen = page.locator(".chooser").first, set()
    for regime, label in [("full", "3"), ("full", "7"), ("none", "7")]:
        gallery.get_by_label("Regime").select_option(regime)
        gallery.get_by_label("Class").select_option(label)
        assert f"class {label}, regime {regime}," in gallery.locator("h3:visible").first.inner_text()
        seen.add(gallery.locator("img:visible").first.get_attribute("src"))
    assert len(seen) == 3
    top = jaxbil.decompose(quick_run.model(regime="none", seed=42).interaction()).values[7].max()
    assert float(gallery.locator("figcaption:visible").first.inner_text()) == pytest.approx(float(top), rel=0.01)

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert trouble == []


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
    assert len(plots.eigenvectors(spectrum, image_shape=(4, 5), count=1).axes) == 6
    with pytest.raises(InputError, match="image_shape"):
        plots.eigenvectors(spectrum)
