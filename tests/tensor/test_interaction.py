import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose

from jaxbil import InputError, Interaction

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
    assert_allclose(form.compose(before=before, after=after)(z), form(z @ before.T) @ after.T, rtol=1e-4, atol=1e-3)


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
