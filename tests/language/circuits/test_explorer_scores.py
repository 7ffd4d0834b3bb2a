"""What the explorer makes of a record's scores: the view that leads, the nonlinear shares, and dense outputs."""

import dataclasses
import re

import numpy as np
import pytest
from helpers import FIXTURES, open_alone
from planted import WIDTH, saved_config
from playwright.sync_api import expect

import jaxbil
from jaxbil.language.circuits.columns import HELD_OUT_COLUMNS
from jaxbil.language.circuits.pages.explorer import explorer
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.report.drawing import Figure, signed_png
from jaxbil.report.html import write_report
from jaxbil.report.page import Page, Section, percent

pytestmark = [pytest.mark.browser, pytest.mark.slow]

NAN = np.nan
WEIGHTS, OWN = "From the weights alone (the papers' measure)", "In its own metric (uses the text)"


def stored(name):
    return jaxbil.load_runs(FIXTURES / "format-2" / "runs" / name).record(CircuitAnalysis)


def with_r(analysis, weights, own):
    """With these held-out scores for its first features, which count as scored."""
    r, halves = analysis.profiles.outputs.r.copy(), analysis.profiles.outputs.halves.copy()
    r[: len(own), HELD_OUT_COLUMNS.index("held_out_r_weights_2")] = weights
    r[: len(own), HELD_OUT_COLUMNS.index("held_out_r_own_2")] = own
    halves[: len(own)] = 20
    outputs = analysis.profiles.outputs._replace(r=r, halves=halves)
    return dataclasses.replace(analysis, profiles=dataclasses.replace(analysis.profiles, outputs=outputs))


@pytest.fixture
def show(browser, tmp_path):
    trouble = []

    def show(analysis):
        section = Section("Feature explorer", "", [explorer(analysis, 1000)])
        write_report(Page(title="", subtitle="", facts={}, sections=[section]), tmp_path / "page.html", tmp_path)
        page = context.new_page()
        page.on("pageerror", trouble.append)
        page.goto((tmp_path / "page.html").as_uri())
        expect(page.locator("#feature h3")).to_be_visible()
        return page

    with browser.new_context(offline=True) as context:
        yield show
    assert trouble == []


def leading_view(page, feature):
    page.goto(f"{page.url.partition('#')[0]}#out-{feature}")
    expect(page.locator("#feature h3")).to_have_text(f"Output feature {feature}")
    first = page.locator("fieldset label").first
    expect(first.locator("input")).to_be_checked()
    assert page.locator("h4:text('Spectrum') + .ends h5").first.inner_text() == first.inner_text().strip()
    return first.inner_text().strip()


def score_row(page, title):
    return page.locator("#feature tr", has_text=title).locator("td").all_inner_texts()[1:]


def test_each_feature_leads_with_the_view_of_higher_held_out_r(show):
    analysis = with_r(stored("circuits"), weights=[-0.08, 0.9, NAN, NAN], own=[0.72, 0.5, -0.1, NAN])
    page = show(analysis)
    assert leading_view(page, 0) == OWN
    assert "r = 0.72 in its own metric, against -0.08 from the weights alone" in page.inner_text("#best-view")
    assert "These eigenvectors use the text" in page.inner_text("#directions")
    assert f"λ = {analysis.profiles.outputs.own.values[0, 0]:+#.3g}" in page.inner_text("#directions")
    assert "nonlinear" not in page.text_content("#explorer").lower()

    assert leading_view(page, 1) == WEIGHTS
    assert f"λ = {analysis.values[1, 0]:+#.3g}" in page.inner_text("#directions")
    assert leading_view(page, 2) == OWN  # although the reader has just seen the other
    assert leading_view(page, 3) == WEIGHTS
    assert "Neither view has a score" in page.inner_text("#best-view")


