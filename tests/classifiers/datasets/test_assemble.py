import numpy as np
import pandas as pd
import pytest

from jaxbil import DataError, load_dataset

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 3))
MEASURED = RANDOM.normal(50, 10, 600)


@pytest.mark.parametrize(
    "labels",
    [
        (MEASURED / 10).round(1),
        (MEASURED / 10).round(1).astype(np.float32),
        [f"{value / 10:.1f}".replace(".", ",") for value in MEASURED],
        [f"{value / 10:.1f} kg" for value in MEASURED],
        [f"{value / 10:.1f}" if value < 70 else ">7" for value in MEASURED],
        MEASURED.round(),
        1000 * MEASURED.astype(int),
        RANDOM.integers(18, 80, 600),
        RANDOM.geometric(0.1, 600),
        np.resize(np.repeat(np.arange(30), 3 + np.minimum(np.arange(30), np.arange(30)[::-1])), 600),
        [f"{20_000 * int(value):,}" for value in MEASURED],
    ],
    ids=range(11),
)
def test_a_measurement_is_not_taken_for_classes(tmp_path, labels):
    frame = pd.DataFrame(X, columns=list("abc"))
    frame.assign(label=labels).to_csv(tmp_path / "data.csv", index=False)
    np.savez(tmp_path / "data.npz", x=X, y=labels)
    for source in (tmp_path / "data.csv", tmp_path / "data.npz", (X, labels), (frame, pd.Series(labels))):
        with pytest.raises(DataError, match="seem to be a measurement.*task=regression"):
            load_dataset(source)


@pytest.mark.parametrize(
    "labels",
    [
        RANDOM.integers(0, 100, 600),
        RANDOM.integers(1, 11, 600) / 2,
        RANDOM.integers(3, 10, 600),
        RANDOM.choice(RANDOM.integers(10_000, 99_999, 40), 600),
        np.arange(600) % 30 + 101,
        [f"c{value / 10:.1f}" for value in MEASURED],
    ],
    ids=["class numbers", "half stars", "grades", "codes", "balanced codes", "lettered"],
)
def test_classes_may_be_numbers(labels):
    assert len(load_dataset((X, labels)).classes) == len(set(labels))


@pytest.mark.parametrize("x", [X[:100], np.random.default_rng(0).random((100, 4, 4))], ids=["table", "images"])
def test_copies_of_an_example_are_never_in_both_splits(x):
    data = load_dataset((np.concatenate([x, x]), [0, 1] * 100))
    train, test = ({row.tobytes() for row in split.x} for split in (data.train, data.test))
    assert (len(train), len(test), len(train & test), len(data.test.y)) == (80, 20, 0, 40)
    assert "100 of its examples are copies" in " ".join(data.notes)


@pytest.mark.parametrize(("levels", "shape"), [(5, (500, 7)), (2, (300, 12))])
def test_copies_are_found_in_a_table_of_few_values(levels, shape):
    x = np.random.default_rng(0).integers(levels, size=shape)
    x = np.concatenate([x, x])
    data = load_dataset((x, x[:, 0] > 0))
    train, test = ({row.tobytes() for row in split.x} for split in (data.train, data.test))
    assert not train & test


def test_categories_that_repeat_by_chance_are_no_copies():
    frame = pd.DataFrame(np.random.default_rng(0).choice(list("vwxyz"), (2000, 4)), columns=list("abcd"))
    assert "copies" not in " ".join(load_dataset((frame, frame["a"] == frame["b"])).notes)


def test_rows_that_repeat_by_chance_are_split_like_any_others():
    x = (X > 0).astype(int)
    data = load_dataset((x, x[:, 0] ^ x[:, 1]))
    assert [len(np.unique(split.x, axis=0)) for split in (data.train, data.test)] == [8, 8]
    rounded = np.random.default_rng(0).normal(size=(5000, 4)).round(1)
    assert len(np.unique(rounded, axis=0)) < 4995
    assert "copies" not in " ".join(load_dataset((rounded, rounded[:, 0] > 0)).notes)
