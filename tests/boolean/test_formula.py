import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbil import Formula, InputError, boolean

ALL = np.array(list(itertools.product([0, 1], repeat=4)))
TEXTS = st.recursive(
    st.sampled_from(["x0", "x1", "x2", "x3", "True", "False"]),
    lambda inner: (
        st.builds("not {}".format, inner) | st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=8,
)


def truth_table(text):
    return [bool(eval(text, {f"x{n}": bit for n, bit in enumerate(row)})) for row in ALL]


@pytest.mark.parametrize(
    "text",
    [
        "x0&x3|x1&~x2",
        "(X_0 AND x3) Or [x_{1} and NOT x2]",
        "(x₀ \N{LOGICAL AND} x₃) \N{LOGICAL OR} (x1 \N{LOGICAL AND} ¬x2)",
        "\ufeff x0 && x3 ||\n x1\N{NO-BREAK SPACE}&& !x2",
        r"x_0 \wedge x_3 \vee \neg(\neg x_1 \vee x_2)",
    ],
)
def test_spellings(text):
    assert str(Formula.parse(text)) == "(x0 & x3) | (x1 & ~x2)"


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("x0 & ", 6),
        ("x0 x1", 4),
        ("(x0 | x1", 9),
        ("x0 & y", 6),
        ("x0) ", 3),
        ("", 1),
        ("x0 ^ x1", 4),
        ("x1²", 1),
        ("x0 | x99999", 6),
        ("(" * 200, 101),
    ],
)
def test_errors_point_at_the_column(text, column):
    with pytest.raises(InputError, match=f"at column {column} ") as caught:
        Formula.parse(text)
    assert str(caught.value).endswith("\n  " + " " * min(60, column - 1) + "^")


@settings(max_examples=150)
@given(TEXTS, TEXTS)
def test_meaning_and_equality_match_the_truth_table(first, second):
    a, b = Formula.parse(first), Formula.parse(second)
    assert a(ALL).tolist() == Formula.parse(str(a))(ALL).tolist() == (~(~a)(ALL)).tolist() == truth_table(first)
    assert (a == b) == (truth_table(first) == truth_table(second))
    assert a != ~a
    # Row by row, as a DNF and as a CNF.
    rows = [[[(n, bit) for n, bit in enumerate(row)] for row in ALL[a(ALL) == value]] for value in (True, False)]
    assert len({a, Formula(rows[0]), ~Formula(rows[1])}) == 1


@settings(max_examples=200)
@given(st.text("x_019{}()&|~! ¬₁²andort\\\0", max_size=20))
def test_any_text_parses_or_is_refused(text):
    try:
        formula = Formula.parse(text)
    except InputError as error:
        assert "column" in str(error)
    else:
        assert Formula.parse(str(formula)) == formula


def test_an_explosive_formula_is_refused_at_once():
    pairs = [" & ".join(f"(x{n} | x{n + 1})" for n in range(start, start + 60, 2)) for start in range(0, 360, 60)]
    with pytest.raises(InputError, match="Simplify"):
        Formula.parse(" | ".join(pairs))


def test_equality_sees_one_input_in_a_billion():
    wide = boolean.random_formula(32, 64)
    assert wide == Formula(wide.clauses[::-1])
    assert wide != Formula([*wide.clauses, [(n, False) for n in range(32)]])


def test_random_families():
    assert {sum(not value for _, value in clause) for clause in boolean.random_formula(32, 20, negated=1).clauses} == {
        1
    }
    assert sorted(v for clause in boolean.random_formula(16, 8, 2, disjoint=True).clauses for v, _ in clause) == list(
        range(16)
    )
    assert set(map(len, boolean.random_formula(32, 20, (1, 3), kind="cnf").clauses)) == {1, 3}
    with pytest.raises(InputError, match="at most 5"):
        boolean.random_formula(5, 6)
