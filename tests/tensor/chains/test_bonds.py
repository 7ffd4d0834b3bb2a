import subprocess
import sys

import hypothesis
import jax
import numpy as np
import pytest
import tree_reference as reference
from hypothesis import strategies as st
from tree_reference import TERMS, random_chain, regauged

from jaxbil import (
    Chain,
    InputError,
    Interaction,
    bond_spectra,
    class_tree,
    export_model,
    load_classifier,
    save_model,
    tree_similarity,
)
from jaxbil.tensor.chains.centred import at_balance

X = np.random.default_rng(0).standard_normal((5, 3))
SOME_TERMS = [(), TERMS, *((term,) for term in TERMS)]
MEAN = np.array([0.5, -1.0, 2.0])
SINGULAR_ROOT = np.array([[1.0, 0.0], [0.5, 2.0], [0.0, 0.0]])


def assert_same_spectra(ours, expected, tolerance=1e-12):
    for values, wanted in zip(ours, expected, strict=True):
        length = max(len(values), len(wanted))
        values, wanted = (np.pad(each, (0, length - len(each))) for each in (values, wanted))
        np.testing.assert_allclose(values, wanted, rtol=0, atol=tolerance * wanted[0])


def assert_same_outputs(chain, expected, x=X):
    wanted = np.asarray(expected(x))
    np.testing.assert_allclose(chain(x), wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("terms", [(), TERMS])
def test_the_forward_pass_is_the_trees_polynomial_also_under_jit(terms):
    chain = random_chain(0, terms=terms)
    expected = np.stack([reference.forward(chain, x) for x in X])
    np.testing.assert_allclose(chain(X), expected, rtol=1e-4)
    np.testing.assert_allclose(jax.jit(Chain.__call__)(chain, X), expected, rtol=1e-4)


@pytest.mark.parametrize("terms", SOME_TERMS)
@pytest.mark.parametrize("widths", [(3, 4), (3, 4, 3), (4, 2, 5, 3)])
def test_bond_spectra_are_the_squared_singular_values_of_the_explicit_tree(widths, terms):
    chain = random_chain(1, widths, terms)
    for constant in (True, False):
        spectra = bond_spectra(chain, constant=constant)
        assert [len(values) for values in spectra] == [width + (constant and bool(terms)) for width in widths]
        assert_same_spectra(spectra, reference.spectra(chain, constant))


@pytest.mark.parametrize("terms", [(), TERMS])
def test_a_mean_and_a_singular_covariance_give_the_tree_of_the_standardised_input(terms):
    chain = random_chain(2, terms=terms)
    spectra = bond_spectra(chain, mean=MEAN, covariance=SINGULAR_ROOT @ SINGULAR_ROOT.T)
    assert_same_spectra(spectra, reference.spectra(chain, mean=MEAN, root=SINGULAR_ROOT))


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    seed=st.integers(0, 10**6),
    terms=st.sampled_from(SOME_TERMS),
    ranks=st.lists(st.integers(1, 4), min_size=2, max_size=4),
    standardised=st.booleans(),
)
def test_the_error_never_breaks_its_bound(seed, terms, ranks, standardised):
    chain = random_chain(seed, (4,) * len(ranks), terms)
    inputs = {"mean": MEAN, "root": SINGULAR_ROOT} if standardised else {}
    given = {"mean": MEAN, "covariance": SINGULAR_ROOT @ SINGULAR_ROOT.T} if standardised else {}
    narrow = chain.truncate(ranks, **given)
    assert all(width <= rank for width, rank in zip(narrow.widths, ranks, strict=True))
    assert reference.relative_error(chain, narrow, **inputs) <= narrow.error_bound + 1e-5

    tolerance = 0.5 ** (1 + seed % 6)
    narrow = chain.truncate(tolerance=tolerance, **given)
    assert reference.relative_error(chain, narrow, **inputs) <= narrow.error_bound + 1e-5
    assert narrow.error_bound <= tolerance


