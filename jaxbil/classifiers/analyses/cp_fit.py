"""A few factors that approximate a form's tensor, from its weights alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxbil import sweep
from jaxbil.errors import InputError
from jaxbil.runtime import hosts
from jaxbil.sweep.task import Hyper, Weights
from jaxbil.tensor.arrays import as_count, einsum
from jaxbil.tensor.closed_form import frobenius_norm
from jaxbil.tensor.factors import unit_factors
from jaxbil.tensor.interaction import Interaction


def fit_cp(form: Interaction, rank: int, *, steps: int = 1000, restarts: int = 2) -> tuple[Interaction, float]:
    """A form of `rank` hidden units whose matrices are near those of `form`, and its relative Frobenius error.

    No matrix is built and no data is used. The affine terms are kept as they are. The fit is a local optimum:
    the best of `restarts` runs of Adam on `left` and `right`, with `out` solved by least squares at each step.
    """
    factors, rank = unit_factors(form), as_count("rank", rank)
    norm = _norm(form)
    if norm == 0:
        raise InputError("Every matrix of this form is zero, so there is nothing to fit.")
    # Work in the span of the factors: a model with an embedding fills only a small part of its input space.
    _, sizes, basis = np.linalg.svd(np.concatenate(factors[:2]), full_matrices=False)
    basis = basis[sizes > 1e-5 * sizes[0]]
    out = factors.out * (factors.scale / norm)[:, None]
    target = Interaction(factors.left @ basis.T, factors.right @ basis.T, out)

    def init(key: Array, hyper: Hyper) -> Weights:
        return {"sides": jax.random.normal(key, (2, rank, len(basis))) / len(basis) ** 0.5}

    task = sweep.Task(
        init=init,
        draw=lambda key, target, rows: target,
        loss=lambda weights, target, hyper: _solved(weights["sides"], target)[1],
        optimizer=lambda hyper: optax.adam(optax.cosine_decay_schedule(0.5 / len(basis) ** 0.5, steps)),
        examples=1,
        batch_size=1,
        epochs=as_count("steps", steps),
    )
    with hosts.alone():
        trained = sweep.train(task, sweep.grid(seed=range(as_count("restarts", restarts))), target, progress=False)
    fits = [_solved(jnp.asarray(trained.weights(index)["sides"]), target) for index in range(restarts)]
    best, _ = min(fits, key=lambda fit: float(np.nan_to_num(fit[1], nan=np.inf)))
    left, right = (np.asarray(side) @ basis for side in (best.left, best.right))
    fit = Interaction(left, right, best.out * norm, form.linear, form.constant)
    # Measured anew: the loss is a difference in float32, which cannot tell an error under 1e-3 from none.
    sides = (np.vstack([form.left, fit.left]), np.vstack([form.right, fit.right]))
    return fit, _norm(Interaction(*sides, np.hstack([form.out, -fit.out]))) / norm


def _norm(form: Interaction) -> float:
    return float(np.linalg.norm(np.asarray(frobenius_norm(form), np.float64)))


def _solved(sides: Array, target: Interaction) -> tuple[Interaction, Array]:
    """The best form with these factors, and its squared error. The target has norm 1."""
    left, right = sides / jnp.linalg.norm(sides, axis=-1, keepdims=True)

    def kernel(other_left: Array, other_right: Array) -> Array:
        def dot(a: Array, b: Array) -> Array:
            return einsum("ri,hi->rh", a, b)

        return (dot(left, other_left) * dot(right, other_right) + dot(left, other_right) * dot(right, other_left)) / 2

    gram, cross = kernel(left, right), einsum("rh,oh->ro", kernel(target.left, target.right), target.out)
    # At the optimum the error does not move with `out`, so it needs no gradient. The ridge keeps factors from
    # growing to cancel one another.
    out = jax.lax.stop_gradient(jnp.linalg.solve(gram + 1e-4 * jnp.eye(len(gram)), cross))
    return Interaction(left, right, out.T), 1 + jnp.sum(out * (einsum("rs,so->ro", gram, out) - 2 * cross))
