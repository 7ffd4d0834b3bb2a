import numpy as np
import pandas as pd
import pytest
from helpers import open_alone

import jaxbil
from jaxbil import ConfigError, DataError, InputError


def planted(rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.normal(50, 10, rows), "age": rng.normal(40, 5, rows), "z": rng.normal(size=rows)})
    dose, age, z = (table - table.mean()).to_numpy().T
    return table.assign(price=1e4 + 0.6 * dose * age + 2 * dose - 15 * z**2 + rng.normal(size=rows))


@pytest.mark.slow
@pytest.mark.browser
def test_planted_coefficients_come_back_in_their_own_units(browser, tmp_path):
    planted(1000).to_csv(tmp_path / "table.csv", sep=";", decimal=",")
    reading = {"label": "price", "task": "regression"}
    training = {"seeds": (1, 2), "epochs": 30, "learning_rate": 0.01, "width": 16, "keep": (0,)}
    config = jaxbil.VisionConfig(dataset=tmp_path / "table.csv", regimes="none,noise", **reading, **training)
    run = jaxbil.run_experiment(config, tmp_path / "run")

    assert run.config["batch_size"] == 800 // 16
    terms = run.tables["interactions"].query("regime == 'none'").set_index(["first", "second"])
    expected = {("dose", "age"): 0.6, ("dose", ""): 2, ("z", "z"): -15}
    assert terms["per_unit"].head(3).to_dict() == pytest.approx(expected, rel=0.05)
    assert terms["value"].iloc[3:].abs().max() < 0.02 * terms["value"].iloc[0]

    data = jaxbil.load_dataset(config.dataset, **reading)
    x, y = data.test
    row = run.table[run.table["chosen"]].iloc[0]
    errors = np.asarray(run.model(chosen=True)(x))[:, 0] - y
    assert row["regime"] == "none"
    assert row["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert row["r2"] == pytest.approx(1 - np.mean(errors**2) / y.var(), abs=1e-5)
    assert row["r2_linear"] == pytest.approx(20**2 / (20**2 + 30**2 + 2 * 15**2), abs=0.1)
    assert terms["linear_model"]["dose", ""] == pytest.approx(20, rel=0.2)

    page, trouble = open_alone(browser, run, tmp_path)
    assert "The largest interaction is dose \N{MULTIPLICATION SIGN} age" in page.inner_text("header")
    assert "A linear model that is fitted to the same training rows" in page.inner_text("header")
    assert not any(word in page.inner_text("body") for word in ("class", "logit", "accuracy"))
    assert trouble == []


def test_a_target_is_read_alike_from_a_file_and_from_arrays(tmp_path):
    table = planted(50)
    table.to_csv(tmp_path / "table.csv", sep=";", decimal=",", index=False)
    from_file = jaxbil.load_dataset(tmp_path / "table.csv", label="Price", task="regression")
    given = jaxbil.load_dataset((table.drop(columns="price"), table["price"]), task="regression")
    assert (from_file.classes, from_file.features) == (("price",), ("dose", "age", "z"))
    assert (from_file.fingerprint, len(given.test.y)) == (given.fingerprint, 10)
    assert sorted([*given.train.y, *given.test.y]) == sorted(table["price"])


@pytest.mark.parametrize(
    ("price", "message"),
    [
        (["a", "b"] * 25, "holds no measurements"),
        (7, "nothing to predict"),
        ([1.5, None] * 25, "missing value .* drop the row.$"),
        ([*range(49), sum(range(49))], "Row 50 of 50 .* 1176, which sums up the others"),
        ([1.5, "-", *range(48)], "Make it a number, or drop the row.$"),
    ],
)
def test_a_target_that_is_no_number_is_refused(price, message, tmp_path):
    planted(50).assign(price=price).to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(DataError, match=message):
        jaxbil.load_dataset(tmp_path / "table.csv", label="price", task="regression")


def test_regression_is_for_tables_and_one_layer(tmp_path):
    with pytest.raises(InputError, match="task applies to a table"):
        jaxbil.load_dataset("mnist_sample", task="regression")
    with pytest.raises(DataError, match="regression is for tables"):
        jaxbil.load_dataset((np.ones((5, 8, 8)), np.arange(5.0)), task="regression")
    table = planted(50)
    with pytest.raises(DataError, match="--config.task=regression"):
        jaxbil.load_dataset((table[["dose"]], table["price"]))
    data = jaxbil.load_dataset((table[["dose"]], table["price"]), task="regression")
    with pytest.raises(InputError, match="was loaded for regression"):
        jaxbil.run_experiment(jaxbil.VisionConfig(), tmp_path, data=data)
    with pytest.raises(ConfigError, match="terms of one layer"):
        jaxbil.run_experiment(jaxbil.VisionConfig(task="regression", layers=2), tmp_path, data=data)


def with_summaries(table, *kinds):
    return pd.concat([table, table.agg(list(kinds))], ignore_index=True)


@pytest.mark.parametrize(
    ("arrange", "row"),
    [
        (lambda table: with_summaries(table, "sum", "mean"), 51),
        (lambda table: with_summaries(table, "mean", "max", "sum"), 53),
        (lambda table: with_summaries(table, "mean", "sum")[::-1], 1),
        (lambda table: pd.concat([with_summaries(table[:20], "sum"), with_summaries(table[20:], "sum")]), 21),
        (lambda table: pd.concat([with_summaries(rows, "sum") for _, rows in table.groupby(table.index // 3)]), 4),
        (lambda table: pd.concat([table, table.agg(["median", "mean"]).assign(price=[table["price"].sum(), 1e4])]), 51),
    ],
)
def test_a_total_is_found_among_other_summaries_and_as_a_subtotal(arrange, row):
    table = arrange(planted(50)).round(2)
    with pytest.raises(DataError, match=f"Row {row} of .* sums up the others"):
        jaxbil.load_dataset((table.drop(columns="price"), table["price"]), task="regression")


@pytest.mark.parametrize("seed", range(5))
def test_small_whole_numbers_that_meet_their_sum_by_chance_are_no_total(seed):
    table = pd.DataFrame(np.random.default_rng(seed).integers(-2, 3, (2000, 4)), columns=list("abcy"))
    table.loc[1999, "y"] = 1
    table.loc[1998, "y"] = 1 - table["y"][:1998].sum()  # so that the last row is the sum of all others
    assert (table["y"].cumsum().shift() == table["y"]).any()
    data = jaxbil.load_dataset((table.drop(columns="y"), table["y"]), task="regression")
    assert len(data.train.y) + len(data.test.y) == 2000


def test_a_column_that_counts_in_steps_is_refused_where_it_gives_a_sorted_target_away(tmp_path):
    def load(table):
        table.assign(no=range(1000, 1150, 3)).to_csv(tmp_path / "table.csv", index=False)
        return jaxbil.load_dataset(tmp_path / "table.csv", label="price", task="regression")

    assert "no" in load(planted(50)).features
    with pytest.raises(DataError, match="'no' .* seems to number the rows"):
        load(planted(50).sort_values("price", ascending=False))


def test_equal_configs_take_the_same_steps_and_too_few_are_not_told_as_no_interactions(tmp_path, caplog):
    table = planted(200).eval("price = price + 50 * dose")
    config = jaxbil.VisionConfig(task="regression", regimes="none", seeds=1, epochs=1, width=4)
    rebuilt = jaxbil.VisionConfig(**config.model_dump())
    run = jaxbil.run_experiment(rebuilt, tmp_path / "run", data=(table.drop(columns="price"), table["price"]))
    assert run.config["batch_size"] == 160 // 16 and "so it is 10 here" in caplog.text
    page = (run.path / "report.html").read_text()
    assert "badly trained" in page and "no gain" not in page
