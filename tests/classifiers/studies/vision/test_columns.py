import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import open_alone

import jaxbil
from jaxbil.classifiers.studies.vision.columns import interaction_table


@pytest.mark.browser
@pytest.mark.slow
def test_a_table_reports_which_features_interact(short_training, browser, tmp_path):
    names = ["dose", "<b>age</b>", "=noise", "$w$"]
    table = pd.DataFrame(np.random.default_rng(0).normal(50, 10, (600, 4)), columns=names)
    table["label"] = np.where((table["dose"] - 50) * (table[names[1]] - 50) > 0, "ill", "well")
    table.to_csv(tmp_path / "table.csv", sep=";", decimal=",")
    run = jaxbil.run_experiment(
        jaxbil.VisionConfig(**short_training, dataset=tmp_path / "table.csv", regimes="wd"), tmp_path / "run"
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
    forms = [run.model(seed=seed).interaction() for seed in short_training["seeds"]]
    linear = np.mean([np.argmax(x @ np.asarray(form.linear).T + form.constant, 1) == y for form in forms])
    assert f"The linear part alone gets {linear:.1%}" in header
    assert linear < 0.7 < 0.9 < run.table["accuracy"].min()
    assert trouble == []


@pytest.mark.slow
def test_the_categories_of_one_column_do_not_interact(short_training, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"port": rng.choice(list("CQSS"), 200), "age": rng.normal(size=200)})
    table["child"] = rng.random(200) < 0.3
    data = jaxbil.load_dataset((table, ((table["port"] == "C") == (table["age"] > 0)).to_numpy()))
    run = jaxbil.run_experiment(
        jaxbil.VisionConfig(**{**short_training, "seeds": 1}, regimes="wd"), tmp_path, data=data
    )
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
    models = SimpleNamespace(
        table=pd.DataFrame({"regime": ["wd"]}), weights={0: {}}, pictured=[0], model=lambda _: model
    )
    terms = interaction_table(models, data).query("`class` == @data.classes[0]")
    assert terms.iloc[0][["first", "second", "value"]].tolist() == ["age", "dose", pytest.approx(1)]
    assert terms["value"].iloc[1:].abs().max() < 1e-4
