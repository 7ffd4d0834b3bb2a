"""What the reader of a Boolean run's page sees."""

import re

import pandas as pd
import pytest
from helpers import FIXTURES, open_alone, table_rows

import jaxbil
from jaxbil.boolean.study import measure, net_section
from jaxbil.boolean.study.config import AXES
from jaxbil.boolean.study.headings import term
from jaxbil.boolean.study.page import make_page
from jaxbil.boolean.study.topics import TOPICS
from jaxbil.sweep.engine import Trained

FORMULA = "(x0 & x3) | (x1 & ~x2)"


def open_net(page, name):
    page.get_by_label("Net").select_option(label=name)
    return page.locator("[data-choice]:visible")


def assert_headings_are_defined(page):
    results = page.locator("#section-results")
    defined = "; ".join(results.locator("dt").all_inner_texts()).split("; ")
    assert set(results.locator("th").all_inner_texts()) <= set(defined)
    assert not re.search(r"\w_\w|\bnan\b|\bNone\b", page.inner_text("header") + results.inner_text())


@pytest.mark.parametrize("name", TOPICS)
def test_a_topics_columns_have_words_and_its_figures_one_unit(name):
    topic = TOPICS[name]
    for columns in ([*AXES, *topic.columns], *(plot.columns for plot in topic.plots)):
        headings = [term(column).heading for column in columns]
        assert len(set(headings)) == len(columns)
        assert not re.search(r"_|\d[PN]", " ".join(headings))
    assert all(len({term(column).unit for column in plot.columns}) == 1 for plot in topic.plots)


def test_the_nets_to_draw_span_the_grid_and_then_favour_failures():
    def chosen(hidden, seeds, failed=(), diverged=()):
        table = pd.DataFrame({**dict.fromkeys(AXES, 1), "hidden": width} for width in hidden for _ in range(seeds))
        return measure._to_inspect(table.assign(exact=~table.index.isin(failed), diverged=table.index.isin(diverged)))

    assert chosen([8], 4) == [0, 1, 2, 3]
    assert chosen([8, 16], 10, failed=[7, 19], diverged=[0]) == [1, 2, 3, 7, 10, 19]
    assert chosen(range(11), 2, failed=[1]) == [0, 4, 8, 12, 16, 20]


def test_a_stored_run_lists_the_nets_whose_weights_its_page_lacks(monkeypatch):
    runs = jaxbil.load_runs(FIXTURES / "format-1" / "runs" / "boolean")
    runs.table = pd.concat([runs.table] * 4, ignore_index=True).assign(seed=range(4), exact=[True, True, True, False])
    monkeypatch.setattr(net_section, "_MOST_LISTED", 2)
    section = make_page(runs).sections[-1]
    (chooser,) = section.parts
    assert chooser.menus["Net"] == ["seed 0", "seed 1 (no figures)", "seed 3: not recovered (no figures)"]
    assert "3 of the 4 nets" in section.text
    assert ".model(seed=3) gives this one" in chooser.panels[2,][-1].text
    (traces,) = (part for part in chooser.panels[0,] if getattr(part, "name", "") == "traces_0")
    assert "After the ReLU" in [label.get_text() for label in traces.figure.axes[0].get_xticklabels()]


@pytest.mark.slow
@pytest.mark.browser
def test_each_net_opens_and_a_failed_or_diverged_one_says_so(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(Trained, "diverged", lambda trained, index: index == 1)
    config = jaxbil.load_config("boolean.py:quick", formula=FORMULA, hidden=(1, 32))  # one neuron is too few
    runs = jaxbil.run_experiment(config, tmp_path / "run")
    page, trouble = open_alone(browser, runs, tmp_path)
    assert "Diverged, and left out: 1 net" in page.inner_text("header .notice")
    assert page.inner_text(".lead").startswith("The formula was recovered exactly from 2 of 3 nets.")
    rows = table_rows(page.locator("#section-results table"))
    assert [row["Exact by search"] for row in rows] == ["no", "n/a", "yes", "yes"]
    assert rows[1]["Test accuracy"] == "diverged"
    assert_headings_are_defined(page)

    failed, *recovered = page.get_by_label("Net").locator("option").all_inner_texts()
    assert (failed, recovered) == ("neurons 1, seed 0: not recovered", ["neurons 32, seed 0", "neurons 32, seed 1"])
    wrong = f"Recovered by search: {runs.table['recovered'][0]}. That is not the formula that it was trained on."
    assert wrong in open_net(page, failed).inner_text()
    pictures = set()
    for name in recovered:
        assert f"Recovered by search: {FORMULA}\n" in open_net(page, name).inner_text()
        pictures.add(page.locator("[data-choice]:visible img").first.get_attribute("src"))
    assert len(pictures) == 2
    assert trouble == []


@pytest.mark.slow
@pytest.mark.browser
def test_a_run_on_the_papers_data_shows_its_claims_beside_their_controls(browser, tmp_path):
    config = jaxbil.load_config("boolean.py:pairs", seeds=(0, 1), epochs=30, examples=4000, batch_size=100)
    runs = jaxbil.run_experiment(config, tmp_path / "run")
    page, trouble = open_alone(browser, runs, tmp_path)
    page.get_by_role("link", name="Claims").click()
    assert page.inner_text(".tally") == "4 claims: 4 not comparable."
    assert "epochs is 30, not 2000" in page.inner_text("#claims .notice")
    row = table_rows(page.locator("#claims table"))[1]
    biases = 100 * runs.table["negative_bias"]
    assert row["Claim"].startswith("Positive witnesses have negative biases")
    assert (row["Published"], row["Ours"]) == ("100.00", f"{biases.mean():.2f} ± {biases.std():.2f}")
    assert re.fullmatch(r"\d+\.\d\d untrained nets", row["Control"])
    assert row["Criterion"] == f"above 90 met by {sum(biases > 90)} of 2"
    assert_headings_are_defined(page)
    assert trouble == []
