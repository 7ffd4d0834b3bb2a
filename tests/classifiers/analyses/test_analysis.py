import numpy as np
import pytest
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import InputError, Interaction, decompose
from jaxbil.classifiers.analyses import eigenvectors
from jaxbil.study.claims import Claim

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("affine", [False, True])
def test_truncation_accuracy_matches_float64(affine):
    form, x = random_form(affine=affine), RNG.standard_normal((1300, 7))
    y = np.asarray(form(x)).argmax(1)
    values, vectors = np.linalg.eigh(reference_matrices(form))
    terms = np.take_along_axis(values * np.einsum("ni,oik->nok", x, vectors) ** 2, np.argsort(-abs(values))[None], 2)
    logits = terms.cumsum(2) + (np.asarray(form(x)) - terms.sum(2))[..., None]
    accuracy = jaxbil.truncation_accuracy(decompose(form), x, y)
    assert_allclose(accuracy, (logits.argmax(1) == y[:, None]).mean(0), atol=1e-3)
    assert accuracy[0] < accuracy[-1] == 1
    with pytest.raises(InputError, match="label from 0 to 2"):
        jaxbil.truncation_accuracy(decompose(form), x, y + 1)


def test_an_explanation_ranks_by_contribution_and_adds_up():
    form = Interaction(np.eye(3), np.eye(3), [[5, -2, 1]], constant=[10])
    explained = jaxbil.explain(decompose(form), [1, 2, 3], k=2)
    assert_allclose(explained.terms, [[9, -8]])
    assert_allclose(explained.vectors, [[[0, 0, 1], [0, 1, 0]]])
    assert_allclose([explained.rest, explained.logits], [[15], [16]])


@pytest.mark.parametrize("inputs", [4, 30])
def test_decomposing_through_an_embedding(inputs):
    form, embed = random_form(affine=True), Interaction(*RNG.standard_normal((2, 7, inputs)), np.ones((1, 7))).left
    spectrum, ranks = eigenvectors.decompose_through(form, embed)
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


@pytest.mark.parametrize(
    ("values", "differences", "verdict"),
    [
        ([1.2, 1.8], (), "reproduced"),
        ([1.2, 2.0], (), "mixed"),
        ([0.5, 2.5], (), "not reproduced"),
        ([1.2, 1.8], ("other data",), "not comparable"),
        ([np.nan], (), "not tested"),
    ],
)
def test_verdicts(values, differences, verdict):
    claim = Claim(label="", statement="", measure="", values=values, above=1, below=2, differences=differences)
    assert claim.record()["verdict"] == verdict


@pytest.mark.parametrize(
    ("values", "control_values", "verdict"),
    [
        ([60, 70], [5, 55], "reproduced"),
        ([60, 70], [100], "inconclusive"),
        ([40, 70], [100], "inconclusive"),
        ([30, 40], [100], "not reproduced"),
        ([60, 70], [np.nan], "not comparable"),
        ([60, 70], None, "reproduced"),
    ],
)
def test_a_claim_whose_control_passes_too_is_inconclusive(values, control_values, verdict):
    claim = Claim(label="V2", statement="", measure="", values=values, control_values=control_values, above=50)
    assert claim.record()["verdict"] == verdict