@pytest.mark.parametrize("terms", SOME_TERMS)
@pytest.mark.parametrize("seed", range(2))
def test_the_inputs_unit_changes_neither_the_narrowing_nor_the_outputs(seed, terms):
    chain = random_chain(seed, (4, 6, 5), terms, hidden=6)
    for request in ({"tolerance": 1e-3}, {"tolerance": 0.4}, {"ranks": [2, 4, 1]}):
        expected = chain.truncate(**request)
        for unit in (255, 1e-4, 1e9):
            narrow = reference.in_units(chain, unit).truncate(**request)
            assert narrow.widths == expected.widths
            assert narrow.error_bound == pytest.approx(expected.error_bound, rel=1e-3, abs=1e-5)
            assert_same_outputs(lambda x, narrow=narrow, unit=unit: narrow(unit * x), expected)


def test_a_small_tolerance_keeps_the_outputs_of_a_net_that_reads_bytes():
    chain = reference.in_units(random_chain(0, (16, 16, 16), ("linear",), inputs=6, hidden=16), 255)
    x = 255 * np.random.default_rng(0).random((20, 6))
    assert_same_outputs(chain.truncate(tolerance=1e-3), chain, x)
    at_unit_size = chain.truncate(tolerance=1e-3, covariance=1)
    assert np.linalg.norm(at_unit_size(x) - chain(x)) > 0.25 * np.linalg.norm(chain(x))


@pytest.mark.parametrize("terms", [TERMS, ("linear",), ("constant",), ("embed_bias",)])
@pytest.mark.parametrize("widths", [(3, 4), (3, 4, 3), (3, 3, 3, 3)])
def test_the_default_bound_holds_for_inputs_of_any_size(widths, terms):
    chain = random_chain(10, widths, terms, inputs=2)
    for ranks in ([1, *widths[1:]], [2] * len(widths), [*widths[:-1], 1]):
        narrow = chain.truncate(ranks)
        for size in (0.03, 0.3, 1, 3, 1e3):
            assert reference.relative_error(chain, narrow, root=size * np.eye(2)) <= narrow.error_bound + 1e-3


@pytest.mark.parametrize("terms", [TERMS, ("linear",), ("constant",)])
def test_a_chain_that_reads_bytes_has_no_spectra_or_tree_until_the_inputs_size_is_given(terms):
    chain = random_chain(11, terms=terms)
    in_bytes = reference.in_units(chain, 255)
    assert at_balance(in_bytes, None, None)[1].variance == pytest.approx(reference.balanced_size(in_bytes) ** 2)
    for measure in (bond_spectra, class_tree):
        with pytest.raises(InputError, match="seems to read larger numbers.*covariance"):
            measure(in_bytes)
    assert_same_spectra(bond_spectra(in_bytes, covariance=255**2), bond_spectra(chain), 1e-5)


def test_a_negligible_linear_term_adds_no_direction_to_a_spectrum():
    noise = 1e-6 * np.random.default_rng(0).standard_normal((1, 3))
    chain = Chain(np.eye(3), [Interaction([[1, 0, 0]], [[0, 1, 0]], [[2]], linear=noise)], [[1]])
    np.testing.assert_allclose(bond_spectra(chain, constant=False)[0], [1, 1, 0], atol=1e-9)


def test_a_chain_is_balanced_by_the_degrees_that_it_has():
    """The output is x + x y² / 64, so the fourth degree, which two layers could give, is missing."""
    first = Interaction([[0, 1]], [[0, 1]], [[0], [1]], linear=[[1, 0], [0, 0]])
    chain = Chain(np.eye(2), [first, Interaction([[1, 0]], [[0, 1]], [[1 / 64]], linear=[[1, 0]])], [[1]])
    assert reference.balanced_size(chain) == pytest.approx(8)
    assert at_balance(chain, None, None)[1].variance == pytest.approx(64)


def test_degrees_too_unequal_to_weigh_are_refused_until_the_inputs_size_is_given():
    chain = random_chain(0, (4,) * 8)
    with pytest.raises(InputError, match="how large its inputs are.*covariance=1"):
        chain.truncate(2)
    assert chain.truncate(2, covariance=1).widths == (2,) * 8


def test_the_bound_counts_each_copy_of_a_bond_and_is_exact_for_the_last():
    chain = random_chain(3, (3, 4, 3), outputs=3)
    first, _, last = reference.spectra(chain, constant=False)
    bound = chain.truncate([2, 4, 3], covariance=1).error_bound
    assert bound == pytest.approx(np.sqrt(4 * first[2:].sum() / last.sum()))
    narrow = chain.truncate([3, 4, 1], covariance=1)
    assert narrow.error_bound == pytest.approx(reference.relative_error(chain, narrow), rel=1e-5)
    np.testing.assert_allclose(narrow(np.zeros(3)), chain(np.zeros(3)), rtol=1e-5)


