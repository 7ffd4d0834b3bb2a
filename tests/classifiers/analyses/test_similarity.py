import numpy as np
import pytest
from helpers import random_form
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import decompose


def test_spectrum_similarity_is_qfs_for_orthonormal_vectors():
    a, b = random_form(0), random_form(1, outputs=4)
    assert_allclose(jaxbil.spectrum_similarity(decompose(a), decompose(b)), jaxbil.similarity(a, b), atol=1e-5)
    turned = jaxbil.Spectrum([[2, 1]], [[[0.6, -0.8], [0.8, 0.6]]])
    assert_allclose(
        jaxbil.eigenvector_similarity(turned, jaxbil.Spectrum([[2, 1]], [-np.eye(2)])), [[0.6, 0.6]], atol=1e-6
    )


def test_the_permutation_test_counts_assignments():
    assert jaxbil.permutation_test(np.eye(2, 5), [(0, 0), (1, 1)]) == pytest.approx(1 / 20, abs=0.003)
    assert jaxbil.permutation_test(np.ones((2, 5)), [(0, 0), (1, 1)]) == 1
