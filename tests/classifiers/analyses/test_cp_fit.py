import numpy as np
import pytest
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import Interaction


@pytest.mark.slow
def test_a_cp_fit_finds_hidden_factors_and_reports_its_true_error():
    few = random_form(inputs=20, hidden=3, outputs=4, affine=True)
    spread = Interaction(np.tile(few.left, (2, 1)), np.tile(few.right, (2, 1)), np.tile(few.out, 2) / 2, few.linear)
    for rank, bounds in ((3, (0, 0.01)), (1, (0.2, 1))):
        fit, error = jaxbil.fit_cp(spread, rank, steps=400)
        true = np.linalg.norm(reference_matrices(fit) - reference_matrices(few)) / np.linalg.norm(
            reference_matrices(few)
        )
        assert error == pytest.approx(true, abs=2e-3)
        assert bounds[0] <= true < bounds[1]
        assert fit.n_hidden == rank
        assert_allclose(fit.linear, few.linear)


def test_the_error_of_a_close_cp_fit_is_its_measured_one():
    form = jaxbil.Interaction(*np.random.default_rng(0).standard_normal((3, 1, 1)))
    fit, error = jaxbil.fit_cp(form, 1, steps=2, restarts=1)
    assert error == pytest.approx(abs(float(fit.matrices().item()) / form.matrices().item() - 1), abs=1e-6)
    assert error > 1e-5
