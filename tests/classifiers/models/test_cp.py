import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from jaxbil import CPModel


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
