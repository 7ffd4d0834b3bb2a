"""Spectra whose vectors are not orthonormal: those in a metric, and those mapped back through an embedding."""

import jax
import numpy as np
import pytest
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import jaxbil
from jaxbil import InputError, Interaction, Spectrum, decompose, plots
from jaxbil.storage import records

FORM = random_form(hidden=9, affine=True)
X = np.random.default_rng(1).standard_normal((4, 7))
EMBED = np.random.default_rng(2).standard_normal((7, 9))


def moments(*shape, inputs=7, count=30):
    x = np.random.default_rng(3).standard_normal((*shape, count, inputs)) * np.geomspace(3, 0.3, inputs) + 0.5
    return x.swapaxes(-1, -2) @ x / count


def reference_pairs(form, metric, k):
    """By the symmetric root, which the library never builds."""
    sizes, axes = np.linalg.eigh(metric)
    root = axes * np.sqrt(sizes)[..., None, :] @ axes.swapaxes(-1, -2)
    values, vectors = np.linalg.eigh(root @ reference_matrices(form) @ root)
    order = np.argsort(-np.abs(values))[:, :k]
    readers = vectors.swapaxes(1, 2) @ np.linalg.inv(root)
    return np.take_along_axis(values, order, 1), np.take_along_axis(readers, order[..., None], 1)


@pytest.mark.parametrize(
    ("inputs", "shape", "k", "method"),
    [
        (7, (), 7, "auto"),
        (7, (), 2, "auto"),
        (7, (), 2, "dense"),
        (7, (3,), 2, "iterative"),
        (7, (3,), 7, "auto"),
        (48, (), 2, "iterative"),
    ],
)
def test_pairs_in_a_metric_match_float64(inputs, shape, k, method):
    form = random_form(inputs=inputs, hidden=inputs + 2)
    metric = moments(*shape, inputs=inputs, count=4 * inputs)
    spectrum = decompose(form, k, metric=metric, method=method, tolerance=1e-5)
    values, readers = reference_pairs(form, metric, k)
    vectors = np.asarray(spectrum.vectors, np.float64)
    assert spectrum.converged.all()
    assert_allclose(spectrum.values, values, rtol=1e-4)
    assert_allclose(vectors, readers * np.sign(np.sum(readers * vectors, -1, keepdims=True)), atol=1e-3)
    assert_allclose(spectrum.duals, vectors @ metric, atol=1e-5)
    assert (vectors.max(-1) >= 0.998 * np.abs(vectors).max(-1)).all()


@pytest.mark.parametrize("k", [2, 3])
def test_a_metric_puts_first_the_direction_in_which_inputs_are_large(k):
    form = Interaction(np.eye(3), np.eye(3), [[1, -3, 2]], constant=[5])
    top = decompose(form, k, metric=[[16, 0, 0], [0, 1, 0], [0, 0, 0.25]]).truncate(2)
    assert_allclose(top.values, [[16, -3]], atol=1e-5)
    assert_allclose(top.vectors, [[[0.25, 0, 0], [0, 1, 0]]], atol=1e-6)
    assert_allclose(top.duals, [[[4, 0, 0], [0, 1, 0]]], atol=1e-6)
    assert_allclose(top([2, 1, 7]), [4 - 3 + 5], atol=1e-5)
    assert "in a metric" in repr(top)
    assert decompose(form, k).duals is None


def test_all_pairs_add_up_to_the_form_even_where_the_metric_is_tiny():
    axes = np.linalg.qr(EMBED[:, :7]).Q
    for metric in (moments(3), axes * np.geomspace(1, 1e-9, 7) @ axes.T, np.diag(np.geomspace(1e3, 1e-6, 7))):
        spectrum = decompose(FORM, metric=metric)
        assert_allclose(spectrum(X), FORM(X), atol=1e-3)
        assert_allclose(spectrum.interaction()(X), FORM(X), atol=1e-3)


def test_a_zero_output_has_zero_eigenvalues_in_a_metric():
    spectrum = decompose(Interaction(np.eye(7), np.eye(7), np.zeros((1, 7))), metric=moments())
    assert spectrum.converged.all()
    assert not spectrum.values.any()


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (np.ones(7), r"must have shape \[inputs=7, inputs=7\]"),
        (moments(2), r"outputs=3.*got \[2, 7, 7\]"),
        ("active", "array of numbers"),
        (np.diag([1, 1, np.nan, 1, 1, 1, 1]), r"NaN or infinity, first at \[2, 2\]"),
        (np.eye(7) + np.eye(7, k=6), r"symmetric, but holds 1 at \[0, 6\]"),
        (np.diag([1, 1, -1, 1, 1, 1, 1]), "negative eigenvalue"),
        (np.zeros((7, 7)), "singular.*7 of its 7.*shrinkage"),
        (moments(count=6), "singular.*1 of its 7.*shrinkage"),
        (moments(count=6).astype(np.float32), "singular.*1 of its 7.*shrinkage"),
        (np.stack([moments(), moments(count=3), moments()]), r"metric\[1\] is singular.*4 of its 7"),
    ],
)
def test_a_bad_metric_is_refused(metric, message):
    with pytest.raises(InputError, match=message):
        decompose(FORM, 2, metric=metric)


