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
from jaxbil.language.circuits.tally import BEFORE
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


@pytest.fixture(scope="module")
def split_run(run, tmp_path_factory):
    """The folder of a copy whose data lies beside the page, as that of a large run does."""
    folder = shutil.copytree(run.path, tmp_path_factory.mktemp("split") / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(html, "_MOST_INLINE_BYTES", 0)
        assert main(["report", str(folder)]) == 0
    return folder


@pytest.fixture(params=["one file", "files beside it"])
def either_page(request, browser):
    if request.param == "one file":
        yield request.getfixturevalue("page")
        return
    with browser.new_context(offline=True) as context:
        page, trouble = context.new_page(), []
        page.on("pageerror", trouble.append)
        page.goto((request.getfixturevalue("split_run") / "report.html").as_uri())
        expect(page.locator("#feature h3")).to_be_visible()
        assert page.locator("script[src^='explorer/']").count()
        yield page
    assert trouble == []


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


def listed_ids(page):
    return list(map(int, page.locator("#features tbody a").all_inner_texts()))


def expect_listed(page, features):
    expect(page.locator("#features tbody a")).to_have_text([str(feature) for feature in features[:15]])


def matches_of(analysis, word):
    """By output: the word's `share` of its active tokens, its `peaks` among the top contexts, and if it is `raised`."""
    profiles = analysis.profiles
    [token] = [token for token, spelt in profiles.spelling.items() if spelt.strip() == word]
    fires_on = profiles.outputs.activity.fires_on
    peaks = np.char.strip(analysis.words[analysis.contexts_out.tokens[..., BEFORE]]) == word
    found = pd.DataFrame(
        {
            "share": np.where(fires_on.tokens == token, fires_on.shares, 0).max(1),
            "peaks": peaks.sum(1),
            "raised": (profiles.logits.tokens[:, 0, :3] == token).any(1),
        }
    )
    return found[found.any(axis=1)]


def test_the_page_leads_with_the_result_and_the_explorer(page, run):
    features = run.tables["features"].dropna(subset="held_out_r_own_2")
    assert page.title() == "Circuits in layer 0 of lm"
    assert (
        f"in its own metric, reach {features['held_out_r_own_2'].mean():.2f}"
        in page.locator(".lead").nth(1).inner_text()
    )
    assert f"a median of {features['nonlinear_share_2'].median():.0%} in its better view" in page.inner_text(".lead")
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

    page.get_by_label("From the weights alone (the papers' measure)").check()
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
    page.get_by_label("From the weights alone").check()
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
    found = matches_of(run.record(CircuitAnalysis), "c")
    best = found.loc[(found["share"] + found["peaks"] / 6).idxmax()]
    page.get_by_label("Search").fill("c")  # the markup token holds a c too
    expect(page.locator("#features tbody tr").first).to_contain_text(f"fires on c {best.share:.0%}, {best.peaks} peaks")
    assert listed_ids(page)[0] == best.name
    hits = []
    while len(hits) < int(page.inner_text("#found").split()[-1]):
        expect(page.locator("#found")).to_contain_text(f"{len(hits) + 1} to")
        hits += page.locator("#features mark").all_text_contents()
        page.get_by_role("button", name="Next").click()
    assert hits == sorted(hits, key=lambda word: word != "c")
    assert set(hits) == {"c", HOSTILE}

    page.get_by_label("Search").fill("<script>")
    page.keyboard.press("Enter")
    expect(page.locator("#reasons h5")).to_have_text("Why it matches “<script>”")
    expect(page.locator("#reasons .hit").first).to_have_text(HOSTILE)
    assert page.evaluate("window.ran") is None


def test_every_kind_of_hit_says_why_it_is_one_and_the_word_is_marked(either_page, run):
    page, found = either_page, matches_of(run.record(CircuitAnalysis), "h")
    is_active = (found["share"] > 0) | (found["peaks"] > 0)
    peaking, firing = found.query("peaks > 0").iloc[-1], found.query("share > 0 and peaks == 0").iloc[0]
    page.get_by_label("Search").fill("h")
    expect(page.locator("#found")).to_have_text(f"1 to 15 of {len(found)}")
    reasons = page.locator("#reasons")

    go(page, "out", peaking.name)
    expect(reasons).to_contain_text(f"In {peaking.peaks} of its 6 top contexts, it peaks on h")
    examples = reasons.locator(".context")
    assert examples.count() == examples.filter(has=page.locator("mark .hit")).count() > 0
    page.locator("input[name=view]:not(:checked)").click()
    passages = page.locator("#feature .context")
    assert passages.locator(".hit").count() == " ".join(passages.all_text_contents()).split().count("h") > 3
    assert {word.strip() for word in page.locator(".hit").all_text_contents()} == {"h"}

    go(page, "out", firing.name)
    share = re.search(r"Among its active tokens:\s+h ([\d.]+)%", reasons.inner_text())[1]
    assert float(share) == pytest.approx(100 * firing.share, abs=0.5)
    assert examples.count()

    go(page, "out", found[~is_active].index[0])
    expect(page.locator("#features [aria-current]")).to_contain_text("raises h")
    expect(reasons).to_contain_text(re.compile(r"It raises the logit of\s+h by [\d.]+ \(rank [123]\)"))

    page.get_by_label("Search").fill("")
    expect(reasons).to_be_empty()
    expect(page.locator(".hit")).to_have_count(0)


def test_text_of_several_tokens_is_marked_in_a_passage(page, run):
    analysis = run.record(CircuitAnalysis)
    words = analysis.words[analysis.contexts_out.tokens[FEATURE, 0, BEFORE - 1 : BEFORE + 1]].tolist()
    go(page, "out", FEATURE)
    page.get_by_label("Search").fill("".join(words))
    expect(page.locator("#feature > .context").first.locator(".hit")).to_have_text(words)


def test_the_hits_of_a_search_can_be_sorted(either_page, run):
    page, analysis = either_page, run.record(CircuitAnalysis)
    search, sort = page.get_by_label("Search"), page.get_by_label("Sort by")
    search.fill("h")
    expect(sort.locator(":checked")).to_have_text("best match")
    best = listed_ids(page)

    def by_count(word, ascending):
        return analysis.features["count"][matches_of(analysis, word).index].sort_values(
            ascending=ascending, kind="stable"
        )

    sort.select_option("active tokens")
    expect_listed(page, by_count("h", False).index)
    assert listed_ids(page) != best
    assert page.locator("#features .amount").all_inner_texts() == ["Tokens", *map(str, by_count("h", False)[:15])]
    page.get_by_role("button", name="descending").click()
    expect_listed(page, by_count("h", True).index)
    search.fill("g")
    expect_listed(page, by_count("g", True).index)

    search.fill("")
    expect_listed(page, analysis.features["count"].sort_values(kind="stable").index)
    sort.select_option("strength, |λ1| + |λ2|")
    page.get_by_role("button", name="ascending").click()
    search.fill("h")
    expect_listed(page, best)


def test_a_link_of_the_contents_keeps_the_feature_in_the_address(either_page):
    page = either_page
    go(page, "in", 5)
    page.get_by_label("Search").fill("no such word")
    link = page.get_by_role("navigation").get_by_role("link", name="How this was made")
    heading = page.locator("#provenance h2")
    for _ in range(2):
        link.click()
        expect(page).to_have_url(re.compile("#in-5$"))
        expect(heading).to_be_in_viewport()
    page.go_back()
    expect(link).to_be_in_viewport()
    page.go_forward()
    expect(heading).to_be_in_viewport()
    page.reload()
    expect(page.locator("#feature h3")).to_have_text("Input feature 5")
    expect(heading).to_be_in_viewport()
    expect(page.get_by_label("Search")).to_have_value("no such word")


def test_an_address_opens_its_feature_or_its_section_in_a_new_tab(either_page):
    file = either_page.url.partition("#")[0]
    for side, feature in [("out", 270), ("in", 5)]:
        tab = either_page.context.new_page()
        tab.goto(f"{file}#{side}-{feature}")
        assert is_open(tab, side, feature)
    tab = either_page.context.new_page()
    tab.goto(f"{file}#section-circuits")
    expect(tab.locator("#feature h3")).to_be_attached()
    expect(tab.locator("#section-circuits h2")).to_be_in_viewport()


def test_back_and_a_reload_return_to_the_folds_the_view_and_the_place(either_page):
    page = either_page

    def state():
        folds = page.locator("#feature details").evaluate_all("all => all.map(fold => fold.open)")
        return folds, page.locator("input[name=view]:checked").get_attribute("value")

    go(page, "out", FEATURE)
    untouched = state()
    page.locator("input[name=view]:not(:checked)").click()
    for title in ("Eigenvector 1,", "Eigenvector 3,", "20 more"):
        page.locator("summary", has_text=title).click()
    left = state()
    assert (sum(left[0]), left[1] == untouched[1]) == (sum(untouched[0]) + 1, False)
    link = page.locator("details", has_text="20 more").locator("a").last
    link.click()
    expect(page.locator("#feature h3")).to_contain_text("Input feature")
    for move in (page.go_back, page.reload):
        move()
        assert is_open(page, "out", FEATURE)
        assert state() == left
        expect(link).to_be_in_viewport()

    go(page, "out", 270)
    go(page, "out", FEATURE)
    assert state() == untouched


def test_back_returns_to_the_search_its_order_and_its_page(either_page):
    page = either_page
    go(page, "out", DEAD)
    page.get_by_label("Search").fill("h")
    page.get_by_label("Sort by").select_option("active tokens")
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#found")).to_contain_text("16 to 30")
    hits = listed_ids(page)
    page.locator("#features tbody tr").first.click()
    assert is_open(page, "out", hits[0])
    page.locator("#feature a[href^='#in-']").first.click()
    expect(page.get_by_label("Search")).to_have_value("")
    for feature in (hits[0], DEAD):
        page.go_back()
        expect(page.locator("#feature h3")).to_have_text(f"Output feature {feature}")
        assert listed_ids(page) == hits
        expect(page.get_by_label("Search")).to_have_value("h")
        expect(page.get_by_label("Sort by").locator(":checked")).to_have_text("active tokens")


def test_nothing_is_cut_off_in_a_narrow_window(page):
    page.set_viewport_size({"width": 700, "height": 700})
    go(page, "out", FEATURE)
    cut_off = """() => {
        const pen = document.createElement("canvas").getContext("2d");
        const fits = (text, box, margin) => {
            pen.font = getComputedStyle(box).font;
            return pen.measureText(text).width + margin <= box.clientWidth;
        };
        const all = (selector) => [...document.querySelectorAll(selector)];
        return [
            ...all("#finder option").filter((option) => !fits(option.text, option.parentElement, 24)),
            ...all("#search").filter((box) => !fits(box.placeholder, box, 4)),
            ...all("#finder, #explorer :is(th, td, button)").filter((box) => box.scrollWidth > box.clientWidth + 1),
        ].map((element) => element.outerHTML.slice(0, 100));
    }"""
    assert page.evaluate(cut_off) == []
    page.get_by_label("Search").fill("<script>")
    expect(page.locator("#features mark").first).to_have_text(HOSTILE)
    assert page.evaluate(cut_off) == []
    expect(page.get_by_role("button", name="Next")).to_be_in_viewport(ratio=1)


def test_a_narrow_window_shows_the_list_beside_the_feature(page):
    page.set_viewport_size({"width": 700, "height": 700})
    go(page, "out", FEATURE)
    page.locator(".heat tbody a").last.click()
    expect(page.locator("#feature h3")).to_contain_text("Input feature")
    expect(page.locator("#feature h3")).to_be_in_viewport()
    page.go_back()
    assert is_open(page, "out", FEATURE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 700


def test_a_large_explorer_loads_files_from_beside_the_page(browser, split_run, tmp_path):
    folder = shutil.copytree(split_run, tmp_path / "run")
    page = browser.new_context(offline=True).new_page()
    page.goto(f"{(folder / 'report.html').as_uri()}#out-270")
    assert is_open(page, "out", 270)
    assert set(page.evaluate("Object.keys(window.packs)")) == {"out-1", "list-out", "passages"}

    (folder / "explorer" / "out-0.js").unlink()
    page.goto(f"{(folder / 'report.html').as_uri()}#out-3")
    expect(page.locator("#feature")).to_contain_text("The file explorer/out-0.js is missing")
    page.go_back()
    assert is_open(page, "out", 270)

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
