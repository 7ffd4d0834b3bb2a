"""The dense solver's path on a CPU, with its fallbacks taken away."""

import numpy as np
import pytest
from helpers import form_with_spectra, random_form, reference_matrices

from jaxbil.tensor.solvers import lapack, tridiagonal

WIDTH = 192
K = 40


def assert_leading_pairs(matrices, dtype, error):
    truths = np.linalg.eigvalsh(matrices)
    found = lapack.leading_pairs(matrices.astype(dtype), K)
    for matrix, truth, values, vectors in zip(matrices, truths, *found, strict=True):
        atol = error * np.abs(truth).max()
        np.testing.assert_allclose(values, np.sort(truth[np.argsort(-np.abs(truth))[:K]]), atol=atol)
        np.testing.assert_allclose(vectors @ matrix, values[:, None] * vectors, atol=atol)
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(K), atol=error)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_ordinary_matrices_need_no_fallback(dtype, error, monkeypatch):
    monkeypatch.delattr(lapack, "_by_inverse_iteration")
    decaying = (-0.9) ** np.arange(WIDTH)
    forms = [random_form(0, WIDTH, 300, 2), form_with_spectra([decaying, np.linspace(1, 2, WIDTH)])]
    assert_leading_pairs(np.concatenate([reference_matrices(form) for form in forms]), dtype, error)


def test_inverse_iteration_parts_the_vectors_of_repeated_eigenvalues(monkeypatch):
    monkeypatch.delattr(lapack, "_from_all_pairs")
    twice = np.linspace(-0.7, 1, WIDTH // 2).repeat(2)
    spectra = [twice, -twice, twice**3, -(twice**3)]
    assert_leading_pairs(reference_matrices(form_with_spectra(spectra)), np.float32, 1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_chain_of_equal_links_has_sine_waves(scale):
    n = 21
    diagonals, besides = np.full((1, n), 0.25 * scale, np.float32), np.full((1, n - 1), scale, np.float32)
    [values], [vectors] = tridiagonal.leading_pairs(diagonals, besides, 6)
    angles = np.pi * np.array([21, 5, 4, 3, 2, 1]) / (n + 1)
    np.testing.assert_allclose(values / scale, 0.25 + 2 * np.cos(angles), atol=2e-6)
    waves = np.sin(angles[:, None] * np.arange(1, n + 1)) * np.sqrt(2 / (n + 1))
    np.testing.assert_allclose(vectors * np.sign(vectors[:, :1]), waves, atol=2e-5)


def test_a_diagonal_matrix_whose_entries_the_bisection_meets_exactly():
    diagonals = np.array([[0, -0.5, 0.25, 1, 0, -0.125, 0.75, 0]], np.float32)
    [values], [vectors] = tridiagonal.leading_pairs(diagonals, np.zeros((1, 7), np.float32), 4)
    np.testing.assert_allclose(values, [-0.5, 0.25, 0.75, 1], atol=2e-7)
    np.testing.assert_allclose(np.abs(vectors), np.eye(8)[[1, 2, 6, 3]], atol=1e-6)
