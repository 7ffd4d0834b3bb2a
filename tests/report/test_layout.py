"""Every page in a browser, opened from a file: its order, contents list, verdicts and width."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES

import jaxbil
from jaxbil.report.drawing import Figure, signed_png
from jaxbil.report.html import write_report
from jaxbil.report.page import Page, Section, Table, Text
from jaxbil.study.claims import Claim
from jaxbil.study.registry import page_module

pytestmark = pytest.mark.browser

# tests/circuits checks the pages that have the feature explorer.
STORED = [
    FIXTURES / "format-1" / "finished",
    FIXTURES / "format-1" / "own-sweep",
    *(path for path in sorted(FIXTURES.glob("format-1/runs/*")) if path.name not in ("circuits", "language")),
    *(FIXTURES / "format-2" / "runs" / name for name in ("deep", "grokking", "quadratic")),
]
WIDE_IMAGE = signed_png(np.ones((100, 1400)))
OVERFLOWS = (
    "[document.documentElement, ...document.querySelectorAll('.scroll')].map(e => e.scrollWidth - e.clientWidth)"
)


@pytest.fixture(scope="module")
def tab(browser):
    with browser.new_context(offline=True, viewport={"width": 700, "height": 500}) as context:
        yield context.new_page()


@pytest.fixture
def show(tab, tmp_path, monkeypatch):
    """Drawing is slow, so each figure is replaced by a blank that is wider than the window."""
    monkeypatch.setattr(Figure, "encoded", lambda figure, file_format: WIDE_IMAGE)

    def show(page):
        write_report(page, tmp_path / "report.html", tmp_path / "figures")
        tab.goto((tmp_path / "report.html").as_uri())
        return tab

    return show


def editable(path):
    """A stored run whose results a test may change, in memory."""
    runs = jaxbil.load_runs(path)
    if runs.results["experiment"] != "own_sweep":
        assert runs.analysis  # reading it later would notice the change
    return runs


def page_of(runs):
    return page_module(runs.results["experiment"]).make_page(runs)


def plain_page(*sections, **fields):
    return Page(**{"title": "Title", "subtitle": "", "facts": {}, **fields}, sections=sections)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_a_stored_run_leads_with_its_findings_and_fits_700_pixels(path, show):
    runs = editable(path)
    runs.results["data"]["name"] = "/home/someone/data/mine.csv"
    runs.config.update(
        {key: f"/home/someone/{key}s/mine" for key in ("dataset", "digits", "model") if key in runs.config}
    )
    tab = show(page_of(runs))
    opening = " ".join(tab.locator(".lead").all_inner_texts())
    assert len(re.findall(r"\d\.\d", opening)) >= 2  # a score and its baseline
    assert "nan" not in opening
    assert "/home/" not in tab.title() + tab.inner_text("header")
    assert tab.locator("nav a").all_inner_texts() == tab.locator("h2").all_inner_texts()
    assert tab.locator("#claims").count() == 0  # none of these is on a paper's data
    assert not any(tab.evaluate(OVERFLOWS))


def test_each_link_of_the_contents_goes_to_its_own_section(show):
    titles = ["Out 500", "in-383", "Features", "Features", "Claims", "<b>Größe</b>", "?"]
    claims = [Claim(label="C1", statement="", measure="").record()]
    sections = [Section(title, "", [Text("A line.")] * 20) for title in titles]
    tab = show(plain_page(*sections, claims=claims, facts={str(line): "" for line in range(30)}))
    links = tab.get_by_role("navigation", name="Contents").get_by_role("link")
    assert links.all_inner_texts() == [*titles, "Claims", "How this was made"]
    assert tab.locator("nav").bounding_box()["height"] < 60
    for link, heading in zip(links.all(), tab.locator("h2").all(), strict=True):
        link.click()
        assert heading.bounding_box()["y"] == pytest.approx(0, abs=40)
        assert not re.search(r"#((out|in)-\d+|features?)$", tab.url)  # the feature explorer's


def test_every_kind_of_verdict_follows_the_findings_and_a_tally(show):
    claim = Claim(label="C1", statement="It holds", measure="a ratio", published=1.5, above=1, values=[2, 3])
    changes = {
        "reproduced": {},
        "mixed": {"values": [0, 3], "published": -1e-9},
        "not reproduced": {"values": [0, 0.5]},
        "not comparable": {"differences": ("epochs is 2, not 100",)},
        "not tested": {"values": [], "note": "Another study tests it."},
    }
    claims = [dataclasses.replace(claim, **change).record() for change in (*changes.values(), {})]
    tab = show(plain_page(Section("Findings", "", []), claims=claims))
    assert tab.locator("h2").all_inner_texts() == ["Findings", "Claims", "How this was made"]
    tally = "6 claims: 2 reproduced, 1 mixed, 1 not reproduced, 1 not comparable, 1 not tested."
    assert tab.inner_text("#claims h2 + p") == tally
    assert "epochs is 2, not 100" in tab.inner_text("#claims .notice")

    verdicts = tab.locator(".verdict")
    assert verdicts.all_inner_texts() == [*changes, "reproduced"]
    assert len(set(verdicts.evaluate_all("all => all.map(e => getComputedStyle(e).backgroundColor)"))) == len(changes)
    rows = [" ".join(row.split()) for row in tab.locator("#claims tbody tr").all_inner_texts()]
    assert rows[1] == "C1 It holds a ratio 0.00 1.50 ± 2.12 above 1 met by 1 of 2 mixed"
    assert rows[4] == "C1 It holds a ratio. Another study tests it. 1.50 above 1 not tested"
    assert not any(tab.evaluate(OVERFLOWS))


def test_claims_are_shown_on_the_papers_data(show):
    runs = editable(FIXTURES / "format-1" / "finished")
    runs.results["data"]["recognised_as"] = "fashion_mnist"
    about_fashion, *others = runs.results["claims"]
    runs.results["claims"] = [
        {**about_fashion, "differences": []},
        *(claim for claim in others if claim["differences"]),
    ]
    tab = show(page_of(runs))
    assert len(runs.results["claims"]) > tab.locator(".verdict").count() == 1  # the others are about MNIST alone
    assert tab.locator("h2").all_inner_texts()[-2] == "Claims"

    boolean = editable(FIXTURES / "format-1" / "runs" / "boolean")
    boolean.results["claims"] = [about_fashion]
    for family, sampler, shown in [("pairs", "sparse", 1), ("pairs", "dense", 0), ("mixed", None, 0)]:
        boolean.config.update(topic="pairs", family=[family], sampler=sampler)
        assert len(page_of(boolean).claims) == shown


def test_long_text_wraps_and_only_a_table_of_very_many_columns_scrolls(show):
    word = "x" * 200
    wide = pd.DataFrame({f"A long heading {number}": ["97.49 ± 0.12"] for number in range(8)})
    prose = pd.DataFrame({"Term": [word, "many words " * 30], "Value": [1.5, 2.5]})
    widest = pd.DataFrame(np.full((1, 30), 0.123456))
    section = Section(word, word, [Table(wide), Table(prose), Table(widest)])
    tab = show(plain_page(section, title=word, subtitle=word, opening=[word], warnings=[word], facts={word: word}))
    assert [overflow > 0 for overflow in tab.evaluate(OVERFLOWS)] == [False, False, False, True]
