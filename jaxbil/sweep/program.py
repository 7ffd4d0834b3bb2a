"""The one training loop, as a function that JAX compiles.

It advances a chunk of members shaped [seeds, members per seed]. Keys come from the seed and the step
alone, so that neither a member's place in the sweep nor an interruption changes its result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxbil.errors import InputError
from jaxbil.sweep.task import Hyper, Task, Weights

_INIT, _SHUFFLE, _DRAW = range(3)


class State(NamedTuple):
    """All that a member carries from epoch to epoch. `history` has a value per epoch and metric."""

    weights: Weights
    optimizer: Any
    history: dict[str, Any]
    first_loss: Any


def _key(seed: Array, purpose: int, count: Array | int = 0) -> Array:
    # Philox draws normals in half the time of the default Threefry on a CPU.
    root = jax.random.key(seed, impl="philox4x32")
    return jax.random.fold_in(jax.random.fold_in(root, purpose), count)


def initial_state(task: Task, seed: Array, hyper: Hyper, data: Any) -> State:
    weights = task.init(_key(seed, _INIT), hyper)
    if not isinstance(weights, dict) or not all(isinstance(w, Array) for w in weights.values()):
        raise InputError("Task.init must return a flat dict of JAX arrays, by name.")
    metrics = jax.eval_shape(task.evaluate, weights, data, hyper)
    if "loss" in metrics or any(metric.shape for metric in metrics.values()):
        raise InputError("Task.evaluate must return scalars, and none named 'loss', which is the training loss.")
    history = {name: jnp.full(task.epochs, jnp.nan, jnp.float32) for name in ("loss", *metrics)}
    optimizer = task.optimizer(hyper).init(weights)
    if any(jax.dtypes.issubdtype(jnp.asarray(a).dtype, jax.dtypes.prng_key) for a in jax.tree.leaves(optimizer)):
        raise InputError(
            "The optimiser's state holds a random key. Draw the noise in Task.draw, from the member's seed."
        )
    return State(weights, optimizer, history, jnp.float32(jnp.nan))


def step_flops(task: Task, seed: Array, hyper: Hyper, data: Any) -> float:
    """Roughly the arithmetic in one member's step, found without compiling."""
    key = _key(seed, _INIT)
    weights = jax.eval_shape(task.init, key, hyper)
    batch = jax.eval_shape(task.draw, key, data, jnp.arange(task.batch_size))
    cost = jax.jit(jax.grad(task.loss)).lower(weights, batch, hyper).cost_analysis()
    return float((cost or {}).get("flops", 0))


def make_program(task: Task, vectorize: bool) -> Callable[..., State]:
    """`(state, seeds, hyper, data, start, stop) -> state`, which trains epochs `start` to `stop`.

    The members of a seed run side by side if `vectorize`, and otherwise in turn.
    """

    def each(function: Callable[..., Any], *members: Any) -> Any:
        return jax.vmap(function)(*members) if vectorize else lax.map(lambda a: function(*a), members)

    def train_seed(state: State, seed: Array, hyper: Hyper, data: Any, start: Array, stop: Array) -> State:
        def step(carry: tuple[Weights, Any], at: tuple[Array, Array]) -> tuple[tuple[Weights, Any], Array]:
            count, rows = at
            # Without the barrier XLA repeats the end of the drawing inside each member's loss.
            batch = lax.optimization_barrier(task.draw(_key(seed, _DRAW, count), data, rows))

            def update(weights: Weights, optimizer: Any, hyper: Hyper) -> tuple[tuple[Weights, Any], Array]:
                loss, gradient = jax.value_and_grad(task.loss)(weights, batch, hyper)
                updates, optimizer = task.optimizer(hyper).update(gradient, optimizer, weights)
                return (optax.apply_updates(weights, updates), optimizer), loss.astype(jnp.float32)

            return each(update, *carry, hyper)

        def epoch(index: Array, state: State) -> State:
            steps = task.steps_per_epoch
            order = jax.random.permutation(_key(seed, _SHUFFLE, index), task.examples)
            batches = order[: steps * task.batch_size].reshape(steps, task.batch_size)
            counts = index * steps + jnp.arange(steps)
            (weights, optimizer), losses = lax.scan(step, (state.weights, state.optimizer), (counts, batches))
            metrics = {"loss": losses.mean(0), **each(lambda w, h: task.evaluate(w, data, h), weights, hyper)}
            history = {name: past.at[:, index].set(metrics[name]) for name, past in state.history.items()}
            return State(weights, optimizer, history, jnp.where(index == 0, losses[0], state.first_loss))

        return lax.fori_loop(start, stop, epoch, state)

    def program(state: State, seeds: Array, hyper: Hyper, *shared: Any) -> State:
        if len(seeds) > 1:
            return jax.vmap(lambda *row: train_seed(*row, *shared))(state, seeds, hyper)
        # A batch axis of length one would still turn every matmul into a batched one.
        state, seed, hyper = jax.tree.map(lambda a: a[0], (state, seeds, hyper))
        return jax.tree.map(lambda a: a[None], train_seed(state, seed, hyper, *shared))

    return program
