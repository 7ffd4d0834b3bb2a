import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import InputError, Interaction, decompose
from jaxbil.classifiers.analyses.predictions import truncation_hits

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


def test_each_mask_excites_one_eigenvector_alone():
    rng = np.random.default_rng(0)
    spectrum = jaxbil.mapped_back(decompose(random_form(inputs=12, hidden=30)), rng.standard_normal((12, 40)))
    positive = [np.asarray(v)[np.asarray(w) > 0][:3] for w, v in zip(spectrum.values, spectrum.vectors, strict=True)]
    for all_outputs, vectors, start in ((False, positive[1], 0), (True, np.vstack(positive), 3)):
        overlaps = jaxbil.adversarial_masks(spectrum, 1, count=3, all_outputs=all_outputs) @ vectors.T
        assert_allclose(overlaps / overlaps.max(1, keepdims=True), np.eye(3, len(vectors), start), atol=1e-5)
    with pytest.raises(InputError, match="no positive eigenvalue"):
        jaxbil.adversarial_masks(decompose(Interaction([[1, 0]], [[1, 0]], [[-1]])), 0)


def test_a_mask_wins_once_it_outweighs_the_image():
    form, x = Interaction(np.eye(2), np.eye(2), np.eye(2)), [[1.5, 0], [2.5, 0], [0, 1]]
    effect = jaxbil.mask_effect(form, x, [0, 0, 1], [0, 7], 1, [0, 2, 3])
    assert_allclose(effect[["accuracy", "to_target"]], [[1, 0], [2 / 3, 0.5], [1 / 3, 1]])


def test_a_tie_goes_to_the_first_class_and_padding_counts_for_none():
    silent = jaxbil.Spectrum(np.zeros((3, 1)), np.ones((3, 1, 1)))
    assert jaxbil.truncation_accuracy(silent, np.ones((300, 1)), [0, 0, 1, 2] * 75).tolist() == [0.5]
    negative = jaxbil.Spectrum(np.zeros((2, 1)), np.ones((2, 1, 1)), constant=[-1, -2])
    assert jaxbil.truncation_accuracy(negative, np.ones((300, 1)), [1] * 300).tolist() == [0]


@pytest.mark.parametrize("decay", [0.8, 0.95, 1.0])
def test_skipping_settled_examples_changes_no_count(decay):
    """From a spectrum that settles nearly all examples to one that settles none, against float64."""
    rng = np.random.default_rng(0)
    vectors = np.linalg.qr(rng.normal(size=(4, 80, 80))).Q
    values = rng.choice([-1, 1], (4, 80)) * decay ** np.arange(80)
    x, linear = rng.normal(size=(700, 80)), 0.05 * rng.normal(size=(4, 80))
    logits = (values * np.einsum("oki,bi->bok", vectors, x) ** 2).cumsum(-1) + (x @ linear.T)[..., None]
    y = np.where(rng.random(700) < 0.7, logits[..., -1].argmax(1), rng.integers(0, 4, 700))
    expected = (logits.argmax(1) == y[:, None]).sum(0)
    count = functools.partial(truncation_hits, jaxbil.Spectrum(values, vectors, linear=linear), is_orthonormal=True)
    hits, is_right = count(jnp.asarray(x), y)
    side_by_side, _ = jax.vmap(count)(jnp.stack([x, x[::-1]]), jnp.stack([y, y[::-1]]))
    assert [hits.tolist(), *side_by_side.tolist()] == [expected.tolist()] * 3
    assert (is_right == (logits[..., -1].argmax(1) == y)).all()


def test_a_last_eigenvector_still_turns_the_example_that_lies_along_it():
    values = np.ones((2, 70))
    values[1, 0], values[1, -1] = 0.5, 1.01
    x = np.eye(70)[[0, -1]] + np.eye(70)[0] * 0.1
    hits, _ = truncation_hits(jaxbil.Spectrum(values, [np.eye(70)] * 2), jnp.asarray(x), np.array([0, 1]), True)
    assert hits.tolist() == [1] * 69 + [2]


def test_a_float64_spectrum_reads_float32_examples():
    with jax.enable_x64():
        spectrum = jaxbil.Spectrum([[1.0], [2.0]], np.eye(2)[:, None])
        assert jaxbil.truncation_accuracy(spectrum, np.eye(2, dtype=np.float32), [0, 1]).tolist() == [1]
