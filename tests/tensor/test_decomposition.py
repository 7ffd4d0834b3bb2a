import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_eigenpairs, form_with_spectra, random_form, reference_matrices
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbil import InputError, Interaction, decompose
from jaxbil.runtime import backends
from jaxbil.tensor.decomposition import Decomposer, cost
from jaxbil.tensor.solvers import dense, lanczos, lapack

METHODS = ["dense", "iterative"]
WIDTH = 192


def remove_fallbacks(patch, method):
    """They would otherwise hide a broken fast path."""
    patch.setattr(dense, "solve_in_float64", lambda *_: iter(()))
    if method == "iterative":
        patch.setattr(dense, "solve", lambda *_: iter(()))


@pytest.fixture
def only(monkeypatch):
    return functools.partial(remove_fallbacks, monkeypatch)


def leaders(*values, rest=0.5):
    return np.concatenate([values, np.linspace(-rest, rest, WIDTH - len(values))])


HARD = {
    "repeated": leaders(1, 1, 1, 0.9),
    "repeated past k": leaders(*[-1] * 6),
    "repeated second": leaders(1, -0.8, -0.8, 0.7),
    "clustered": leaders(1, 0.9999, 0.999, 0.998, 0.997),
    "opposite pairs": leaders(1, -1, 0.8, -0.8),
    "negative top": leaders(-1, 0.7, -0.6),
    "rank one": leaders(-1, rest=0),
    "rank two": leaders(1, -1, rest=0),
    "zero": leaders(rest=0),
    "identity": np.ones(WIDTH),
    "just above a plateau": leaders(1.008, *[1] * (WIDTH // 2)),
    "just above the identity": leaders(1.008, *[1] * (WIDTH - 1)),
    "slow end wins": np.concatenate([[1, 0.99, 0.98], np.linspace(-1.01, 0, WIDTH - 3) ** 3]),
    "wide plateau": leaders(*[1] * (WIDTH // 2)),
    "steep": 0.01 ** np.arange(WIDTH) * (np.arange(WIDTH) < 10),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("k", [1, 3])
def test_hard_spectra(method, k, only):
    only(method)
    for seed in range(3):
        form = form_with_spectra(list(HARD.values()), seed)
        assert_eigenpairs(form, decompose(form, k, method=method))


@pytest.mark.parametrize("method", METHODS)
def test_hard_spectra_as_an_accelerator_solves_them(method, only, monkeypatch):
    only(method)
    monkeypatch.setattr(backends, "current", lambda: backends.GPU)
    for seed in range(3):
        form = form_with_spectra(list(HARD.values()), seed)
        assert_eigenpairs(form, decompose(form, 3, method=method))


def test_many_eigenvectors_of_hard_spectra(only):
    only("dense")
    assert lapack.applies(WIDTH, 48)
    form = form_with_spectra(list(HARD.values()))
    assert_eigenpairs(form, decompose(form, 48, method="dense"), 2e-5)


@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), levels=st.integers(1, 40), jitter=st.sampled_from([0, 1e-5, 1e-3, 1e-2]))
def test_random_clustered_spectra(seed, levels, jitter):
    rng = np.random.default_rng(seed)
    values = rng.choice(rng.standard_normal(levels), (len(HARD), WIDTH), p=rng.dirichlet(np.full(levels, 0.3)))
    values[0] = HARD["negative top"]
    form = form_with_spectra(values + jitter * rng.standard_normal(values.shape), seed)
    with pytest.MonkeyPatch.context() as patch:
        remove_fallbacks(patch, "iterative")
        spectrum = decompose(form, 3, method="iterative")
    # Lanczos may give up on a tight cluster, which the first is not. What it calls converged must be right.
    solved = np.asarray(spectrum.converged).all(1)
    assert solved[0]
    solved_form = Interaction(form.left, form.right, np.asarray(form.out)[solved])
    assert_eigenpairs(solved_form, jax.tree.map(lambda array: np.asarray(array)[solved], spectrum))


@pytest.mark.slow
@pytest.mark.parametrize("backend", [backends.CPU, backends.GPU], ids=lambda backend: backend.name)
def test_small_residuals_alone_overlook_eigenvalues_and_the_risk_bound_does_not(backend, only, monkeypatch):
    only("iterative")
    monkeypatch.setattr(backends, "current", lambda: backend)
    values = np.random.default_rng(0).standard_normal((200, WIDTH)) * 0.003 + np.arange(WIDTH) % 8 / 7
    form, expected = form_with_spectra(values), -np.sort(-values)[:, :2]

    def errors(**options):
        return np.abs(decompose(form, 2, method="iterative", **options).values - expected) / expected[:, :1]

    assert errors(risk=0.999).max() > 1e-3 > errors().max()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("inputs", "hidden", "outputs", "k"),
    [
        (1, 1, 1, 1),
        (6, 9, 2, 6),
        (24, 3, 3, None),
        (24, 3, 3, 9),
        (90, 20, 3, 2),
        (12, 20, 50, 2),
        (200, 150, 2, 8),
    ],
)
def test_shapes(method, inputs, hidden, outputs, k, only):
    form = random_form(0, inputs, hidden, outputs)
    only(method if inputs >= 90 else "dense")  # a narrow form leaves Lanczos too few steps
    spectrum = decompose(form, k, method=method)
    assert spectrum.vectors.shape == (outputs, k or inputs, inputs)
    assert_eigenpairs(form, spectrum)


@pytest.mark.parametrize("method", METHODS)
def test_scales_precisions_and_tolerances(method, only):
    only(method)
    form = random_form(0, WIDTH, 256, len(HARD))
    per_unit = 10.0 ** np.linspace(-12, 12, 256)[:, None]
    variants = [
        Interaction(form.left, form.right, form.out * 10.0 ** np.linspace(-12, 12, len(HARD))[:, None]),
        Interaction(form.left * 1e-12, form.right * 1e-12, form.out * 1e-12),
        Interaction(form.left * 1e12, form.right * 1e12, form.out),
        Interaction(form.left * per_unit, form.right / per_unit, form.out),
        Interaction(*(array.astype(jnp.bfloat16) for array in (form.left, form.right, form.out))),
    ]
    for variant in variants:
        assert_eigenpairs(variant, decompose(variant, 3, method=method))
    assert_eigenpairs(form, decompose(form, 3, method=method, tolerance=1e-5), 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_small_differences_of_large_terms(method):
    form = random_form(0, 40, 30, 2)
    right = np.vstack([form.right, form.right + 1e-6 * form.left])
    difference = Interaction(np.tile(form.left, (2, 1)), right, np.hstack([form.out, -form.out]))
    assert_eigenpairs(difference, decompose(difference, 2, method=method))


@pytest.mark.parametrize("method", METHODS)
def test_float64_stays_float64(method, only):
    only(method)
    with jax.enable_x64():
        form = form_with_spectra([leaders(1, -0.9)])
        values = decompose(form, 2, method=method, tolerance=1e-10).values
        np.testing.assert_allclose(values, [[1, -0.9]], rtol=1e-12)


@pytest.mark.parametrize("hidden", [20, 50])  # the first is solved within its span
def test_float32_stays_float32(hidden):
    form = random_form(0, 90, hidden)
    with jax.enable_x64():
        spectrum = decompose(form, 2)
    assert {array.dtype for array in (spectrum.values, spectrum.vectors, spectrum.residuals)} == {np.dtype("float32")}


def test_unconverged_outputs_are_solved_densely_or_flagged(monkeypatch, caplog, only):
    monkeypatch.setattr(lanczos, "_most_steps", lambda problem: 4)
    form = form_with_spectra([HARD["rank two"], leaders(rest=1)])
    assert_eigenpairs(form, decompose(form, 2, method="iterative"))
    only("iterative")
    spectrum = decompose(form, 2, method="iterative")
    assert spectrum.converged.tolist() == [[True, True], [False, False]]
    assert "missed the tolerance" in caplog.text


def test_a_tolerance_below_float32_is_flagged():
    assert not decompose(random_form(), 2, tolerance=1e-12).converged.any()


@pytest.mark.parametrize("method", METHODS)
def test_uneven_chunks_compile_once(method, compilations, only):
    only(method)
    form = random_form(0, 61, 70, 37)
    assert_eigenpairs(form, decompose(form, 2, method=method, memory_budget=4e5))
    assert compilations.count("_solve_chunk") == 1


def test_the_cost_model_chooses_by_size_and_backend(monkeypatch):
    def iterates(inputs, hidden, outputs, k):
        rng = np.random.default_rng(0)
        form = Interaction(*rng.standard_normal((2, hidden, inputs), np.float32), np.ones((1, hidden)))
        return Decomposer(form, k, outputs=outputs, memory_budget=2**33).solvers[0] is lanczos.solve

    assert iterates(1024, 2048, 256, 2)
    assert not any([iterates(1024, 2048, 256, 200), iterates(1024, 2048, 1, 2), iterates(64, 64, 256, 2)])
    monkeypatch.setattr(backends, "current", lambda: backends.GPU)
    assert [iterates(1024, 2048, outputs, 2) for outputs in (256, 8192)] == [False, True]
    monkeypatch.setattr(backends, "current", lambda: backends.TPU)
    assert iterates(1024, 2048, 256, 2)


@pytest.mark.parametrize("backend", [backends.CPU, backends.GPU], ids=lambda backend: backend.name)
@pytest.mark.parametrize("k", [2, 60])
def test_sizes_alone_give_the_cost_of_the_solver_that_runs(backend, k, monkeypatch):
    monkeypatch.setattr(backends, "current", lambda: backend)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    features = random_form(0, 256, 512, 256).compose(after=np.ones((4096, 256), np.float32))
    decomposer = Decomposer(features, k, memory_budget=2**33)
    solver = lanczos if decomposer.solvers[0] is lanczos.solve else dense
    assert cost(4096, 512, 256, k, 2**33) == solver.cost(decomposer.problem)


def test_narrow_hidden_layers_need_no_wide_matrix():
    form = random_form(0, 20_000, 2, 1)
    spectrum = decompose(form, 2, memory_budget=1e5)
    basis = np.linalg.qr(np.vstack([form.left, form.right]).T.astype(np.float64))[0]
    truth = np.linalg.eigvalsh(reference_matrices(form.compose(before=basis)))[0]
    np.testing.assert_allclose(spectrum.values[0], truth[np.argsort(-np.abs(truth))[:2]], rtol=1e-4)


@pytest.mark.parametrize("part", ["left", "right", "out"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(part, bad):
    factors = {name: np.ones((3, 3)) for name in ("left", "right", "out")}
    factors[part][1, 2] = bad
    with pytest.raises(InputError, match=rf"{part} holds NaN or infinity, first at \[1, 2\]"):
        decompose(Interaction(**factors))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be a whole number from 1 to 7"),
        ({"k": 8}, "from 1 to 7"),
        ({"k": 2.0}, "whole number"),
        ({"method": "dens"}, "Did you mean 'dense'"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"memory_budget": "2GB"}, "number of bytes"),
        ({"memory_budget": 100}, "Raise memory_budget"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        decompose(random_form(), **arguments)


def test_values_past_float32_and_tracing_are_refused():
    with pytest.raises(InputError, match="float32 cannot hold"):
        decompose(Interaction([[1e20]], [[1e20]], [[1]]))
    with pytest.raises(InputError, match="outside jit"):
        jax.jit(decompose)(random_form())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU calls LAPACK")
def test_a_cpu_gives_lapack_one_matrix_at_a_time():
    """Batched calls from several threads deadlock in XLA's thread pool."""
    form = random_form()
    program = jax.jit(backends.CPU.eigh).lower(form.matrices()).as_text()
    [call] = [line for line in program.splitlines() if "@lapack_" in line]
    assert "(tensor<7x7xf32>)" in call
