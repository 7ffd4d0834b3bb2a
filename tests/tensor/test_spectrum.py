import jax
import numpy as np
import pytest
from helpers import form_with_spectra, random_form, reference_matrices
from numpy.testing import assert_allclose

from jaxbil import InputError, Interaction, Spectrum, decompose, effective_rank


def test_a_product_has_two_opposite_eigenvalues():
    spectrum = decompose(Interaction([[1, 0]], [[0, 1]], [[2]]))
    assert_allclose(spectrum.values, [[1, -1]], atol=1e-6)
    assert_allclose(spectrum.vectors * np.sqrt(2), [[[1, 1], [1, -1]]], atol=1e-6)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_effective_rank_of_known_spectra(scale):
    values = np.array([[5, 0, 0, 0], [1, -1, 1, -1], [3, -1, 0, 0], [0, 0, 0, 0]]) * scale
    assert_allclose(effective_rank(decompose(form_with_spectra(values))), [1, 4, 1.6, np.nan], rtol=1e-5)


def test_effective_rank_refuses_a_truncated_spectrum():
    for spectrum in (decompose(random_form(), 3), decompose(random_form()).truncate(3)):
        with pytest.raises(InputError, match="truncated to 3 of 7"):
            effective_rank(spectrum)


def test_spectrum_and_affine_part_add_up_to_the_form():
    form, x = random_form(affine=True), np.random.default_rng(0).standard_normal((4, 7))
    assert_allclose(decompose(form)(x), form(x), atol=1e-4)
    assert_allclose(decompose(form, 2).interaction()(x), decompose(form).truncate(2)(x), atol=1e-4)


def test_truncation_keeps_the_largest_of_either_sign():
    form = Interaction(np.eye(3), np.eye(3), [[1, -3, 2], [4, 1, 5]])
    assert_allclose(
        reference_matrices(decompose(form, 2).interaction()), [np.diag([0, -3, 2]), np.diag([4, 0, 5])], atol=1e-6
    )


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_the_gradient_of_effective_rank_beside_a_zero_output(scale):
    def first_rank(values):
        return effective_rank(Spectrum(values, [np.eye(2)] * 2))[0]

    gradient = jax.grad(first_rank)(scale * np.array([[3.0, -1.0], [0.0, 0.0]]))
    # By hand, from (a - b)^2 / (a^2 + b^2).
    assert_allclose(gradient * scale, [[-0.16, -0.48], [0, 0]], rtol=1e-5)