def test_nonlinear_shares_choose_the_view_and_are_shown_and_sorted(show):
    analysis = with_r(stored("circuits"), weights=[0.1, 0.9, 0.1], own=[0.7, 0.5, 0.7])
    features = analysis.features.copy()
    features["nonlinear_share_weights_2"] = {0: 0.4, 1: -2.5}
    features["nonlinear_share_own_2"] = {0: 0.2, 1: -0.3, 3: 0.6}
    features["nonlinear_share_random_2"] = {0: 0.01, 1: -0.02}
    features["nonlinear_share_2"] = features[["nonlinear_share_weights_2", "nonlinear_share_own_2"]].max(axis=1)
    page = show(dataclasses.replace(analysis, features=features))

    assert leading_view(page, 0) == WEIGHTS
    assert "share of 40% from the weights alone, against 20% in its own metric" in page.inner_text("#best-view")
    assert leading_view(page, 1) == OWN
    assert score_row(page, "Rank 2, from the weights alone") == ["0.90", "-250%"]
    assert score_row(page, "Rank 2, in its own metric") == ["0.50", "-30%"]
    assert score_row(page, "Control") == ["", "-2%"]
    assert leading_view(page, 2) == OWN  # it has no shares, so r decides
    assert score_row(page, "Rank 2, in its own metric") == ["0.70", "n/a"]

    page.get_by_label("Sort by").select_option("nonlinear share, best view")
    values = page.locator("#features td.amount")
    expect(values.first).to_have_text("60%")
    assert values.all_inner_texts()[:4] == ["60%", "40%", "-30%", "n/a"]
    page.get_by_role("button", name="descending").click()
    expect(values.first).to_have_text("-30%")
    assert values.all_inner_texts()[:4] == ["-30%", "40%", "60%", "n/a"]


def test_a_direction_does_not_fire_and_has_no_inputs_without_an_sae(show):
    analysis = stored("tokens")
    page = show(analysis)
    strength = analysis.features["strength"][0]
    assert page.locator("#features .amount").all_inner_texts() == ["Strength", f"{strength:#.3g}"]
    assert not re.search("fires|firing|activation|papers", page.text_content("#explorer"), re.IGNORECASE)
    assert "From the fit's weights (fitted on text)" in page.inner_text("fieldset")
    assert page.locator("h4, button", has_text="Inputs").count() == 0
    assert "no input SAE" in page.inner_text("#feature")

    negative = page.locator(".context", has=page.locator("span", has_text="(-")).locator("mark").first
    red, _, blue = map(int, re.findall(r"\d+", negative.evaluate("mark => mark.style.background"))[:3])
    assert blue > red


def test_directions_with_an_input_sae_are_found_by_name_and_by_word(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "encoded", lambda figure, file_format: signed_png(np.zeros((1, 1))))
    rows = np.random.default_rng(0).standard_normal((17, WIDTH))
    np.savez(tmp_path / "directions.npz", **{f"<b>{number}th": row for number, row in enumerate(rows)})
    config = saved_config(tmp_path).replace(sae_out=None, directions=tmp_path / "directions.npz", ranks=2, ablations=0)
    run = jaxbil.run_experiment(config, tmp_path / "run")
    page, trouble = open_alone(browser, run, tmp_path)
    expect(page.locator("#feature h3")).to_have_text("Output <b>0th")
    assert page.locator("#feature h4", has_text="Inputs, by what").count() == 1
    assert page.locator("#feature h4", has_text=re.compile("Eigenvectors|highest|contexts")).count() == 0
    page.get_by_role("link", name="Its own section").click()
    expect(page.locator("#output-0")).to_be_in_viewport()

    search, first = page.get_by_label("Search"), page.locator("#features tbody tr").first
    search.fill("16th")
    search.press("Enter")
    expect(page.locator("#feature h3")).to_have_text("Output <b>16th")
    expect(first).to_contain_text("its name matches 16th")
    assert f"explain {percent(run.tables['features']['nonlinear_share_2'][16])} of" in page.inner_text("#finding")
    assert "averages over its highest 10% of tokens" in page.inner_text("#feature")

    search.fill("g")
    expect(first).to_contain_text(re.compile(r"<b>\d+th\s*highest on g"))
    page.locator("#feature a[href^='#in-']").first.click()
    expect(page.locator("#feature .label")).to_contain_text("Fires on")
    expect(page.locator("#features thead")).to_contain_text("Fires on")
    assert not trouble
