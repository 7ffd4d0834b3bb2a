import jax
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from jaxbil import BilinearMLP, CPModel, InputError, NotQuadraticError

X = np.random.default_rng(0).standard_normal((2, 3, 6)).astype(np.float32)


def make(**options):
    return BilinearMLP(6, 3, width=4, rngs=nnx.Rngs(0), **options)


def reference(weights, x, residual=False, gate=None, layers=1, bias=False):
    weights = {name: np.asarray(array, np.float64) for name, array in weights.items()}
    h = x @ weights["embed.weight"].T
    for layer in range(layers):
        both = h @ weights[f"blocks.{layer}.weight"].T + (weights[f"blocks.{layer}.bias"] if bias else 0)
        left, right = np.split(both, 2, axis=-1)
        h = residual * h + (np.maximum(left, 0) if gate else left) * right
    return h @ weights["head.weight"].T


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("residual", [False, True])
def test_form_equals_the_forward_pass(bias, residual):
    model = make(bias=bias, residual=residual)
    expected = reference(model.weights(), X, residual=residual, bias=bias)
    assert_allclose(model(X), expected, atol=1e-6)
    assert_allclose(model.interaction()(X), expected, atol=1e-6)
    assert_allclose(model.interaction("embed")(X @ np.asarray(model.embed[...]).T), expected, atol=1e-6)


@pytest.mark.parametrize(("options", "name"), [({"layers": 2}, "2 bilinear layers"), ({"gate": "relu"}, "relu gate")])
def test_other_models_run_but_have_no_interaction(options, name):
    model = make(**options)
    assert_allclose(model(X), reference(model.weights(), X, **options), atol=1e-6)
    with pytest.raises(NotQuadraticError, match=name):
        model.interaction()


def test_derivatives_in_both_modes():
    model = make(bias=True)
    check_grads(lambda w, x: BilinearMLP.from_weights(w)(x), (model.weights(), X), order=1, eps=1e-2)
    assert_allclose(jax.hessian(model)(X[0, 0]), 2 * model.interaction().matrices(), atol=1e-6)


@pytest.mark.parametrize("kind", ["MLP", "CP"])
def test_products_and_their_gradients_are_never_tf32(kind):
    model = make(layers=2) if kind == "MLP" else CPModel(6, 3, rank=2, width=4, rngs=nnx.Rngs(0))
    # From the program's text, since a CPU multiplies in float32 whatever it is asked.
    program = jax.jit(jax.value_and_grad(lambda m: m(X).sum())).lower(model).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_is_a_pytree_and_round_trips_its_weights():
    model = make(bias=True, residual=True)
    again = BilinearMLP.from_weights(model.weights(), residual=True)
    assert_allclose(jax.jit(lambda m: m(X))(again), model(X), atol=1e-6)
    assert len(jax.tree.leaves(again)) == 4


def test_init_is_uniform_within_one_over_root_fan_in():
    for weight in BilinearMLP(400, 100, width=64, rngs=nnx.Rngs(0)).weights().values():
        unit = np.asarray(weight) * np.sqrt(weight.shape[1])
        assert 0.99 < np.abs(unit).max() <= 1
        assert_allclose([unit.mean(), unit.var()], [0, 1 / 3], atol=0.02)


def test_bad_weights_are_named():
    weights = make().weights()
    for change, message in [
        ({"head.weight": np.ones((3, 5))}, "head.weight must have shape"),
        ({"blocks.0.weight": np.ones((7, 4))}, "as many right rows"),
        ({"norm.weight": np.ones(4)}, "no place for the weights norm.weight"),
    ]:
        with pytest.raises(InputError, match=message):
            BilinearMLP.from_weights({**weights, **change})
    with pytest.raises(InputError, match="lack 'embed.weight'"):
        BilinearMLP.from_weights({})
    with pytest.raises(InputError, match="Did you mean 'embed'"):
        make().interaction("embedding")