def test_a_tolerance_drops_the_cheapest_dimensions_first():
    """The two outputs are x² + 0.1 y² and 0.2 x². Dropping y costs 2 * 0.01, and the second output about 0.0004."""
    chain = Chain(np.eye(2), [Interaction(np.eye(2), np.eye(2), [[1, 0.1], [0.2, 0]])], np.eye(2))
    widths = [chain.truncate(tolerance=tolerance).widths for tolerance in (0, 0.01, 0.05, 0.2)]
    assert widths == [(2, 2), (2, 2), (2, 1), (1, 1)]


@pytest.mark.parametrize("terms", [(), TERMS])
def test_a_narrow_net_hidden_in_a_wide_one_comes_back_at_its_true_widths(terms):
    """Of the wide bonds' other directions, some are written and never read, and the rest read and never written."""
    true_widths = (3, 5, 4, 2)
    narrow = random_chain(4, true_widths, terms, inputs=12, hidden=8, outputs=4)
    generator = np.random.default_rng(5)
    rotations = [np.linalg.qr(generator.standard_normal((24, 24))).Q for _ in true_widths]
    planted = regauged(narrow, [rotation[:, :width] for rotation, width in zip(rotations, true_widths, strict=True)])

    def unread(bond, columns):
        return rotations[bond][:, 8:16] @ generator.standard_normal((8, columns))

    def unwritten(bond, rows):
        return generator.standard_normal((rows, 8)) @ rotations[bond][:, 16:].T

    layers = [
        Interaction(f.left + unwritten(n, 8), f.right + unwritten(n, 8), f.out + unread(n + 1, 8), f.linear, f.constant)
        for n, f in enumerate(planted.layers)
    ]
    biases = {"embed_bias": planted.embed_bias, "head_bias": planted.head_bias}
    hidden = Chain(planted.embed + unread(0, 12), layers, planted.head + unwritten(3, 4), **biases)
    assert np.linalg.matrix_rank(hidden.embed) > 3

    found = hidden.truncate(tolerance=1e-4)
    assert found.widths == true_widths
    assert_same_outputs(found, narrow, generator.standard_normal((5, 12)) / 3)


@pytest.mark.parametrize("terms", [(), TERMS])
@pytest.mark.parametrize(
    "scales",
    [[[1e-9, 1, 1e9], [1e12, 1e-12, 1, 1e3], [1e-6, 1e6, 1]], [[1e18] * 3, [1e-15] * 4, [1e15] * 3]],
    ids=["within bonds", "between bonds"],
)
def test_very_unequal_scales_change_nothing(scales, terms):
    chain = random_chain(6, terms=terms)
    scaled = regauged(chain, [np.diag(bond) for bond in scales])
    assert_same_spectra(bond_spectra(scaled), bond_spectra(chain), 1e-5)
    assert_same_outputs(scaled.truncate(2), chain.truncate(2))
    assert_same_outputs(scaled.truncate(tolerance=0), chain)


def test_a_bond_may_be_mixed_at_very_unequal_scales_in_float64():
    with jax.enable_x64():
        chain = random_chain(6, (3, 3, 3))
        mixing = np.linalg.qr(X[:3]).Q @ np.diag([1e4, 1, 1])
        assert_same_spectra(bond_spectra(regauged(chain, [mixing] * 3)), bond_spectra(chain), 1e-6)


def test_coefficients_that_underflow_are_refused_until_the_inputs_scale_is_given():
    square = Interaction(np.eye(2), np.eye(2), np.eye(2))
    chain = Chain(np.eye(2) / 1000, [square] * 6, np.eye(2))
    for measure in (bond_spectra, class_tree, lambda chain: chain.truncate(2), lambda c: tree_similarity(c, c)):
        with pytest.raises(InputError, match="underflow float64.*covariance"):
            measure(chain)
    assert_same_outputs(chain.truncate(2, covariance=1e6 * np.eye(2)), chain, [1000, 1001])


