import numpy as np
import pytest

from jaxbil import Formula, InputError, boolean
from jaxbil.boolean.codes import consecutive_formula
from jaxbil.boolean.samplers import sample_outputs


@pytest.mark.parametrize(
    ("sampler", "formula", "ones"),
    [
        ("paper", boolean.random_formula(32, 16), {4, 5, 6}),
        ("paper", boolean.random_formula(32, 4, negated=1), {4, 5, 6}),
        ("sparse", boolean.random_formula(16, 8, 2, disjoint=True), {2, 3, 4, 5, 6}),
        ("consecutive", consecutive_formula(32), {6}),
    ],
)
def test_the_papers_samplers(sampler, formula, ones):
    x, y = boolean.sample(formula, 1000, n_inputs=32, sampler=sampler, positives=0.3)
    assert (formula(x) == y).all()
    assert y.sum() == 300
    assert set(x[y].sum(1)) == set(x[~y].sum(1)) == ones


@pytest.mark.parametrize("kind", ["dnf", "cnf"])
def test_the_general_sampler_covers_every_density_and_near_miss(kind):
    formula = boolean.random_formula(32, 8, (2, 3, 4), negated=0.3, kind=kind)
    x, y = boolean.sample(formula, 5000, n_inputs=32)
    assert (formula(x) == y).all()
    assert set(x.sum(1)) >= set(range(2, 31))
    undecided = x[y == (kind == "cnf")]
    for signs in formula.signs(32):
        wrong = (undecided != (signs > 0))[:, signs != 0]
        assert wrong[wrong.sum(1) == 1].sum(0).min() > 20


def test_several_outputs_get_every_combination():
    formulas = [boolean.random_formula(32, 8, disjoint=True, seed=seed) for seed in range(2)]
    x, y = sample_outputs(formulas, 2000, 32, 0)
    assert (np.column_stack([formula(x) for formula in formulas]) == y).all()
    assert np.bincount(y @ [1, 2]).min() > 430
    assert set(x.sum(1)) == {8, 9, 10}


@pytest.mark.parametrize(
    ("text", "sampler", "message"),
    [
        ("x0 | ~x0 & x1 | ~x1", "general", "always true"),
        ("x0 & ~x0", "general", "always false"),
        ("x0 & x1 & x2 & x3", "paper", "needs 6 inputs"),
        (" & ".join(f"x{n}" for n in range(12)), "rare", "almost no inputs"),
    ],
)
def test_what_cannot_be_sampled_is_refused(text, sampler, message):
    with pytest.raises(InputError, match=message):
        boolean.sample(Formula.parse(text), 100, sampler=sampler)
