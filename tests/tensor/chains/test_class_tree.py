import numpy as np
import pytest
import tree_reference as reference
from flax import nnx
from tree_reference import TERMS, random_chain, regauged

from jaxbil import BilinearMLP, Chain, InputError, Interaction, NotQuadraticError, class_tree
from jaxbil.classifiers.analyses.narrowing import narrowing
from jaxbil.classifiers.datasets.dataset import Split

X = np.random.default_rng(0).standard_normal((40, 3))


def planted():
    """The output is 3 p² - q², where p = 0.8 x0² - 0.6 x1² and q = 0.6 x2² + 0.8 x3² have orthonormal trees."""
    first = Interaction(np.eye(4), np.eye(4), [[0.8, -0.6, 0, 0], [0, 0, 0.6, 0.8]])
    return Chain(np.eye(4), [first, Interaction(np.eye(2), np.eye(2), [[3, -1]])], [[1]])


@pytest.mark.parametrize("scale", [1, 1e12])
def test_a_planted_tree_is_found_in_any_coordinates(scale):
    generator = np.random.default_rng(1)
    chain = regauged(planted(), [scale * generator.standard_normal((width, width)) for width in (4, 2, 1)])
    tree = class_tree(chain, 2)
    np.testing.assert_allclose(tree.weights[0], [[3, -1]], atol=1e-4)
    # A node's sign is free, since it is squared.
    signs = np.sign(tree.weights[1][..., :1])
    np.testing.assert_allclose(signs * tree.weights[1], [[[0.8, -0.6], [0.8, 0.6]]], atol=1e-4)
    np.testing.assert_allclose(np.abs(tree.pictures).reshape(4, 4), np.eye(4)[[0, 1, 3, 2]], atol=1e-4)


def test_an_explanation_follows_the_largest_terms_and_accounts_for_what_is_left_out():
    explained = class_tree(planted(), 2).explain([1, 0, 5, 0])
    np.testing.assert_allclose(explained.terms[0], [[3 * 0.8**2, -(15**2)]], rtol=1e-5)
    assert explained.path(0) == (0, 1, 1)
    pruned = class_tree(planted(), 1).explain([1, 2, 5, 0])
    np.testing.assert_allclose(pruned.rests[0], [-(15**2)], rtol=1e-5)
    np.testing.assert_allclose(np.abs(pruned.rests[1]), [[0.6 * 2**2]], rtol=1e-5)


@pytest.mark.parametrize(
    ("terms", "inputs"), [((), {}), (TERMS, {}), ((), {"mean": X[1], "covariance": np.cov(X.T)})], ids=str
)
def test_the_whole_tree_is_the_net(terms, inputs):
    chain = random_chain(0, (3, 3, 3, 3), terms)
    tree = class_tree(chain, 10, **inputs)
    assert tree.size == (4 if terms or inputs else 3) ** 3
    expected = np.stack([reference.forward(chain, x) for x in X[:5]])
    np.testing.assert_allclose(tree(X[:5]), expected, atol=1e-4 * np.abs(expected).max())
    assert tree(X[:0]).shape == (0, 2)
    explained = tree.explain(X[0])
    for rests, terms in zip(explained.rests, explained.terms, strict=True):
        assert np.abs(rests).max() < 1e-4 * np.abs(terms).max()


def test_accuracies_are_those_of_the_pruned_trees_and_the_smallest_is_the_nets_tangent():
    chain = random_chain(1, (3, 3, 3, 3))
    labels = np.asarray(chain(X)).argmax(1)
    tree = class_tree(chain, 3)
    table = tree.accuracies(X, labels)
    assert table["size"].tolist() == [1, 8, 27, 64]
    assert table["accuracy"].tolist() == [np.mean(tree.prune(count)(X).argmax(1) == labels) for count in range(4)]
    assert table["accuracy"].iloc[0] < table["accuracy"].iloc[-1] == 1

    slope = (reference.forward(chain, 1e-6 * X[0]) - reference.forward(chain, -1e-6 * X[0])) / 2e-6
    np.testing.assert_allclose(tree.prune(0)(X[0]), reference.forward(chain, 0 * X[0]) + slope, rtol=1e-4)


def test_the_inputs_unit_changes_no_tree_if_it_is_given():
    chain = random_chain(2, (3, 3, 3))
    expected = class_tree(chain, 1)
    tree = class_tree(reference.in_units(chain, 255), 1, covariance=255**2)
    np.testing.assert_allclose(255 * np.abs(tree.pictures), np.abs(expected.pictures), atol=1e-4)  # signs are free
    np.testing.assert_allclose(tree(255 * X), expected(X), atol=1e-4 * np.abs(expected(X)).max())


def test_bad_requests_are_named():
    tree = class_tree(planted(), 2)
    zero = Chain(np.zeros((4, 4)), planted().layers, [[1]])
    for call, message in [
        (lambda: class_tree(planted(), 0), "branches must be a whole number"),
        (lambda: class_tree(zero), "No input moves"),
        (lambda: class_tree(Chain([[1]], [Interaction([[1]], [[1]], [[1]])] * 70, [[1]])), "at most 30 layers"),
        (lambda: tree.prune(0), "branches must be a whole number"),
        (lambda: tree.explain(np.ones((2, 4))), "x must have shape"),
        (lambda: tree.explain([np.nan, 1, 1, 1]), "NaN"),
        (lambda: class_tree(tree), "must be a Chain"),
        (lambda: tree.explain(np.ones(4)).path(1), "output from 0 to 0"),
        (lambda: tree.accuracies(np.ones((2, 4)), [0, 1]), "label from 0 to 0"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("residual", [False, True])
def test_a_models_chain_is_the_model(residual):
    normal = np.random.default_rng(0).standard_normal
    weights = BilinearMLP(3, 2, width=4, layers=2, bias=True, rngs=nnx.Rngs(0)).weights()
    weights |= {"embed.bias": normal(4), "head.bias": normal(2), "blocks.1.weight": normal((10, 4))}
    weights |= {"blocks.1.bias": normal(10), "blocks.1.down.weight": normal((4, 5)), "blocks.1.down.bias": normal(4)}
    model = BilinearMLP.from_weights(weights, residual=residual)
    np.testing.assert_allclose(model(X[0]), reference.forward(model.chain(), X[0]), rtol=1e-4)
    with pytest.raises(NotQuadraticError, match=r"model.chain\(\)"):
        model.interaction()
    with pytest.raises(NotQuadraticError, match="relu gate"):
        BilinearMLP.from_weights(weights, gate="relu").chain()


def test_only_the_bond_spectra_see_that_a_strong_direction_is_never_used():
    """Class 1 is x0⁴ and class 0 is 1. The first layer also writes a loud x1², which the second reads in vain."""
    squares = np.vstack([np.eye(2), np.eye(2)])
    weights = {"embed.weight": np.diag([1, 3]), "head.weight": [[0], [1]], "head.bias": [1, 0]}
    weights |= {"blocks.0.weight": squares, "blocks.0.down.weight": np.diag([1, 50])}
    weights |= {"blocks.1.weight": squares, "blocks.1.down.weight": [[1, 0]]}
    x = X[:, :2]
    labels = (np.abs(x[:, 0]) > 1).astype(int)
    found = narrowing(BilinearMLP.from_weights(weights), [0.5, 1], x, Split(x, labels))
    assert found.bond_spectra.tolist() == [1, 1]
    for halved, whole in (found.layer_svd, found.activation_pca):
        assert halved < 0.6
        assert whole == 1
