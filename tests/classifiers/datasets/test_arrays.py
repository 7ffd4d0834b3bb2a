import numpy as np
import pytest

from jaxbil import DataError, load_dataset

X = np.random.default_rng(0).normal(size=(600, 3))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((np.ones((4, 3)), [0, 1, 0]), "4 examples but 3 labels"),
        ((np.ones((4, 3)), np.eye(4)), "one-hot"),
        (([[0, 1], [np.nan, 2]], [0, 1]), "missing or infinite value in example 1"),
        ({"x_train": np.ones((4, 3)), "y_train": [0, 1, 0, 1], "x_test": np.ones((4, 3))}, "Name the arrays"),
        ((np.eye(3), ["a", "b", None]), "missing label in example 2"),
        ((np.zeros((4, 3, 3)), [0, 1, 0, 1]), "Every pixel"),
        (
            {"x": np.eye(4).reshape(4, 2, 2), "y": [0, 1] * 2, "x_val": np.full((1, 2, 2), 255), "y_val": [0]},
            "Scale both alike",
        ),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    with pytest.raises(DataError, match=message):
        load_dataset(arrays)


def test_arrays_that_are_not_used_are_named():
    data = load_dataset({"x_training": X, "y_training": X[:, 0] > 0, "x_more": X})
    assert "x_more were left out" in data.notes[0]
