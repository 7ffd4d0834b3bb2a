import numpy as np
import pytest
from boolean_nets import hand_built
from numpy.testing import assert_allclose

from jaxbil import BooleanNet, Formula, InputError, boolean, recover_formula
from jaxbil.boolean.codes import consecutive_formula, decode
from jaxbil.boolean.net import Oracle, make_embedding

W1 = np.array([[1, 1, 1, 1], [1, 1, -1, 1], [-1, -1, 1, 1], [1, -1, -1, 1], [1, 1, 1, -1]])
W2 = np.array([1, 2, 1, -1, -1])


def test_codes_and_their_statistics_by_hand_and_in_a_batch():
    codes = boolean.clause_codes(np.stack([W1, -W1]), np.stack([W2, W2]), "x0 & x1 | x2 & x3 | x0 & ~x1")
    assert [np.flatnonzero(code).tolist() for code in codes[0]] == [[0, 1], [0, 2], []]
    statistics = boolean.code_statistics(codes)
    assert_allclose(
        [statistics[key] for key in ("code_size", "code_overlap", "uncoded")], [[2, 1], [1, np.nan], [1, 2]]
    )
    assert np.flatnonzero(boolean.clause_codes(W1, W2[None], "(x1 | x2) & (x0 | x3)")[0]).tolist() == [3]


def test_patterns_by_hand_and_by_chance():
    patterns = boolean.sign_patterns(W1, W2, "x0 & x1 & ~x2 & x3")
    assert [patterns[key] for key in ("4P", "3P1N", "2P2N", "4N", "aligned")] == [1, 1, 1, 0, 1]
    assert patterns["aligned by chance"] == pytest.approx(3 * 0.75**3 * 0.25)
    rng = np.random.default_rng(0)
    random = boolean.sign_patterns(
        rng.normal(0.2, 1, (400, 32, 32)), rng.normal(size=(400, 32)), boolean.random_formula(32, 8), "negative"
    )
    for name in ("4P", "2P2N", "1P3N", "aligned"):
        assert random[name].mean() == pytest.approx(random[f"{name} by chance"].mean(), rel=0.05)


def test_sign_statistics():
    found = boolean.sign_statistics(W1, [-1, -2, 0.6, 9, 9], W2, "x0 & x1")
    keys = ("positive_rows", "negative_bias", "mean_bias", "largest_bias", "positive_rows_used", "negative_rows_unused")
    assert_allclose([found[key] for key in keys], [0.6, 2 / 3, -0.8, 2, 4 / 6, 0.5])


def test_the_net_and_its_trace_match_float64():
    rng = np.random.default_rng(0)
    w1, b1, w2, embedding = (
        rng.normal(size=(5, 8)),
        rng.normal(size=5),
        rng.normal(size=(2, 5)),
        make_embedding("hadamard", 8),
    )
    net, x = BooleanNet.from_weights(w1, b1, w2, embedding=embedding), rng.integers(0, 2, (3, 4, 8))
    assert_allclose(net(x), np.maximum(x @ embedding.T @ w1.T + b1, 0) @ w2.T, atol=1e-5)
    assert boolean.execution_trace(net, x[0, 0], 1)["contribution"].sum() == pytest.approx(
        float(net(x)[0, 0, 1]), abs=1e-5
    )
    with pytest.raises(InputError, match="2 outputs"):
        recover_formula(net)
    with pytest.raises(InputError, match="hidden=5"):
        BooleanNet.from_weights(w1, b1, w2.T)


@pytest.mark.parametrize("kind", ["dnf", "cnf"])
@pytest.mark.parametrize("seed", range(4))
def test_hand_built_nets_are_recovered_exactly(kind, seed):
    formula = boolean.random_formula(32, 8, (1, 2, 3, 4), negated=0.5, kind=kind, seed=seed)
    found = recover_formula(hand_built(formula, 32))
    assert found == formula
    assert found.agreement["agreement"].min() == 1


@pytest.mark.parametrize("text", ["true", "false", "x0", "~x1 & x2", "x0 & ~x1 | ~x0 & x1"])
def test_the_smallest_formulas(text):
    formula = Formula.parse(text)
    constant = BooleanNet.from_weights([[0, 0, 0]], [1], [1 if text == "true" else -1])
    net = hand_built(formula, 3) if formula.n_inputs else constant
    assert recover_formula(net) == formula


def test_the_codes_alone_give_disjoint_clauses_and_pairs():
    formula = boolean.random_formula(16, 4, (2, 3), negated=0.3, disjoint=True)
    assert recover_formula(hand_built(formula, 16), method="codes") == formula
    pairs = hand_built(Formula.parse("x0 & x3 | x1 & x2"), 4)
    assert boolean.correlated_pairs(pairs.disentangled()).tolist() == [3, 2, 1, 0]


def test_the_decoder_finds_each_run_from_its_code():
    formula = consecutive_formula(16)
    x = boolean.sample(formula, 200, sampler="consecutive")[0]
    net = Oracle(BooleanNet.from_weights(formula.signs(), np.full(13, -0.7), np.ones(13)))
    assert (decode(net, x) == (x @ formula.signs().T == 4)).all()


def test_a_failure_is_visible(caplog):
    majority = BooleanNet.from_weights(np.ones((1, 21)), [-10], [2], [-1])
    table = recover_formula(majority).agreement.set_index("inputs")
    assert table["agreement"].min() < 0.9
    assert "agrees with the net on only" in caplog.text
    wide = Formula([[(20, True), (21, True)], [(n, n % 2) for n in range(14)]])
    assert boolean.agreement(hand_built(wide, 32), "x20 & x21")["agreement"].min() < 0.8
    table = boolean.agreement(hand_built(Formula.parse("x0 & x1"), 8), "x0").set_index("inputs")
    assert (table.loc["uniform", "agreement"], table.loc["of any density", "example"]) == (
        pytest.approx(0.75, abs=0.03),
        "x0",
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_hand_built_two_level_circuit_is_recovered_exactly(seed):
    features = boolean.random_formula(20, 6, (2, 3), negated=0.3, disjoint=True, seed=seed)
    upper = Formula.parse("x0 & ~x1 | x2 & x3 & ~x4 | x1 & x5")
    low, high = hand_built(features, 20, copies=3).weights(), hand_built(upper, 6).weights()
    reader = np.eye(6).repeat(3, 1) * np.asarray(low["w2"]) / 3
    order = np.random.default_rng(seed).permutation(18)
    net = BooleanNet.from_weights(
        low["w1"][order], low["b1"][order], high["w2"], high["b2"], middle=((high["w1"] @ reader)[:, order], high["b1"])
    )
    found = boolean.cascade(net)
    places = [found.features.index(Formula([clause])) for clause in features.clauses]
    assert len(found.features) == 6
    assert not found.formula.unexplained
    assert found.formula == Formula([(places[v], value) for v, value in clause] for clause in upper.clauses)


def test_a_cascade_says_if_the_first_layer_holds_no_ands():
    """The net is x0 xor x1, which no formula of one AND can be."""
    net = BooleanNet.from_weights([[1, 1], [1, 1]], [0, -1], [2], [-1], middle=([[1, -2]], [0]))
    assert "unexplained: it differs from the formula of these features" in str(boolean.cascade(net).formula)
