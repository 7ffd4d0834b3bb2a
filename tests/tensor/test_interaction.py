import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose

from jaxbil import InputError, Interaction, decompose

RNG = np.random.default_rng(1)
X = RNG.standard_normal((2, 4, 7))


def test_call_and_matrices_match_float64():
    form = random_form(affine=True)
    matrices = reference_matrices(form)
    expected = np.einsum("...i,oij,...j->...o", X, matrices, X) + X @ np.asarray(form.linear).T + form.constant
    assert_allclose(form(X), expected, atol=1e-4)
    assert_allclose(form(X[0, 0]), expected[0, 0], atol=1e-4)
    assert_allclose(form.matrices(), matrices, atol=1e-5)


@pytest.mark.parametrize("affine", [False, True])
def test_composition_on_both_sides(affine):
    form = random_form(affine=affine)
    before, after, z = RNG.standard_normal((7, 4)), RNG.standard_normal((6, 3)), RNG.standard_normal((5, 4))
    expected = np.asarray(form(z @ before.T)) @ after.T
    assert_allclose(form.compose(before=before, after=after)(z), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("affine", [False, True])
def test_homogeneous_form_is_purely_quadratic(affine):
    form = random_form(affine=affine)
    extended = np.append(X[0, 0], 1)
    assert_allclose(extended @ reference_matrices(form.homogeneous()) @ extended, form(X[0, 0]), atol=1e-4)


def test_select():
    form = random_form(affine=True)
    assert_allclose(form.select([2, 0])(X), form(X)[..., [2, 0]], atol=1e-5)
    assert_allclose(form.select(-1)(X), form(X)[..., 2:], atol=1e-5)
    with pytest.raises(InputError, match="0 to 2"):
        form.select(3)


def test_is_a_pytree():
    forms = [random_form(seed, affine=True) for seed in range(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *forms)
    assert_allclose(jax.jit(jax.vmap(lambda form: form(X)))(stacked)[1], forms[1](X), atol=1e-4)
    gradient = jax.grad(lambda form: form(X).sum())(forms[0])
    assert gradient.constant.tolist() == [8, 8, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"left": np.ones(4)}, r"left must have shape \[hidden, inputs\]"),
        ({"right": np.ones((4, 2))}, r"right must have shape \[hidden=2, inputs=4\].*\[4, 2\]"),
        ({"out": np.ones((2, 3))}, r"out must have shape \[outputs, hidden=2\]"),
        ({"out": np.ones((0, 2))}, "no empty axis"),
        ({"linear": np.ones((3, 2))}, "linear must have shape"),
        ({"constant": np.ones(2)}, "constant must have shape"),
        ({"left": "weights"}, "array of numbers"),
        ({"left": np.full((2, 4), 1e-50)}, "float32 cannot hold"),
        ({"left": None}, "array of numbers"),
        ({"left": np.ones((2, 4)) * 1j}, "real"),
    ],
)
def test_bad_factors_are_named(change, message):
    with pytest.raises(InputError, match=message):
        Interaction(**{"left": np.ones((2, 4)), "right": np.ones((2, 4)), "out": np.ones((3, 2)), **change})


def test_wrong_input_width():
    with pytest.raises(InputError, match=r"\[..., 7\]"):
        random_form()(np.ones((3, 8)))


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        (np.array([[3_000_000_000, 0]]), 3e9),
        (np.array([[2**63 + 2**62, 0]], np.uint64), 1.5 * 2.0**63),
        (np.array([[3_000_000_000, 0]], np.uint32), 3e9),
        ([[-3_000_000_000, 0]], -3e9),
        ([np.array([3_000_000_000, 0])], 3e9),
        ([[10**30, 0]], 1e30),
    ],
)
def test_large_integers_keep_their_value(left, expected):
    assert_allclose(decompose(Interaction(left, [[1, 0]], [[1]]), 1).values, [[expected]], rtol=1e-6)
    assert_allclose(Interaction([[1, 0]], [[1, 0]], [[0]], linear=[[1, 0]])(np.array([3 * 10**9, 0])), [3e9])


@pytest.mark.parametrize("value", [10**50, 1e50, 1e-50, 10**400], ids=["integer", "large", "small", "past float64"])
def test_listed_numbers_beyond_float32_are_refused(value):
    with pytest.raises(InputError, match="float32 cannot hold|too large"):
        Interaction([[value, 0]], [[1, 0]], [[1]])


def test_a_list_of_traced_values():
    assert jax.grad(lambda a: Interaction([[a, 0]], [[1, 0]], [[1]])([3, 0])[0])(2.0) == 9
