import jax.numpy as jnp
import numpy as np
import pytest
from helpers import random_form, reference_matrices

from jaxbil import InputError, Interaction, strongest_interactions


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize(("budget", "count"), [(None, 15), (32 * 17**2, 15), (32 * 17**2, 10**6)])
def test_pairs_match_the_whole_matrix(diagonal, budget, count):
    form, dictionary = random_form(), np.random.default_rng(2).standard_normal((101, 7), np.float32)
    whole = dictionary @ reference_matrices(form)[1] @ dictionary.T
    first, second = np.triu_indices(101, 0 if diagonal else 1)
    order = np.argsort(-np.abs(whole[first, second]))[:count]
    pairs = strongest_interactions(form, jnp.int32(1), dictionary, count=count, diagonal=diagonal, memory_budget=budget)
    assert (pairs.first.tolist(), pairs.second.tolist()) == (first[order].tolist(), second[order].tolist())
    np.testing.assert_allclose(pairs.values, whole[first, second][order], rtol=1e-9)


def test_a_zero_output_and_a_single_direction():
    form = Interaction(np.ones((1, 4)), np.ones((1, 4)), [[0]])
    assert strongest_interactions(form, 0).values.tolist() == [0] * 6
    assert strongest_interactions(form, 0, np.ones((1, 4))).values.size == 0


def test_bad_arguments():
    with pytest.raises(InputError, match=r"dictionary must have shape \[directions, inputs=7\]"):
        strongest_interactions(random_form(), 0, np.ones((7, 9)))
    with pytest.raises(InputError, match="dictionary holds NaN"):
        strongest_interactions(random_form(), 0, np.full((9, 7), np.nan))
    with pytest.raises(InputError, match="0 to 2"):
        strongest_interactions(random_form(), 3)
