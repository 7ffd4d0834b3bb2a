"""Fits of plain weights on activations."""

import tracemalloc

import numpy as np
import pytest
from helpers import reference_matrices
from numpy.testing import assert_allclose, assert_array_equal
from quadratic_reference import (
    assert_is_the_reference_fit,
    evaluated,
    evaluated_linear,
    gelu_tanh,
    outputs,
    silu,
    unexplained,
)

from jaxbil import MLP, fit_quadratic
from jaxbil.errors import DataError, InputError

RNG = np.random.default_rng(0)
SHAPES = {"gate": (6, 4), "gate_bias": 6, "up": (6, 4), "up_bias": 6, "down": (3, 6), "down_bias": 3}
GATED = {name: RNG.standard_normal(shape) / 2 for name, shape in SHAPES.items()}
UNGATED = {name: array for name, array in GATED.items() if not name.startswith("gate")}
X = RNG.standard_normal((4096, 4)) @ RNG.standard_normal((4, 4)) + [2, 0, -1, 0]


@pytest.fixture(scope="module")
def mlp():
    return MLP(**GATED, activation="silu")


@pytest.fixture(scope="module")
def fit(mlp):
    return fit_quadratic(mlp, activations=X)


def test_a_gated_fit_equals_the_reference(fit):
    assert_is_the_reference_fit(fit, GATED, silu, X)


def test_an_ungated_fit_equals_the_reference_with_a_padded_batch_and_sums_in_several_bands(monkeypatch):
    monkeypatch.setattr("jaxbil.language.quadratic.regression._BAND_ROWS", 3)
    fit = fit_quadratic(MLP(**UNGATED, activation="gelu_tanh"), activations=X[:1500])
    assert_is_the_reference_fit(fit, UNGATED, gelu_tanh, X[:1500])


def test_gates_of_opposite_signs_add_up_to_a_known_product():
    """silu(a) b - silu(-a) b = a b. Of the other four units, two are dead and two are not read."""
    gate = np.vstack([[1, 0, 0, 0], [-1, 0, 0, 0], np.zeros((2, 4)), GATED["gate"][:2]])
    up = np.vstack([[0, 1, 0, 0], [0, 1, 0, 0], GATED["up"][:4]])
    down = np.outer([1, 2, -3], [1, -1, 1, 1, 0, 0])
    fit = fit_quadratic(MLP(gate=gate, up=up, down=down, activation="silu"), activations=X)
    expected = np.zeros((3, 4, 4))
    expected[:, 0, 1] = expected[:, 1, 0] = [0.5, 1, -1.5]
    assert_allclose(reference_matrices(fit.form), expected, atol=1e-3)
    assert_allclose(fit.form.linear, 0, atol=5e-3)
    assert_allclose(fit.form.constant, 0, atol=5e-3)


def test_a_bilinear_mlp_is_its_own_fit():
    fit = fit_quadratic(MLP(**GATED, activation="identity"), activations=X)
    for name, side in {"gate": fit.form.left, "up": fit.form.right, "down": fit.form.out}.items():
        assert_array_equal(side, GATED[name].astype(np.float32))
    far = 10 * X[:50]
    assert_allclose(evaluated(fit.form, far), outputs(GATED, lambda gate: gate, far), rtol=1e-4, atol=1e-3)


def test_the_error_is_a_share_of_the_new_activations_own_variance(fit):
    new = 1.5 * X[:1100] + 1
    y = outputs(GATED, silu, new)
    expected = {
        "unexplained": unexplained(evaluated(fit.form, new), y),
        "unexplained_linear": unexplained(evaluated_linear(fit, new), y),
        "unexplained_mean": unexplained(outputs(GATED, silu, X).mean(0), y),
        **dict.fromkeys(["kl", "kl_linear", "kl_mean"], np.nan),
        "tokens": 1100,
    }
    assert fit.error(new) == pytest.approx(expected, rel=1e-4, nan_ok=True)


@pytest.mark.parametrize(
    "arranged",
    [lambda x: x.reshape(64, 64, 4), lambda x: iter(np.split(x, [1, 1, 700, 3000])), lambda x: [x[0], x[1:].tolist()]],
    ids=["texts", "uneven-stream", "lists"],
)
def test_the_arrangement_of_the_activations_changes_nothing(mlp, fit, arranged):
    other = fit_quadratic(mlp, activations=arranged(X))
    assert other.tokens == len(X)
    assert_allclose(evaluated(other.form, X), evaluated(fit.form, X), atol=1e-3)


def test_the_units_are_fitted_on_all_positions_of_the_texts(mlp):
    """The first positions are unlike the rest here, as they are in a language model."""
    rng = np.random.default_rng(1)
    texts = rng.standard_normal((1024, 32, 4))
    texts[:, :4] = texts[:, :4] / 10 + 2
    errors = [
        fit_quadratic(mlp, activations=x).error(texts)["unexplained"]
        for x in (texts, rng.permutation(texts.reshape(-1, 4)))
    ]
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


def test_a_sliced_memory_map_is_not_copied(mlp, fit, tmp_path):
    np.save(tmp_path / "x.npy", np.tile(X, (32, 1)).reshape(-1, 128, 4))
    without_first_tokens = np.load(tmp_path / "x.npy", mmap_mode="r")[:, 1:]
    tracemalloc.start()
    tokens = fit_quadratic(mlp, activations=without_first_tokens).tokens
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tokens == 1024 * 127
    assert peak < without_first_tokens.nbytes / 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"activations": X[:0]}, DataError, "would get 0 tokens.*at least 22,.*more rows"),
        ({"activations": X[:, :3]}, InputError, r"\[..., 4\]; got \[4096, 3\]"),
        ({"activations": "x.npy"}, InputError, "must be an array.*got str"),
        ({"activations": [X, np.full(4, np.nan)]}, InputError, "NaN or infinity"),
        ({"activations": X, "tokens": 100}, InputError, "on activations alone"),
        ({}, InputError, "on activations alone"),
    ],
)
def test_bad_activations_are_refused(mlp, arguments, error, message):
    with pytest.raises(error, match=message):
        fit_quadratic(mlp, **arguments)


def test_a_fit_needs_two_tokens_for_each_unknown(mlp):
    with pytest.raises(DataError, match="would get 21 tokens to find 11 coefficients"):
        fit_quadratic(mlp, activations=X[:21])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "silo"}, "Unknown activation.*silu"),
        ({"gate": None}, "gate_bias was given without a gate"),
        ({"down": GATED["down"].T}, r"down must have shape \[outputs, hidden=6\]"),
        ({"up_bias": np.zeros(5)}, "up_bias must have shape"),
    ],
)
def test_bad_weights_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        MLP(**{**GATED, "activation": "silu", **changes})


def test_a_plain_fit_has_no_model_to_edit_and_no_error_on_one_token(fit):
    with pytest.raises(InputError, match="Replacing an MLP needs the fit's language model"):
        fit.replaced()
    with pytest.raises(InputError, match="at least two tokens; got 1"):
        fit.error(X[0])
