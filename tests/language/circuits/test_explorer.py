"""The feature explorer in a browser, offline and from file://."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, open_alone
from planted import FEATURE, GROUPS, HOSTILE, WIDTH, make_sae, saved_config
from playwright.sync_api import expect

import jaxbil
from jaxbil.cli import main
from jaxbil.language.circuits import claims
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.report import html

pytestmark = [pytest.mark.browser, pytest.mark.slow]

FEATURES = 300  # more than one pack holds
DEAD = 299


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    rows = np.random.default_rng(0).standard_normal((FEATURES, WIDTH)) / 8
    rows[FEATURE], rows[DEAD] = np.eye(WIDTH)[FEATURE], 0
    jaxbil.save_model(make_sae(rows, rows, "mlp-out", k=40), folder / "wide")
    return saved_config(folder).replace(sae_out=folder / "wide", ranks=16, leading=1, ablations=0, features=FEATURE)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    return jaxbil.run_experiment(config, tmp_path_factory.mktemp("run"))


@pytest.fixture
def page(browser, run, tmp_path):
    page, trouble = open_alone(browser, run, tmp_path)
    expect(page.locator("#feature h3")).to_be_visible()
    yield page
    assert trouble == []
    page.close()


def is_open(page, side, feature):
    expect(page.locator("#feature h3")).to_have_text(f"{'Output' if side == 'out' else 'Input'} feature {feature}")
    row = page.locator("#features [aria-current]")
    expect(row.locator("a")).to_have_text(str(feature))
    expect(row).to_be_in_viewport()
    return page.url.endswith(f"#{side}-{feature}")


def go(page, side, feature):
    page.goto(f"{page.url.partition('#')[0]}#{side}-{feature}")
    assert is_open(page, side, feature)


def rows_after(page, heading):
    """The cells of the first table after that heading."""
    rows = page.locator(f"xpath=//*[@id='feature']/*[starts-with(., '{heading}')]/following-sibling::table[1]/tbody/tr")
    return [row.split("\t") for row in rows.all_inner_texts()]


def test_the_page_leads_with_the_result_and_the_explorer(page, run):
    features = run.tables["features"].dropna(subset="held_out_r_own_2")
    assert page.title() == "Circuits in layer 0 of lm"
    assert f"in its own metric, reach {features['held_out_r_own_2'].mean():.2f}" in page.inner_text(".lead")
    assert {"Rank 2, from the weights alone", "Rank 2, in its own metric"} <= set(page.locator("td").all_inner_texts())
    assert page.locator("h2").first.inner_text() == "Feature explorer"
    assert page.locator("#claims").count() == 0
    assert page.inner_text("#feature h3") == f"Output feature {run.tables['features']['strength'].idxmax()}"


def test_the_claims_are_shown_only_for_the_studys_own_saes(browser, run, config, tmp_path, monkeypatch):
    monkeypatch.setitem(claims._PUBLISHED, config.sae_out, 50.0)
    assert main(["report", str(shutil.copytree(run.path, tmp_path / "run"))]) == 0
    page, _ = open_alone(browser, jaxbil.load_runs(tmp_path / "run"), tmp_path)
    assert page.inner_text(".tally").startswith("5 claims")


@pytest.mark.parametrize("feature", [*np.random.default_rng(0).choice(DEAD, 2).tolist(), 270])
def test_any_feature_is_explained_and_its_links_run_both_ways(page, run, feature):
    analysis = run.record(CircuitAnalysis)
    profile, row = analysis.profiles.outputs, pd.read_csv(run.path / "features.csv").iloc[feature]
    go(page, "out", feature)
    panel = page.inner_text("#feature")
    assert f"Fires on {row.fires_on}" in panel
    assert f"active on {row['count']} of {run.table['tokens'][0]} tokens" in panel
    assert page.locator("#feature svg").first.locator("rect").count() == 24
    assert {"Activation", "Rank", "Eigenvalue"} <= set(page.locator("#feature svg text").all_text_contents())
    raised = page.locator("h5:text('Raises') + p code").all_text_contents()
    assert raised == [analysis.profiles.spelling[token] for token in analysis.profiles.logits.tokens[feature, 0]]
    assert f"{analysis.contexts_out.values[feature].max():#.3g}" in panel

    weights = page.inner_text("#directions")
    assert "use no data" in weights
    assert f"λ = {analysis.values[feature, 0]:+#.3g}" in weights
    page.get_by_label("In its own metric (uses the text)").check()
    assert f"λ = {profile.own.values[feature, 0]:+#.3g}" in page.inner_text("#directions")
    assert "Nearest inputs" in page.inner_text("#directions")

    listed = rows_after(page, "Inputs, by")
    assert [int(cells[0].split()[0]) for cells in listed] == [
        one for one in profile.drivers.inputs[feature, :10] if one >= 0
    ]
    driver = profile.drivers.inputs[feature, 0]
    page.locator(f"#feature table a[href='#in-{driver}']").first.click()
    assert is_open(page, "in", driver)
    back = page.locator(f"#feature tr:has(a[href='#out-{feature}'])")
    assert back.locator("td").last.text_content() == listed[0][-1]

    page.go_back()
    assert is_open(page, "out", feature)
    page.reload()
    assert is_open(page, "out", feature)
    expect(page.get_by_label("In its own metric (uses the text)")).to_be_checked()


def test_the_planted_feature_is_a_product_and_keeps_the_studys_grid(page):
    go(page, "out", FEATURE)
    product = page.locator(".direction", has_text="as a product of two directions")
    nearest = {int(link.get_attribute("href")[4:]) for link in product.locator("a").all()}
    assert all(len(nearest & set(group)) >= 3 for group in GROUPS)
    columns = page.locator(".heat thead a").all_inner_texts()
    assert columns == page.locator(".heat tbody b").all_inner_texts()
    assert set(GROUPS[0] + GROUPS[1]) <= set(map(int, columns))
    assert re.match(r"-[\d.]+ lowers\s+raises \+[\d.]+", page.inner_text("#feature .key"))


def test_a_dead_feature_and_a_wrong_address_say_so(page):
    go(page, "out", DEAD)
    assert "Never active" in page.inner_text("#feature")
    assert "never active" in page.inner_text("#features [aria-current]")
    assert not re.search("NaN|undefined", page.inner_text("#explorer"))
    page.get_by_label("Search").fill("300")
    page.keyboard.press("Enter")
    expect(page.locator("#feature")).to_have_text("There is no output feature 300. They run from 0 to 299.")
    page.go_back()
    assert is_open(page, "out", DEAD)


def test_the_keyboard_opens_features_and_keeps_its_focus(page, run):
    search = page.get_by_label("Search")
    search.fill("123")
    search.press("Enter")
    assert is_open(page, "out", 123)
    expect(search).to_be_focused()

    search.fill("")
    page.get_by_label("Sort by").select_option("inputs' share, nearest 100%")
    shares = run.tables["features"]["held_out_covered_inputs"].dropna()
    nearest = shares.sort_values(key=lambda share: abs(1 - share)).head(10)
    assert nearest.iloc[0] < shares.max()
    expect(page.locator("#features tbody a").first).to_have_text(str(nearest.index[0]))
    assert page.locator("#features td.amount").all_inner_texts()[:10] == nearest.map("{:.0%}".format).tolist()
    page.get_by_label("Sort by").select_option("active tokens")
    by_count = run.tables["features"].sort_values("count", ascending=False, kind="stable")["feature"].tolist()
    links = page.locator("#features tbody a")
    expect(links).to_have_text(list(map(str, by_count[:15])))
    links.last.press("Enter")
    assert is_open(page, "out", by_count[14])
    page.keyboard.press("ArrowDown")
    assert is_open(page, "out", by_count[15])
    expect(links.first).to_be_focused()

    following = page.get_by_role("button", name="Next")
    following.press("Enter")
    expect(page.locator("#found")).to_have_text("31 to 45 of 300")
    expect(following).to_be_focused()
    page.locator("#feature a[href^='#in-']").first.press("Enter")
    expect(page.locator("#feature h3")).to_contain_text("Input feature")
    expect(page.locator("#feature h3")).to_be_focused()


def test_the_arrow_keys_step_from_the_search_box(page):
    search = page.get_by_label("Search")
    search.fill("no such word")
    expect(page.locator("#found")).to_contain_text("The search matches single tokens")
    search.fill("c")
    expect(page.locator("#features mark").first).to_be_visible()
    first, second = map(int, page.locator("#features tbody a").all_inner_texts()[:2])
    search.press("Enter")
    assert is_open(page, "out", first)
    search.press("ArrowDown")
    assert is_open(page, "out", second)
    expect(search).to_be_focused()


def test_back_returns_to_the_link_that_was_followed(page):
    go(page, "out", FEATURE)
    link = page.locator(".heat tbody a").last
    link.click()
    expect(page.locator("#feature h3")).to_contain_text("Input feature")
    page.go_back()
    expect(link).to_be_in_viewport()
    expect(page.locator("#feature h3")).not_to_be_in_viewport()


def test_exact_words_rank_first_and_text_stays_text(page, run):
    profiles = run.record(CircuitAnalysis).profiles
    fires_on = profiles.outputs.activity.fires_on
    [token] = [token for token, word in profiles.spelling.items() if word.strip() == "c"]
    page.get_by_label("Search").fill("c")  # the markup token holds a c too
    best = np.where(fires_on.tokens == token, fires_on.shares, 0).max(1)
    first = page.locator("#features tbody tr").first
    expect(first).to_contain_text(f"fires on c {best.max():.0%}")
    assert best[int(first.locator("a").inner_text())] == best.max()
    hits = []
    while len(hits) < int(page.inner_text("#found").split()[-1]):
        expect(page.locator("#found")).to_contain_text(f"{len(hits) + 1} to")
        hits += page.locator("#features mark").all_text_contents()
        page.get_by_role("button", name="Next").click()
    assert hits == sorted(hits, key=lambda word: word != "c")
    assert set(hits) == {"c", HOSTILE}

    page.get_by_label("Search").fill("<script>")
    page.keyboard.press("Enter")
    expect(page.locator("#feature .label")).to_contain_text(HOSTILE)
    assert page.evaluate("window.ran") is None


def test_a_narrow_window_shows_the_list_beside_the_feature(page):
    page.set_viewport_size({"width": 700, "height": 700})
    go(page, "out", FEATURE)
    page.locator(".heat tbody a").last.click()
    expect(page.locator("#feature h3")).to_contain_text("Input feature")
    expect(page.locator("#feature h3")).to_be_in_viewport()
    page.go_back()
    assert is_open(page, "out", FEATURE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 700


def test_a_large_explorer_loads_files_from_beside_the_page(browser, run, tmp_path, monkeypatch):
    folder = shutil.copytree(run.path, tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(html, "_MOST_INLINE_BYTES", 0)
        assert main(["report", str(folder)]) == 0
    page = browser.new_context(offline=True).new_page()
    page.goto(f"{(folder / 'report.html').as_uri()}#out-270")
    assert is_open(page, "out", 270)
    assert set(page.evaluate("Object.keys(window.packs)")) == {"out-1", "list-out", "passages"}

    alone, _ = open_alone(browser, jaxbil.load_runs(folder), tmp_path)
    expect(alone.locator("#feature")).to_contain_text("Keep the explorer folder beside this page")

    (folder / "explorer" / "notes.txt").write_text("mine")
    assert main(["report", str(folder)]) == 0
    assert [path.name for path in (folder / "explorer").iterdir()] == ["notes.txt"]


def test_a_run_of_format_1_opens_in_the_explorer(browser, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / "circuit-stages" / "finished", tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    page, trouble = open_alone(browser, jaxbil.load_runs(folder), tmp_path)
    assert "did not explore its features" in page.inner_text("body")
    for side in ("in", "out"):
        go(page, side, 9)
        assert page.locator("#feature mark").count()
    assert trouble == []


def test_a_notebook_shows_a_prompts_tokens_as_text(browser, config):
    models = jaxbil.load_transformer(config.model), 0, jaxbil.load_sae(config.sae_out), jaxbil.load_sae(config.sae_in)
    explained = jaxbil.Circuits(*models).explain(FEATURE, f"a {HOSTILE} b", pairs=2)
    page = browser.new_page()
    page.set_content(explained._repr_html_())
    cells = page.locator("tr:has(td)").nth(1).locator("td").all_inner_texts()
    row = explained.tokens.iloc[1]
    assert (cells[0].strip(), cells[3]) == (HOSTILE, f"{row.pair_1:+.3f}")
    assert page.evaluate("window.ran") is None
