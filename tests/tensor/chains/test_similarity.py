import dataclasses
import itertools

import numpy as np
import pytest
import tree_reference as reference
from tree_reference import TERMS, random_chain, regauged

from jaxbil import Chain, InputError, Interaction, NotQuadraticError, function_similarity, tree_similarity
from jaxbil.classifiers.analyses.similarity import model_cosines

MEAN = np.array([0.5, -1.0, 2.0])
ROOT = np.array([[1.0, 0.0, 0.0], [0.5, 2.0, 0.0], [0.3, 0.0, 0.0]])
INPUTS = [({}, {}), ({"mean": MEAN, "covariance": ROOT @ ROOT.T}, {"mean": MEAN, "root": ROOT})]


def cosine(a, b):
    return np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b)


def on_quadrature_points(chain, mean=0, root=None):
    """Three Gauss-Hermite points on each axis integrate a polynomial of degree 4 exactly."""
    points, weights = np.polynomial.hermite_e.hermegauss(3)
    root = np.eye(3) if root is None else root
    grid = map(list, itertools.product(range(3), repeat=3))
    return np.array([np.sqrt(weights[i].prod()) * reference.forward(chain, mean + root @ points[i]) for i in grid])


@pytest.mark.parametrize(("given", "inputs"), INPUTS)
@pytest.mark.parametrize("terms", [((), ()), (TERMS, ()), (TERMS, TERMS)])
def test_function_similarity_is_the_exact_gaussian_cosine(terms, given, inputs):
    a = random_chain(0, (3, 4), terms[0])
    b = random_chain(1, (5, 2), terms[1], hidden=7)
    expected = cosine(on_quadrature_points(a, **inputs), on_quadrature_points(b, **inputs))
    assert function_similarity(a, b, **given) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("given", "inputs"), INPUTS)
@pytest.mark.parametrize("terms", [((), ()), (TERMS, ()), (TERMS, TERMS)])
def test_tree_similarity_is_the_cosine_of_the_explicit_trees(terms, given, inputs):
    a = random_chain(2, (3, 4, 3), terms[0])
    b = random_chain(3, (5, 2, 4), terms[1], hidden=7)
    expected = cosine(reference.tree(a, **inputs), reference.tree(b, **inputs))
    assert tree_similarity(a, b, **given) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("terms", [(), TERMS])
def test_forms_with_as_many_outputs_as_a_vocabulary_compare_without_a_square_of_them(terms):
    head = np.random.default_rng(0).standard_normal((200_000, 4))
    forms = [random_chain(seed, (3, 4), terms).layers[0] for seed in range(2)]
    small_head = np.linalg.qr(head, mode="r")  # which gives the same inner products
    expected = cosine(*(on_quadrature_points(Chain(np.eye(3), [form], small_head)) for form in forms))
    assert function_similarity(*(form.compose(after=head) for form in forms)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("similarity", [function_similarity, tree_similarity])
@pytest.mark.parametrize(("term", "shape"), [("linear", (3, 6)), ("constant", 3)])
def test_a_negligible_term_changes_no_similarity(similarity, term, shape):
    normal = np.random.default_rng(0).standard_normal
    factors = normal((8, 6)), normal((8, 6)), normal((3, 8))
    a, b = (Interaction(*factors, **{term: 1e-6 * normal(shape)}) for _ in range(2))
    assert similarity(a, b) == pytest.approx(1)


@pytest.mark.parametrize("similarity", [function_similarity, tree_similarity])
@pytest.mark.parametrize("term", [{"linear": [[1 / 255]]}, {"constant": [1]}])
def test_nets_that_read_bytes_are_refused_until_the_inputs_size_is_given(similarity, term):
    """They share only their lower term, which is all that counts at unit size."""
    a, b = (Interaction([[1 / 255]], [[sign / 255]], [[1]], **term) for sign in (1, -1))
    assert similarity(a, b, covariance=1) > 0.999
    with pytest.raises(InputError, match="seems to read larger numbers.*covariance"):
        similarity(a, b)
    assert similarity(a, b, covariance=255**2) < 0


def test_other_coordinates_and_a_factor_leave_the_cosine_whole():
    chain = random_chain(4)
    generator = np.random.default_rng(0)
    other = regauged(chain, [generator.standard_normal((6, width)) for width in chain.widths])
    negated = Chain(
        other.embed, other.layers, -3 * other.head, embed_bias=other.embed_bias, head_bias=-3 * chain.head_bias
    )
    assert tree_similarity(chain, negated) == pytest.approx(-1, abs=1e-9)


def test_one_polynomial_can_have_two_trees():
    """(x y)² against x² y²: the documented limit of `tree_similarity`."""
    x, y = np.eye(2)
    square = Interaction([[1]], [[1]], [[1]])
    first = Chain(np.eye(2), [Interaction([x], [y], [[1]]), square], [[1]])
    second = Chain(np.eye(2), [Interaction([x, y], [x, y], np.eye(2)), Interaction([x], [y], [[1]])], [[1]])
    assert first([2, 3]) == second([2, 3]) == 36
    assert tree_similarity(first, second) == 0


def test_a_zero_model_has_no_cosine_and_unlike_models_are_refused():
    deep = random_chain(0)
    zero = Interaction(np.ones((1, 3)), np.ones((1, 3)), np.zeros((2, 1)))
    assert np.isnan(function_similarity(zero, random_chain(0, (3, 3))))
    with pytest.raises(NotQuadraticError, match="second model has 2 layers.*tree_similarity"):
        function_similarity(zero, deep)
    with pytest.raises(InputError, match="equal depth; got 1 and 2"):
        tree_similarity(zero, deep)
    with pytest.raises(InputError, match="a maps 3 to 2, and b 4 to 2"):
        tree_similarity(deep, random_chain(0, inputs=4))


@pytest.mark.parametrize(("widths", "similarity"), [((3, 4), function_similarity), ((3, 4, 3), tree_similarity)])
def test_seeds_are_compared_at_the_samples_moments_without_their_mean_logit(widths, similarity):
    """With two classes, what is left is the difference of the logits. With two inputs, the control swaps them."""
    sample = np.random.default_rng(0).standard_normal((50, 2)) @ ROOT[:2, :2].T + MEAN[:2]
    moments = {"mean": sample.mean(0), "covariance": np.cov(sample.T, bias=True)}
    chains = [random_chain(seed, widths, inputs=2) for seed in range(3)]
    first, *others = (
        dataclasses.replace(chain, head=np.diff(chain.head, axis=0), head_bias=np.diff(chain.head_bias))
        for chain in chains
    )
    swapped = [dataclasses.replace(other, embed=other.embed[:, ::-1]) for other in others]

    def zero_at_the_mean(chain):
        return dataclasses.replace(chain, head_bias=chain.head_bias - chain(moments["mean"]))

    both = model_cosines(dict(enumerate(chains)), [(0, 1), (0, 2)], sample)
    for found, models in zip(both.T, (others, swapped), strict=True):
        cosines = [similarity(zero_at_the_mean(first), zero_at_the_mean(model), **moments) for model in models]
        assert found == pytest.approx(cosines, abs=1e-5)
