import itertools

import numpy as np
import pytest
from boolean_nets import hand_built
from numpy.testing import assert_allclose

from jaxbil import BooleanNet, Formula, InputError, boolean, recover_formula
from jaxbil.boolean.formula import from_signs
from jaxbil.boolean.net import Oracle, make_embedding
from jaxbil.boolean.recovery import by_queries
from jaxbil.boolean.recovery.evidence import ExpectedNet, clause_chances, explained_away
from jaxbil.boolean.recovery.from_weights import Reading
from jaxbil.boolean.recovery.recover import Recovered

MAJORITY = BooleanNet.from_weights(np.ones((1, 11)), [-5], [2], [-1])


def read(net, **options):
    return recover_formula(net, method="weights", **options)


def test_the_closed_form_is_near_the_mean_over_all_inputs():
    rng = np.random.default_rng(0)
    w1, b1, w2 = rng.normal(size=(6, 14)), rng.normal(size=6), rng.normal(size=6)
    net = ExpectedNet(Oracle(BooleanNet.from_weights(w1, b1, w2, b2=[0.3])))
    x = np.array(list(itertools.product([0, 1], repeat=14)))
    logits = np.maximum(x @ w1.T + b1, 0) @ w2 + 0.3
    chances = rng.uniform(0.25, 0.75, (5, 14))
    chances[:, :3] = rng.integers(0, 2, (5, 3))
    exact = np.where(x, chances[:, None], 1 - chances[:, None]).prod(-1) @ logits
    assert np.ptp(exact) > 1
    assert_allclose(net.logits(chances), exact, atol=0.03)
    assert_allclose(net.logits(x[::1000].astype(float)), logits[::1000], atol=1e-5)  # nothing is left to chance


def test_explaining_away_makes_clauses_rare_and_leaves_the_rest():
    known = Formula.parse("x0 | x1 & ~x2 | x3 & x4 & x5 & x6").signs(8)
    fixed = np.zeros((2, 8))
    fixed[1, 1] = 1
    chances = explained_away(fixed, known, 0.5)
    assert clause_chances(chances, known).max() < 0.02
    assert chances[:, 7].tolist() == [0.5, 0.5]
    assert chances[1, 1] == 1


@pytest.mark.parametrize("kind", ["dnf", "cnf"])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_mixed_widths_and_negation_in_either_form(kind, seed):
    formula = boolean.random_formula(32, 4 + seed, (1, 2, 3, 4), negated=0.5, kind=kind, seed=seed)
    assert read(hand_built(formula, 32)) == formula


@pytest.mark.parametrize(
    "text",
    [
        "x0",
        "~x1 & x2",
        "x0 & ~x1 | ~x0 & x1",
        "x0 & x1 | x0 & x2 | x1 & x2",
        "x0 & x1 & x2 & x3 | x0 & x1 & x2 & ~x4 | x0 & x5",
    ],
)
def test_small_and_overlapping_formulas(text):
    formula = Formula.parse(text)
    assert read(hand_built(formula, formula.n_inputs)) == formula


@pytest.mark.parametrize(("w2", "text"), [(1, "true"), (-1, "false")])
def test_constants(w2, text):
    found = read(BooleanNet.from_weights([[0, 0, 0]], [1], [w2]))
    assert found == Formula.parse(text)
    assert found.support.empty


@pytest.mark.slow
def test_an_embedding_a_second_output_and_many_inputs():
    formulas = [boolean.random_formula(128, 3, (2, 4), negated=0.3, seed=seed) for seed in (0, 1)]
    first, second = (hand_built(formula, 128).weights() for formula in formulas)
    embedding = make_embedding("hadamard", 128)
    net = BooleanNet.from_weights(
        np.vstack([first["w1"], second["w1"]]) @ embedding.T,
        np.hstack([first["b1"], second["b1"]]),
        np.block([[first["w2"], np.zeros((1, 6))], [np.zeros((1, 6)), second["w2"]]]),
        [-0.5, -0.5],
        embedding=embedding,
    )
    assert [read(net, output=output) for output in (0, 1)] == formulas


