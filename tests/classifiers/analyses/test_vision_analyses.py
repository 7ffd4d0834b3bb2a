import jax
import numpy as np
import pytest
from flax import nnx
from helpers import random_form, reference_matrices
from numpy.testing import assert_allclose

import jaxbil
from jaxbil import CPModel, InputError, Interaction, decompose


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


def test_spectrum_similarity_is_qfs_for_orthonormal_vectors():
    a, b = random_form(0), random_form(1, outputs=4)
    assert_allclose(jaxbil.spectrum_similarity(decompose(a), decompose(b)), jaxbil.similarity(a, b), atol=1e-5)
    turned = jaxbil.Spectrum([[2, 1]], [[[0.6, -0.8], [0.8, 0.6]]])
    assert_allclose(
        jaxbil.eigenvector_similarity(turned, jaxbil.Spectrum([[2, 1]], [-np.eye(2)])), [[0.6, 0.6]], atol=1e-6
    )


def test_the_permutation_test_counts_assignments():
    assert jaxbil.permutation_test(np.eye(2, 5), [(0, 0), (1, 1)]) == pytest.approx(1 / 20, abs=0.003)
    assert jaxbil.permutation_test(np.ones((2, 5)), [(0, 0), (1, 1)]) == 1


@pytest.mark.slow
def test_a_cp_fit_finds_hidden_factors_and_reports_its_true_error():
    few = random_form(inputs=20, hidden=3, outputs=4, affine=True)
    spread = Interaction(np.tile(few.left, (2, 1)), np.tile(few.right, (2, 1)), np.tile(few.out, 2) / 2, few.linear)
    for rank, bounds in ((3, (0, 0.01)), (1, (0.2, 1))):
        fit, error = jaxbil.fit_cp(spread, rank, steps=400)
        true = np.linalg.norm(reference_matrices(fit) - reference_matrices(few)) / np.linalg.norm(
            reference_matrices(few)
        )
        assert error == pytest.approx(true, abs=2e-3)
        assert bounds[0] <= true < bounds[1]
        assert fit.n_hidden == rank
        assert_allclose(fit.linear, few.linear)


@pytest.mark.parametrize(
    ("variant", "changes", "scales"),
    [
        ("fixed", {"scale": [2, 0.01, -1]}, [2, 0.01, -1]),
        ("lambda", {"lambda": [2, 0.09, -1]}, [2, 0, -1]),
        ("gated", {"scale": [2, 1, -1], "gate": [0, -3.1, 9]}, [1, 0, -1]),
    ],
)
def test_cp_models_match_the_formula(variant, changes, scales):
    weights = {**CPModel(6, 2, rank=3, width=5, variant=variant, rngs=nnx.Rngs(0)).weights(), **changes}
    model, x = CPModel.from_weights(weights), np.random.default_rng(0).standard_normal((4, 6))
    w = {name: np.asarray(array, np.float64) for name, array in weights.items()}
    a, b = (
        w[side] / (1 if variant == "fixed" else np.linalg.norm(w[side], axis=1, keepdims=True))
        for side in ("left", "right")
    )
    h = x @ w["embed.weight"].T
    expected = (scales * (h @ a.T) * (h @ b.T)) @ w["out"].T @ w["head.weight"].T
    for found in (jax.jit(CPModel.__call__)(model, x), model.interaction()(x), model.interaction("embed")(h)):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-5 * np.abs(expected).max())


def test_a_picture_that_is_zero_spoils_no_gradient():
    spectrum = decompose(Interaction(np.eye(2), np.eye(2), [[2, 1]]))
    embed = np.array([[3, 4], [0, 0]], np.float32)
    gradient = jax.grad(lambda embed: jaxbil.mapped_back(spectrum, embed).vectors[0, 0, 0])(embed)
    assert_allclose(gradient, [[16 / 125, -12 / 125], [0, 0]], atol=1e-6)


def test_the_error_of_a_close_cp_fit_is_its_measured_one():
    form = jaxbil.Interaction(*np.random.default_rng(0).standard_normal((3, 1, 1)))
    fit, error = jaxbil.fit_cp(form, 1, steps=2, restarts=1)
    assert error == pytest.approx(abs(float(fit.matrices().item()) / form.matrices().item() - 1), abs=1e-6)
    assert error > 1e-5


def test_what_cannot_fit_in_memory_or_does_not_exist_is_refused():
    wide = jaxbil.Interaction(*np.ones((2, 1, 10**6)), [[1]])
    many = jaxbil.Spectrum(np.ones((10**6, 1)), np.ones((10**6, 1, 1)))
    small = jaxbil.Interaction([[1]], [[1]], [[1], [-1]])
    for call, message in [
        (wide.matrices, "Select outputs"),
        (lambda: jaxbil.decompose(wide), "Lower k"),
        (lambda: jaxbil.strongest_interactions(wide, 0), "fewer inputs"),
        (lambda: jaxbil.function_similarity(wide, wide), "fewer inputs"),
        (lambda: jaxbil.spectrum_similarity(many, many), "fewer outputs"),
        (lambda: jaxbil.permutation_test(np.ones((1, 4 * 10**6)), [(0, 0)]), "Pass fewer"),
        (lambda: jaxbil.BilinearMLP(4, 2, layers=10**9, rngs=nnx.Rngs(0)), "layers must be .* from 1 to 1000"),
        (lambda: jaxbil.BilinearMLP(4, 2, width=10**7, rngs=nnx.Rngs(0)), "Lower width"),
        (lambda: jaxbil.CPModel(4, 2, rank=10**12, rngs=nnx.Rngs(0)), "Lower width or rank"),
        (lambda: jaxbil.mask_effect(small, [[1]], [0], [1], target=2), "class from 0 to 1"),
    ]:
        with pytest.raises(jaxbil.InputError, match=message):
            call()
