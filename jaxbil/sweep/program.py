"""The one training loop, as a function that JAX compiles.

It advances a chunk of members shaped [rows, members that share the row's batches]. Keys come from the seed and
the step alone, so that neither a member's place in the sweep nor an interruption changes its result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh

from jaxbil.errors import InputError
from jaxbil.runtime.backends import Backend
from jaxbil.sweep import data_parallel
from jaxbil.sweep.precision import loss_and_gradient
from jaxbil.sweep.task import Hyper, Task, Weights

_INIT, _SHUFFLE, _DRAW = range(3)

# A task's own products, such as `x @ w`, would otherwise be TF32 on a GPU and bfloat16 on a TPU.
_FULL_PRECISION = "highest"


class State(NamedTuple):
    """All that a member carries from epoch to epoch.

    `history` has a value per epoch and metric, and `kept` the weights at each epoch in `Task.keep`.
    `stopped_at` is 0 until `Task.stop` ends the member, and None if the task has no such rule.
    """

    weights: Weights
    optimizer: Any
    history: dict[str, Any]
    first_loss: Any
    kept: Weights
    stopped_at: Any


def _key(seed: Array, purpose: int, count: Array | int = 0) -> Array:
    # Philox draws normals in half the time of the default Threefry on a CPU.
    root = jax.random.key(seed, impl="philox4x32")
    return jax.random.fold_in(jax.random.fold_in(root, purpose), count)


def task_data(shared: Any, member_data: Any) -> Any:
    """The `data` that a task's functions get."""
    return shared if member_data is None else (shared, member_data)


def initial_state(task: Task, seed: Array, hyper: Hyper, data: Any) -> State:
    with jax.default_matmul_precision(_FULL_PRECISION):
        weights = task.init(_key(seed, _INIT), hyper)
    if not isinstance(weights, dict) or not all(isinstance(w, Array) for w in weights.values()):
        raise InputError("Task.init must return a flat dict of JAX arrays, by name.")
    metrics = jax.eval_shape(task.evaluate, weights, data, hyper)
    if "loss" in metrics or any(metric.shape for metric in metrics.values()):
        raise InputError("Task.evaluate must return scalars, and none named 'loss', which is the training loss.")
    history = {name: jnp.full(task.epochs, jnp.nan, jnp.float32) for name in ("loss", *metrics)}
    optimizer = task.optimizer(hyper).init(weights)
    kept = {name: jnp.stack([weight] * len(task.keep)) for name, weight in weights.items() if task.keep}
    return State(weights, optimizer, history, jnp.float32(jnp.nan), kept, None if task.stop is None else jnp.int32(0))


def batch_shapes(task: Task, data: Any) -> Any:
    def draw(data: Any) -> Any:
        return task.draw(_key(jnp.uint32(0), _DRAW), data, jnp.arange(task.batch_size))

    return jax.eval_shape(draw, data)


def make_program(task: Task, backend: Backend, vectorize: bool, mesh: Mesh | None = None) -> Callable[..., State]:
    """`(state, seeds, hyper, member_data, shared, start, stop) -> state`, which trains epochs `start` to `stop`.

    The members of a row run side by side if `vectorize`, and otherwise in turn. With a `mesh`, each batch is
    split over its devices.
    """

    def each(function: Callable[..., Any], *members: Any) -> Any:
        if len(jax.tree.leaves(members)[0]) == 1:
            return over_rows(function, *members)
        return jax.vmap(function)(*members) if vectorize else lax.map(lambda a: function(*a), members)

    def train_row(state: State, seed: Array, hyper: Hyper, data: Any, start: Array, stop: Array) -> State:
        def step(carry: tuple[Weights, Any], at: tuple[Array, Array]) -> tuple[tuple[Weights, Any], Array]:
            count, rows = at
            batch = data_parallel.split_batch(task, task.draw(_key(seed, _DRAW, count), data, rows), mesh)
            # Without the barrier XLA repeats the end of the drawing inside each member's loss.
            batch = lax.optimization_barrier(batch)

            def update(weights: Weights, optimizer: Any, hyper: Hyper) -> tuple[tuple[Weights, Any], Array]:
                loss, gradient = loss_and_gradient(task.loss, task.mixed_precision, backend)(weights, batch, hyper)
                gradient = data_parallel.whole(gradient, mesh)
                updates, optimizer = task.optimizer(hyper).update(gradient, optimizer, weights)
                return (optax.apply_updates(weights, updates), optimizer), loss.astype(jnp.float32)

            return each(update, *carry, hyper)

        def epoch(carry: tuple[Array, State]) -> tuple[Array, State]:
            index, state = carry
            steps = task.steps_per_epoch
            order = task.shuffle(_key(seed, _SHUFFLE, index // task.parts), task.examples)
            batches = order[: task.parts * steps * task.batch_size].reshape(task.parts, steps, task.batch_size)
            schedule = (index * steps + jnp.arange(steps), batches[index % task.parts])
            (weights, optimizer), losses = lax.scan(step, (state.weights, state.optimizer), schedule)
            metrics = {"loss": losses.mean(0), **each(lambda w, h: task.evaluate(w, data, h), weights, hyper)}
            first_loss = jnp.where(index == 0, losses[0], state.first_loss)
            trained = state._replace(weights=weights, optimizer=optimizer, first_loss=first_loss)
            return index + 1, jax.vmap(lambda *member: _close_epoch(task, index, *member))(state, trained, metrics)

        def running(carry: tuple[Array, State]) -> Array:
            index, state = carry
            return (index < stop) & (True if task.stop is None else jnp.any(state.stopped_at == 0))

        return lax.while_loop(running, epoch, (start, state))[1]

    def program(
        state: State, seeds: Array, hyper: Hyper, member_data: Any, shared: Any, start: Array, stop: Array
    ) -> State:
        def row(state: State, seed: Array, hyper: Hyper, member_data: Any) -> State:
            return train_row(state, seed, hyper, task_data(shared, member_data), start, stop)

        with jax.default_matmul_precision(_FULL_PRECISION):
            return over_rows(row, state, seeds, hyper, member_data)

    return program


def over_rows(function: Callable[..., Any], *arguments: Any) -> Any:
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    # A batch axis of length one would still turn every matmul into a batched one.
    return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], arguments)))


def _close_epoch(task: Task, index: Array, before: State, after: State, metrics: dict[str, Array]) -> State:
    """One member's records of the epoch. A member that had stopped stays as it was."""
    history = {name: past.at[index].set(metrics[name]) for name, past in after.history.items()}
    # Each kept copy follows the weights up to its epoch, so it is right for a member that stops earlier too.
    following = index < jnp.array(task.keep, int)
    kept = {
        name: jax.vmap(jnp.where, (0, None, 0))(following, after.weights[name], a) for name, a in after.kept.items()
    }
    after = after._replace(history=history, kept=kept)
    if task.stop is None:
        return after
    after = after._replace(stopped_at=jnp.where(task.stop(history, index), index + 1, 0).astype(jnp.int32))
    return jax.tree.map(lambda old, new: jnp.where(before.stopped_at > 0, old, new), before, after)