def test_the_net_is_run_on_no_input(monkeypatch):
    formula = Formula.parse("x0 & ~x3 | x1 & x2 & x5")
    net = hand_built(formula, 12)
    for owner, name in ((Oracle, "hidden"), (BooleanNet, "__call__")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("the net was run"))
    found = read(net)
    assert found == formula
    assert str(found) == str(formula)
    wide = Formula.parse("x0 & x1 | x2 & ~x3 & x4 & x5 & x6 & x7 & ~x8")
    assert read(hand_built(wide, 12)) == wide
    assert "unexplained" in str(read(MAJORITY))
    monkeypatch.undo()
    assert found.agreement["agreement"].min() == 1


@pytest.mark.parametrize(("text", "sign"), [("x0 & ~x3 | x1 & x2 & x5", 1), ("(x0 | ~x3) & (x1 | x2 | x5)", -1)])
def test_each_clause_is_shown_with_its_neurons(text, sign):
    support = read(hand_built(Formula.parse(text), 12)).support
    assert [sorted(neurons) for neurons in support["firing"]] == [[0, 1], [2, 3]]
    assert not any(support["silenced"])
    # A clause adds 2, and so does the other one on its share of the inputs.
    assert_allclose(sign * support["logit"], [1.5 + 2 / 8, 1.5 + 2 / 4], atol=1e-5)
    assert_allclose(sign * support["near_miss_logit"], -0.5, atol=1e-5)


@pytest.mark.parametrize(("n_inputs", "tolerance"), [(4, 1e-5), (16, 0.15)])
def test_the_supports_logits_are_the_nets_own_means(n_inputs, tolerance):
    rng = np.random.default_rng(0)
    w1, b1, w2 = rng.normal(size=(6, n_inputs)), rng.normal(size=6), rng.normal(size=6)
    x = np.array(list(itertools.product([False, True], repeat=n_inputs)))
    logits = np.maximum(x @ w1.T + b1, 0) @ w2
    found = Recovered(Formula.parse("x0 & x3 | x1 & ~x2"), BooleanNet.from_weights(w1, b1, w2), None)
    misses = [logits[(x[:, 0] == on) & (x[:, 3] != on) & (x[:, 2] | ~x[:, 1])].mean() for on in (False, True)]
    expected = [logits[x[:, 0] & x[:, 3]].mean(), max(misses)]
    assert_allclose(found.support.loc[0, ["logit", "near_miss_logit"]].astype(float), expected, atol=tolerance)


@pytest.mark.parametrize("method", ["weights", "search"])
@pytest.mark.parametrize(
    ("text", "n_inputs"),
    [
        ("x0 & x1 & x2 & x3 & x4 | x5 & x6", 7),
        ("(x0 | ~x1 | x2 | x3 | ~x4 | x7) & (x5 | x6)", 16),
        ("x0 & x1 | " + " & ".join(f"{'~' * (n % 2)}x{n}" for n in range(2, 26)), 32),
    ],
)
def test_wide_and_rare_clauses_are_found(text, n_inputs, method):
    formula = Formula.parse(text)
    signs = formula.signs(n_inputs)
    polarity = 1 if formula.kind == "dnf" else -1
    net = BooleanNet.from_weights(signs, 1 - (signs > 0).sum(1), np.full(2, 2 * polarity), [-polarity])
    found = recover_formula(net, method=method)
    assert found == formula
    assert not found.unexplained


@pytest.mark.parametrize("method", ["weights", "search", "codes"])
def test_a_result_says_in_its_text_that_part_of_the_net_is_unexplained(method):
    found = recover_formula(MAJORITY, method=method, warn=False)
    assert found.unexplained
    assert f"unexplained: {found.unexplained}" in str(found)
    assert f"unexplained: {found.unexplained}" in repr(found)
    assert Formula.parse(str(found)) == found.formula


@pytest.mark.parametrize(("answer", "w2"), [("true", 2), ("false", -4)])
def test_the_weights_name_a_rare_place_where_the_clauses_are_wrong(answer, w2):
    """Beside the clause x0 & x1, one neuron comes on at ten other ones."""
    model = BooleanNet.from_weights([[1, 1] + [0] * 14, [0] * 6 + [1] * 10], [-1, -9], [2, w2], [-1])
    reading = Reading(ExpectedNet(Oracle(model)), "dnf", Formula.parse("x0 & x1").signs(16), 0.5)
    assert reading.is_firm()
    assert f"mostly {answer} at" in reading.unexplained
    assert " & ".join(f"x{n}" for n in range(6, 16)) in reading.unexplained