@pytest.mark.parametrize("terms", [(), TERMS])
def test_a_stored_chain_comes_back_with_the_same_tree(terms, tmp_path):
    chain = random_chain(0, terms=terms)
    export_model(chain, tmp_path / "chain.safetensors")
    save_model(chain, tmp_path / "chain")
    for name in ("chain.safetensors", "chain"):
        np.testing.assert_array_equal(reference.tree(load_classifier(tmp_path / name).chain()), reference.tree(chain))


def test_a_large_bias_does_not_drown_the_spectra_without_the_constant():
    chain = random_chain(7, terms=())
    biased = Chain(chain.embed, chain.layers, chain.head, head_bias=[1e12, -1e12])
    assert_same_spectra(bond_spectra(biased, constant=False), bond_spectra(chain))
    assert biased.truncate(tolerance=0.01).widths == chain.truncate(tolerance=0.01).widths


def test_directions_that_hold_nothing_are_not_kept_whatever_the_ranks():
    chain = random_chain(8, (6, 12, 5), terms=(), inputs=2, hidden=9)
    narrow = chain.truncate(100)
    assert narrow.widths[:2] == (2, 3)  # two inputs have three products
    assert_same_outputs(narrow, chain, X[:, :2])


def test_a_chain_with_a_zero_layer_is_a_constant():
    chain = random_chain(9)
    zero = Interaction(np.zeros((2, 3)), np.ones((2, 3)), np.ones((4, 2)), constant=np.ones(4))
    constant = Chain(chain.embed, [zero, chain.layers[1]], chain.head)
    assert not np.concatenate(bond_spectra(constant, constant=False)).any()
    narrow = constant.truncate(tolerance=0.1)
    assert narrow.widths == (1, 1, 1)
    assert_same_outputs(narrow, constant)


def test_bad_chains_and_requests_are_named():
    chain = random_chain(0)
    first, second = chain.layers
    diverged = Chain(chain.embed, [first, Interaction(second.left * np.nan, second.right, second.out)], chain.head)
    huge = Interaction([[1e30]], [[1e30]], [[1e30]])
    for call, message in [
        (lambda: Chain(chain.embed, first, chain.head), "list of one or more"),
        (lambda: Chain(chain.embed, [first, chain.head], chain.head), r"layers\[1\] is a"),
        (
            lambda: Chain(chain.embed, [first, first], chain.head),
            r"layers\[1\] reads 3 numbers, but layers\[0\] gives 4",
        ),
        (lambda: Chain(chain.embed, [first], chain.head), "head must have shape"),
        (lambda: chain.truncate(), "either ranks or tolerance"),
        (lambda: chain.truncate(2, tolerance=0.1), "either ranks or tolerance"),
        (lambda: chain.truncate([2, 2]), "one number, or 3"),
        (lambda: chain.truncate([2, 0, 2]), r"ranks\[1\] must be a whole number"),
        (lambda: chain.truncate(0.01), "ranks must be a whole number"),
        (lambda: chain.truncate(tolerance=5), "from 0 to below 1"),
        (lambda: bond_spectra(chain.embed), "must be a Chain"),
        (lambda: bond_spectra(chain, mean=[1, 2]), "mean must have shape"),
        (lambda: bond_spectra(chain, covariance=-np.eye(3)), "no negative eigenvalue"),
        (lambda: bond_spectra(chain, covariance=0), "variance, above zero"),
        (lambda: bond_spectra(diverged), r"chain.layers\[1\].left holds NaN"),
        (lambda: bond_spectra(Chain([[1]], [huge] * 3, [[1]])), "overflow float64"),
        (lambda: chain.truncate([[1, 2], [3], [1]]), r"ranks\[0\] must be a whole number"),
        (lambda: bond_spectra(jax.tree.map(lambda array: array[None], chain)), "one at a time"),
        (lambda: jax.jit(bond_spectra)(chain), "outside jit"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_scipys_blas_loads_only_with_the_first_pass_and_then_gets_one_thread():
    code = """
import sys, threadpoolctl
from jaxbil import Chain, Interaction
from jaxbil.tensor.chains.passes import threads_for
assert "scipy.linalg" not in sys.modules
with threads_for(Chain([[1]], [Interaction([[1]], [[1]], [[1]])], [[1]])):
    import scipy.linalg
    assert all(pool["num_threads"] == 1 for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
