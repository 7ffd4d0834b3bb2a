import jax
import numpy as np
import pytest
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import Interaction, decompose
from jaxbil.classifiers.analyses import eigenvectors

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("inputs", [4, 30])
def test_decomposing_through_an_embedding(inputs):
    form, embed = random_form(affine=True), Interaction(*RNG.standard_normal((2, 7, inputs)), np.ones((1, 7))).left
    spectrum, ranks = eigenvectors.decompose_through(form, embed, decompose)
    matrices = reference_matrices(form.compose(before=embed))
    rebuilt = np.einsum("ok,oki,okj->oij", spectrum.values, spectrum.vectors, spectrum.vectors)
    assert_allclose(rebuilt, matrices, atol=1e-3)
    assert_allclose(spectrum(np.ones(inputs)), form(embed.sum(1)), rtol=1e-3)
    sizes = np.abs(np.linalg.eigvalsh(matrices))
    assert_allclose(ranks, sizes.sum(1) ** 2 / (sizes**2).sum(1), rtol=1e-4)


def test_leading_pairs_of_one_sign():
    spectrum = decompose(Interaction(np.eye(3), np.eye(3), [[1, -3, 2]]))
    assert_allclose(eigenvectors.leading(spectrum, +1, 2)[0], [[2, 1]])
    assert_allclose(eigenvectors.leading(spectrum, -1, 2)[0], [[-3, np.nan]])


def test_the_stroke_share_tells_a_stroke_from_noise_and_from_a_blob():
    rng = np.random.default_rng(0)
    strokes = np.eye(400)[:40].reshape(2, 20, 400)
    y = np.arange(200) % 2
    x = np.einsum("ns,nsi->ni", rng.random((200, 20)), strokes[y])
    spans = eigenvectors.class_strokes(x, y, 3)  # the last class has no images
    own = np.eye(400)[[3, 25, 0]]
    assert eigenvectors.stroke_shares(own, spans) == pytest.approx((1, 0))
    assert eigenvectors.stroke_shares(own[[1, 0, 2]], spans) == pytest.approx((0, 1))
    blob = np.tile(np.arange(400) < 40, (3, 1)) / 40**0.5
    assert eigenvectors.stroke_shares(blob, spans) == pytest.approx((0.5, 0.5))
    noisy = 0.2 * own + 0.98 * np.eye(400)[[300, 301, 302]]
    assert eigenvectors.stroke_shares(noisy, spans) == pytest.approx((0.04, 0))


def test_template_match_and_roughness_of_known_images():
    templates = eigenvectors.class_templates(np.eye(4), np.arange(4), 4)
    assert eigenvectors.template_match(-np.eye(4), templates) == 1
    assert eigenvectors.template_match(np.eye(4)[[1, 0, 2, 3]], templates) == 0.5
    assert eigenvectors.roughness(np.ones((1, 5, 5))) == 0
    assert eigenvectors.roughness(RNG.standard_normal((20, 28, 28))) == pytest.approx(1, abs=0.03)


def test_a_picture_that_is_zero_spoils_no_gradient():
    spectrum = decompose(Interaction(np.eye(2), np.eye(2), [[2, 1]]))
    embed = np.array([[3, 4], [0, 0]], np.float32)
    gradient = jax.grad(lambda embed: jaxbil.mapped_back(spectrum, embed).vectors[0, 0, 0])(embed)
    assert_allclose(gradient, [[16 / 125, -12 / 125], [0, 0]], atol=1e-6)