@pytest.mark.parametrize("metric", [None, moments(3)])
def test_a_spectrum_that_is_mapped_back_reads_the_inputs_of_the_embedding(metric):
    spectrum = decompose(FORM, metric=metric)
    mapped = jaxbil.mapped_back(spectrum, EMBED)
    x = np.random.default_rng(4).standard_normal((20, 9))
    logits = np.asarray(FORM(x @ EMBED.T))
    assert_array_equal(mapped.values, spectrum.values)
    assert_allclose(np.linalg.norm(mapped.vectors, axis=-1), 1, atol=1e-6)
    assert_allclose(jax.jit(Spectrum.__call__)(mapped, x), logits, atol=2e-3)
    assert_allclose(mapped.truncate(2).interaction()(x), spectrum.truncate(2)(x @ EMBED.T), atol=2e-3)
    assert_allclose(jaxbil.mapped_back(mapped, 2 * np.eye(9))(x / 2), logits, atol=2e-3)
    assert jaxbil.truncation_accuracy(mapped, x, logits.argmax(1))[-1] == 1

    explained = jaxbil.explain(mapped.truncate(1), x[0])
    assert_allclose(explained.terms, mapped.values[:, :1] * (explained.vectors @ x[0]) ** 2, rtol=1e-4)


def test_measures_of_a_spectrum_in_a_metric():
    spectrum = decompose(FORM, metric=moments())
    sizes = np.abs(reference_pairs(FORM, moments(), 7)[0])
    assert_allclose(jaxbil.effective_rank(spectrum), sizes.sum(1) ** 2 / (sizes**2).sum(1), rtol=1e-4)

    top = spectrum.truncate(3)
    for other in (decompose(FORM, 3), decompose(FORM, 3, metric=moments(3))):
        forms_alike = jaxbil.similarity(top.interaction(), other.interaction())
        assert_allclose(jaxbil.spectrum_similarity(top, other), forms_alike, atol=1e-5)
    assert_allclose(jaxbil.eigenvector_similarity(decompose(FORM, metric=9 * np.eye(7)), decompose(FORM)), 1, atol=1e-4)

    positive = np.asarray(spectrum.vectors[0])[np.asarray(spectrum.values[0]) > 0][:2]
    overlaps = jaxbil.adversarial_masks(spectrum, 0, count=2) @ positive.T
    assert_allclose(overlaps / np.diag(overlaps), np.eye(2), atol=1e-5)
    assert plots.eigenvectors(top, image_shape=(1, 7), count=1).get_suptitle() == "Eigenpairs in a metric"


def test_a_spectrum_that_is_mapped_back_keeps_its_rank():
    spectrum = decompose(FORM)
    mapped = jaxbil.mapped_back(spectrum, EMBED[:, :5])
    assert_array_equal(jaxbil.effective_rank(mapped), jaxbil.effective_rank(spectrum))


def test_the_explained_share_in_another_basis_is_what_the_pairs_do_not_leave_out():
    in_metric = FORM, decompose(FORM, metric=moments())
    mapped = FORM.compose(before=EMBED), jaxbil.mapped_back(decompose(FORM), EMBED)
    for form, spectrum in (in_metric, mapped):
        matrices = reference_matrices(form)
        left_out = matrices - reference_matrices(spectrum.truncate(2).interaction())
        expected = 1 - np.sum(left_out**2, (1, 2)) / np.sum(matrices**2, (1, 2))
        assert_allclose(jaxbil.explained_share(form, spectrum.truncate(2)), expected, atol=1e-4)
        assert_allclose(jaxbil.explained_share(form, spectrum), 1, atol=1e-4)


def test_files_and_records_keep_the_basis(tmp_path):
    spectra = [decompose(FORM), decompose(FORM, metric=moments()), jaxbil.mapped_back(decompose(FORM), EMBED[:, :7])]
    for number, (spectrum, added) in enumerate(zip(spectra, [set(), {"duals"}, {"lengths"}], strict=True)):
        arrays = load_file(jaxbil.export_spectrum(spectrum, tmp_path / f"{number}.safetensors"))
        assert arrays.keys() & {"duals", "lengths"} == added
        for loaded in (Spectrum(**arrays), records.from_arrays(Spectrum, records.to_arrays(spectrum))):
            assert repr(loaded) == repr(spectrum)
            assert_array_equal(loaded(X), spectrum(X))
