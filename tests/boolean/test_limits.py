import numpy as np
import pytest

import jaxbil
from jaxbil import Formula, InputError, boolean
from jaxbil.boolean import samplers
from jaxbil.boolean.study import study


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clauses": (8, 30_000)}, "clauses is 30,000.*at most 4,096"),
        ({"clauses": 3000, "family": "pairs"}, "need 6,000 inputs"),
        ({"clauses": 10**12, "family": "or"}, "at most 4,096"),
        ({"hidden": 10**15}, "Lower hidden"),
        ({"hidden": 10**6, "model": "deep"}, "Lower hidden"),
        ({"hidden": 10**6, "examples": 10**6}, "Lower (hidden|examples)"),
        ({"outputs": (1, 2), "positives": 0.9}, "Set positives=0.5"),
        ({"outputs": 2, "sampler": "dense"}, "leave sampler out"),
        ({"examples": 10**11}, "Lower examples"),
        ({"epochs": 10**12, "track_emergence": True}, "Lower hidden or epochs"),
        ({"seeds": range(10_000), "hidden": (8, 16), "clauses": (2, 4)}, "40,000 nets.*at most 20,000"),
        ({"seeds": 0, "hidden": range(1, 1002), "examples": 64}, "1,001 combinations"),
        ({"formula": "x0 & x" + "9" * 5000}, "x0 to x4095"),
        ({"formula": " | ".join(f"x{n % 99} & x{n // 99}" for n in range(20_000))}, "over 4,096 clauses"),
        ({"formula": "x0 | " * 10**6}, "at most 4,000,000 characters"),
    ],
)
def test_a_huge_run_is_refused_before_any_sampling(settings, message, tmp_path, monkeypatch):
    monkeypatch.setattr(study, "sample_data", lambda *arguments: pytest.fail("it began to sample"))
    with pytest.raises((InputError, jaxbil.ConfigError), match=message):
        jaxbil.run_experiment(jaxbil.BooleanConfig(**settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: boolean.random_formula(10**12, 2), "from 1 to 4096"),
        (lambda: boolean.random_formula(4096, 10**8), "at most 2,000,000"),
        (lambda: boolean.random_formula(4096, 4000, 2000), "at most 2,000,000"),
        (lambda: boolean.random_formula(4096, 400_000, 2, negated=0.5), "at most 32,768"),
        (lambda: boolean.random_formula(8, 2, negated=1.5), "a chance, or a count"),
        (lambda: Formula.parse("x0|" * 10**6), "variables, signs and brackets"),
        (lambda: Formula.parse("x0").signs(10**13), "this machine has"),
        (lambda: boolean.correlated_pairs(np.ones((2, 10**6))), "this machine has"),
        (lambda: jaxbil.recover_formula(jaxbil.BooleanNet.from_weights(np.ones((1, 5000)), [0], [1])), "at most 4,096"),
        (lambda: boolean.sample("x0 & x1", 10**12), "rows times clauses"),
        (lambda: boolean.sample("x0 & x1", 10**10, n_inputs=4096), "this machine has"),
        (lambda: boolean.sample("x0 & x1", 10, n_inputs=10**12), "this machine has"),
    ],
)
def test_huge_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_search_for_a_constant_gives_up(monkeypatch):
    formula = Formula.parse("x0 & x1 | ~x0 & x1 | x0 & ~x1 | ~x0 & ~x1")
    assert (formula.constant(), (~formula).constant(), Formula.parse("x0").constant()) == (True, False, None)
    monkeypatch.setattr("jaxbil.boolean.formula.MOST_STEPS", 9)
    with pytest.raises(InputError, match="over 9 steps"):
        boolean.sample(formula, 10)
    for constant in (Formula([[]]), Formula([], "cnf")):
        with pytest.raises(InputError, match="equivalent takes over 9 steps"):
            assert formula == constant
    with pytest.raises(InputError, match="constant takes over 9 steps"):
        boolean.random_formula(8, 20, 2, negated=0.5)
    assert boolean.random_formula(16, 200, negated=1).constant() is None  # which needs no search


def test_sampling_in_blocks_draws_the_same_rows(monkeypatch):
    formula = boolean.random_formula(16, 20, negated=1)
    whole, _ = boolean.sample(formula, 300)
    monkeypatch.setattr(samplers, "_BLOCK_COMPARISONS", 100)
    np.testing.assert_array_equal(boolean.sample(formula, 300)[0], whole)
