import numpy as np
import pytest
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import InputError, Interaction, similarity
from jaxbil.runtime import backends
from jaxbil.tensor import closed_form


def reference_similarity(a, b):
    a, b = (reference_matrices(form).reshape(form.n_outputs, -1) for form in (a, b))
    return a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))


@pytest.fixture(params=[backends.CPU, backends.GPU, backends.TPU], ids=lambda backend: backend.name)
def each_backend(request, monkeypatch):
    monkeypatch.setattr(backends, "current", lambda: request.param)


@pytest.mark.parametrize("block", [4, 1024])
def test_measures_match_float64(block, monkeypatch, each_backend):
    monkeypatch.setattr(closed_form, "_BLOCK", block)
    a, b = random_form(0, affine=True), random_form(1, hidden=9, outputs=4)
    assert_allclose(similarity(a, b), reference_similarity(a, b), atol=1e-6)
    values = np.linalg.eigvalsh(reference_matrices(b))
    squares = np.sort(values**2)
    assert_allclose(jaxbil.trace(b), values.sum(1), rtol=1e-6)
    assert_allclose(jaxbil.frobenius_norm(b), np.sqrt(squares.sum(1)), rtol=1e-6)
    share = jaxbil.explained_share(b, jaxbil.decompose(b, 2))
    assert_allclose(share, squares[:, -2:].sum(1) / squares.sum(1), rtol=1e-5)


def test_similarity_sees_the_function_not_the_factors():
    eye = np.eye(2)
    product = Interaction(eye[:1], eye[1:], [[1]])
    squares = Interaction([[1, 1], [1, -1]], [[1, 1], [1, -1]], [[3, -3], [1, 1]])
    assert_allclose(similarity(product, squares), [[1, 0]], atol=1e-7)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_similarity_ignores_scale(scale):
    form = random_form()
    scaled = Interaction(form.left * scale, form.right * scale, form.out * scale)
    assert_allclose(similarity(scaled, form), similarity(form, form), atol=1e-6)


@pytest.mark.parametrize("change", [1e-1, 1e-2, 1e-4])
def test_similarity_of_a_small_difference(change, each_backend):
    form = random_form()
    left, right = np.tile(form.left, (2, 1)), np.vstack([form.right, form.right + change * form.left])
    difference = Interaction(left, right, np.hstack([form.out, -form.out]))
    assert_allclose(similarity(difference, form), reference_similarity(difference, form), atol=1e-5)


def test_measures_of_a_factored_form(each_backend):
    rng = np.random.default_rng(0)
    inner = random_form()
    inner = Interaction(inner.left, inner.right, np.vstack([inner.out * np.array([[1e-9], [1], [1e9]]), inner.out[1]]))
    cancelling = [[0, 0, 0, 0], [0, 1, 0, -1], [0, 1, 0, -1 + 2**-6]]
    after = np.vstack([cancelling, rng.standard_normal((6, 4)) * [1e9, 1, 1e-9, 1]])
    form = inner.compose(after=after)
    norms, traces = jaxbil.frobenius_norm(form), jaxbil.trace(form)
    share = jaxbil.explained_share(form, jaxbil.decompose(form, 2))
    assert "out" not in vars(form)
    values = np.linalg.eigvalsh(reference_matrices(form))
    squares = np.sort(values**2)
    assert_allclose(norms, np.sqrt(squares.sum(1)), rtol=1e-5)
    assert_allclose(traces, values.sum(1), rtol=1e-4)
    assert np.isnan(share[:2]).all()
    assert_allclose(share[2:], squares[2:, -2:].sum(1) / squares[2:].sum(1), rtol=1e-4)


def test_zero_matrices_give_nan():
    rows = np.asarray(random_form().left[:2])
    form = Interaction(rows, rows[::-1], [[0, 0], [1, -1], [1, 1]])
    assert np.isnan(similarity(form, form)[:, 2]).tolist() == [True, True, False]
    assert np.isnan(jaxbil.explained_share(form, jaxbil.decompose(form, 1))).tolist() == [True, True, False]
    assert jaxbil.frobenius_norm(form)[:2].tolist() == [0, 0]


def test_mismatched_arguments():
    with pytest.raises(InputError, match="same inputs; got 7 and 8"):
        similarity(random_form(), random_form(inputs=8))
    with pytest.raises(InputError, match="b must be an Interaction"):
        similarity(random_form(), np.eye(7))
    with pytest.raises(InputError, match="not a spectrum of"):
        jaxbil.explained_share(random_form(outputs=2), jaxbil.decompose(random_form()))


@pytest.mark.parametrize("large", [1e4, 1e8, 1e20, 1e36])
def test_units_that_cancel_leave_the_rest(large):
    rows = [[1, 0], [1, 0], [0, 1]]
    form = Interaction(rows, rows, [[large, -large, 1]])
    assert jaxbil.frobenius_norm(form).tolist() == jaxbil.trace(form).tolist() == [1]
    assert_allclose(similarity(form, form), [[1]])
    assert_allclose(jaxbil.explained_share(form, jaxbil.decompose(form, 1)), [1])
    assert jaxbil.strongest_interactions(form, 0, count=1, diagonal=True).values.tolist() == [1]


def test_twins_cancel_whatever_their_order_sign_and_scale():
    a, b = np.array([[3, 0, 4], [0, 0.1, 0.7]], np.float32)
    form = Interaction([a, a, -2 * b], [b, b, a], [[2e20, 3, 1e20], [1, 1, 0]])
    plain = Interaction([a], [b], [[3], [2]])
    assert_allclose(jaxbil.trace(form), jaxbil.trace(plain), rtol=1e-6)
    assert_allclose(jaxbil.frobenius_norm(form), jaxbil.frobenius_norm(plain), rtol=1e-6)
    assert_allclose(jaxbil.decompose(form).values, jaxbil.decompose(plain).values, atol=1e-5)


@pytest.mark.parametrize("inputs", [5, 200_000])  # no matrix of the wider one would fit in memory
def test_different_units_that_cancel(inputs):
    """(a + b)^2 - (a - b)^2 - 4ab is zero, which leaves the form `small`."""
    a, b = np.random.default_rng(0).integers(-9, 9, (2, inputs))
    small = random_form(inputs=inputs, hidden=2, outputs=2)
    zero = 2.0**24 * np.array([[1, -1, -4], [0, 0, 0]])
    form = Interaction(
        np.vstack([a + b, a - b, a, small.left]),
        np.vstack([a + b, a - b, b, small.right]),
        np.hstack([zero, small.out]),
    )
    other = random_form(1, inputs=inputs, hidden=2)
    assert_allclose(jaxbil.frobenius_norm(form), jaxbil.frobenius_norm(small), rtol=1e-4)
    assert_allclose(similarity(form, form), similarity(small, small), atol=1e-4)
    assert_allclose(similarity(form, other), similarity(small, other), atol=1e-4)
    assert_allclose(similarity(other, form), similarity(other, small), atol=1e-4)


def test_ordinary_and_zero_outputs_build_no_matrix(monkeypatch):
    monkeypatch.delattr("jaxbil.tensor.factors.Factors.matrix")
    form = random_form()
    twice = [np.tile(side, (2, 1)) for side in (form.left, form.right)]
    assert_allclose(similarity(form, form), reference_similarity(form, form), atol=1e-6)
    assert not jaxbil.frobenius_norm(Interaction(*twice, np.hstack([form.out, -form.out]))).any()