def test_a_clause_can_be_computed_by_silencing():
    either_missing = BooleanNet.from_weights([[-1, 0, 0], [0, -1, 0], [0, 0, 1]], [1, 1, 0], [-2, -2, 0.01], b2=[1])
    support = recover_formula(either_missing).support
    assert (support["firing"].tolist(), sorted(support["silenced"][0])) == ([[]], [0, 1])


@pytest.mark.parametrize(
    ("weights", "text"),
    [
        (([[1, 1]], [-1], [1]), "x0 & x1"),
        (([[1e-12, 1e-12, 0, 0, 0, 0]], [-1e-12], [1]), "x0 & x1"),
        (([[1, 1, 1, 1, 0, 0]], [-3], [1], [-0.01]), "x0 & x1 & x2 & x3"),
        (([[1, 1, 0, 0, 0], [0, 0, 1, -1, 0]], [-1, 0], [1, 3]), "x0 & x1 | x2 & ~x3"),
        (([[-1, -1, 0, 0], [0, 0, -1, -1]], [1, 1], [-1, -1], [0.01]), "(x0 | x1) & (x2 | x3)"),
        ((np.eye(6), np.zeros(6), np.full(6, 2), [-1]), " | ".join(f"x{n}" for n in range(6))),
        ((np.ones((1, 12)), [0], [1]), " | ".join(f"x{n}" for n in range(12))),
    ],
)
@pytest.mark.slow
def test_textbook_nets_with_no_margin_or_many_single_literals(weights, text):
    assert read(BooleanNet.from_weights(*weights)) == Formula.parse(text)


def test_a_constant_that_the_weights_do_not_prove_is_doubted(caplog):
    read(BooleanNet.from_weights([[1, 1]], [-5], [1], [-1]))
    assert not caplog.text
    steps = np.ones((6, 1)) * (np.arange(16) < 6)
    parity_of_six = BooleanNet.from_weights(steps, -np.arange(6), [2, -4, 4, -4, 4, -4], [-1])
    assert read(parity_of_six).agreement["agreement"].min() < 0.9
    assert "unexplained" in caplog.text


def test_the_support_of_a_searched_formula_shows_where_the_net_does_not_follow_it():
    """The second neuron spoils the clause among many ones, as in a net that was trained on few."""
    net = BooleanNet.from_weights([[1, 1] + [0] * 30, [0, 0] + [1] * 30], [-1, -6], [2, -1], [-1])
    support = Recovered(Formula.parse("x0 & x1"), net, None).support
    assert support["firing"].tolist() == [[0]]
    assert support["logit"].item() == pytest.approx(1 - (15 - 6), abs=0.15)  # among all inputs, the clause is spoilt


def test_a_net_that_is_no_small_formula_is_doubted(caplog):
    read(hand_built(Formula.parse("x0 & x1 | x2 & x3"), 8))
    assert not caplog.text
    read(BooleanNet.from_weights(np.ones((1, 21)), [-10], [2], [-1]))  # a majority
    assert "unexplained" in caplog.text


def test_two_hidden_layers_are_refused():
    deep = BooleanNet.from_weights([[1, 1]], [0], [1], middle=([[1]], [0]))
    with pytest.raises(InputError, match="one hidden layer"):
        read(deep)


def test_the_search_restores_literals_that_overlapping_clauses_hid():
    """Each shortened clause is accepted on most of its inputs, so only its refusals show that it lacks a literal."""
    formula = Formula.parse("x5 & ~x14 & x25 & x28 | x5 & ~x25 & x28 & x31 | ~x5 & x6 & x28 & x31")
    shortened = Formula.parse("x5 & ~x14 & x25 & x28 | x5 & x28 & x31 | x6 & x28 & x31").signs(32)
    refined = by_queries.refine(Oracle(hand_built(formula, 32)), np.random.default_rng(0), shortened, 20)
    assert from_signs(refined) == formula


def test_the_search_does_not_settle_for_a_literal_that_overlapping_clauses_nearly_cover():
    formula = Formula.parse(
        "~x8 & x11 | ~x0 & ~x2 & ~x9 | x4 & x6 & ~x8 & ~x11 | ~x7 & ~x10 | x2 & ~x8 & ~x9 | ~x3 & x7 & x9 | x8 & ~x9"
    )
    assert recover_formula(hand_built(formula, 12)) == formula
