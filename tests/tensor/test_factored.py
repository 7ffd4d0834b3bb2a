"""Forms whose `out` is kept as the two factors that `compose(after=)` was given."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from helpers import assert_eigenpairs, random_form
from numpy.testing import assert_allclose

from jaxbil import InputError, Interaction, Spectrum, decompose
from jaxbil.runtime import backends
from jaxbil.tensor.decomposition import Decomposer
from jaxbil.tensor.solvers import dense, table


def features(inputs=7, hidden=5, inner=3, outputs=9):
    """A factored form, and the same with `out` multiplied in float64."""
    layer = random_form(0, inputs, hidden, inner, affine=True)
    after = np.random.default_rng(1).standard_normal((outputs, inner), np.float32)
    out, linear, constant = (after.astype(float) @ part for part in map(np.asarray, jax.tree.leaves(layer)[2:]))
    return layer.compose(after=after), Interaction(layer.left, layer.right, out, linear, constant)


def is_built(form):
    return "out" in vars(form)


def assert_same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, atol=1e-4, rtol=1e-5)


@pytest.fixture
def tables(monkeypatch):
    """The tables built during the test, in which nothing may fall back to float64."""
    built, build = [], table.build
    monkeypatch.setattr(table, "build", lambda problem: built.append(problem) or build(problem))
    monkeypatch.setattr(dense, "solve_in_float64", lambda *_: iter(()))
    return built


def test_calling_selecting_and_composing_leave_out_unbuilt():
    form, plain = features()
    x = np.random.default_rng(2).standard_normal((7, 7))
    assert repr(form) == repr(plain)
    assert_same(form(x), plain(x))
    assert_same(form.select([8, 0]), plain.select([8, 0]))
    assert_same(form.compose(before=x, after=np.ones((2, 9))), plain.compose(before=x, after=np.ones((2, 9))))
    assert not is_built(form)
    with pytest.raises(InputError, match="no empty axis"):
        form.select([])
    with pytest.raises(AttributeError, match="outs"):
        _ = form.outs


@pytest.mark.parametrize(
    "use",
    [
        lambda form: form.out,
        lambda form: form.matrices(),
        lambda form: form.homogeneous(),
        lambda form: jax.tree.map(lambda array: 2 * array, form),
        lambda form: jax.tree.map(np.add, form, features()[1]),
        lambda form: dataclasses.replace(form, linear=None),
        lambda form: dataclasses.asdict(form),
        lambda form: pickle.loads(pickle.dumps(form)),
        lambda form: (jax.jit(lambda: form.out)(), form.out),  # what was kept while tracing must be no tracer
        lambda form: jax.grad(lambda form: form(np.ones(7)).sum())(form),
        lambda form: jax.grad(lambda after: form.compose(after=after)(np.ones(7)).sum())(np.ones((20, 9))),
    ],
)
def test_programs_cannot_tell_it_from_a_plain_form(use):
    form, plain = features()
    assert_same(use(form), use(plain))


@pytest.mark.parametrize(
    ("backend", "inputs", "k"), [(backends.CPU, 131, 20), (backends.CPU, 10, 10), (backends.GPU, 70, 5)]
)
def test_one_table_serves_all_parts(backend, inputs, k, tables, monkeypatch):
    monkeypatch.setattr(backends, "current", lambda: backend)
    monkeypatch.setattr(dense, "_BATCH", 16)
    form, plain = features(inputs, hidden=90, inner=8, outputs=45)
    decomposer = Decomposer(form, k, method="dense")
    for outputs in (slice(40), np.array([44, 41])):
        assert_eigenpairs(plain.select(outputs), Spectrum(**decomposer(outputs)._asdict()), 1e-5)
    assert len(tables) == 1
    assert not is_built(form)


def test_without_room_for_the_table_each_matrix_is_built(tables):
    form, plain = features(40, hidden=90, inner=80, outputs=200)
    assert_eigenpairs(plain, decompose(form, 3, method="dense", memory_budget=3e5))
    assert not tables
    assert_eigenpairs(plain, decompose(form, 3, method="dense"))
    assert len(tables) == 1


def test_outputs_that_the_table_would_lose_in_rounding_are_still_right():
    layer = random_form(0, 10, 30, 2)
    out = np.vstack([layer.out, np.zeros(30), np.where(np.arange(30), layer.out[0], 0)]) * [[1], [1e-20], [1], [1]]
    out[0, 0] = 1e-9  # so the first row and the last differ by that alone
    special = [[1, 0, 0, -1], [0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1e30, 0], [1, 1e20, 0, 0]]
    form = Interaction(layer.left, layer.right, out).compose(after=np.tile(special, (6, 1)))
    assert dense.wants_table(Decomposer(form, 2).problem)
    assert_eigenpairs(form, decompose(form, 2, method="dense"))


def test_factors_that_are_not_finite_are_refused():
    after = np.ones((9, 3))
    after[4, 1] = np.nan
    with pytest.raises(InputError, match=r"out holds NaN or infinity, first at \[4, 1\]"):
        decompose(random_form().compose(after=after))
    with pytest.raises(InputError, match="too large for float32"):
        decompose(Interaction([[1]], [[1]], [[1e30]]).compose(after=[[1e30], [1]]))
