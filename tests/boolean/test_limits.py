import numpy as np
import pytest

import jaxbil
from jaxbil import Formula, InputError, boolean
from jaxbil.data import samplers
from jaxbil.experiments.boolean import study


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clauses": (8, 30_000)}, "clauses is 30,000.*at most 4,096"),
        ({"clauses": 3000, "family": "pairs"}, "need 6,000 inputs"),
        ({"clauses": 10**12, "family": "or"}, "at most 4,096"),
        ({"hidden": 10**15}, "Lower hidden"),
        ({"hidden": 10**6, "model": "deep"}, "Lower hidden"),
        ({"hidden": 10**6, "examples": 10**6}, "Lower (hidden|examples)"),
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
    monkeypatch.setattr("jaxbil.logic.formula._MOST_STEPS", 9)
    with pytest.raises(InputError, match="over 9 steps"):
        boolean.sample(formula, 10)


def test_sampling_in_blocks_draws_the_same_rows(monkeypatch):
    formula = boolean.random_formula(16, 20, negated=1)
    whole, _ = boolean.sample(formula, 300)
    monkeypatch.setattr(samplers, "_BLOCK_COMPARISONS", 100)
    np.testing.assert_array_equal(boolean.sample(formula, 300)[0], whole)
