"""The vision protocol as a task for the sweep engine."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.studies.images_config import ImageSettings
from jaxbil.runtime.resources import require_memory
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.tensor.bilinear_mlp import BilinearMLP

Splits = tuple[Split, Split]
Batch = tuple[Array, Array, Array | None]


def mlp_task(config: ImageSettings, data: Dataset, *, noisy: bool, bias: bool = False) -> Task:
    def create(rngs: nnx.Rngs) -> BilinearMLP:
        return BilinearMLP(data.train.x.shape[1], len(data.classes), width=config.width, bias=bias, rngs=rngs)

    return classifier_task(config, len(data.train.y), create, BilinearMLP.from_weights, noisy)


def deep_task(config: ImageSettings, data: Dataset, layers: int, *, noisy: bool, bias: bool = False) -> Task:
    """Each layer squares the scale of its input, so a plain stack starts at zero or overflows.

    A norm would mend that, but is no polynomial. Here each layer adds to its input, and starts by adding nothing.
    """

    def create(rngs: nnx.Rngs) -> BilinearMLP:
        model = BilinearMLP(
            data.train.x.shape[1], len(data.classes), width=config.width, layers=layers, bias=bias, rngs=rngs
        )
        weights = model.weights()
        for name in weights:
            if name.startswith("blocks."):
                weights[name] = weights[name].at[config.width :].set(0)  # the right half
        return rebuild(weights)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        # At this degree one outlying example can give a gradient that Adam would remember for the rest of the run.
        return optax.chain(optax.clip_by_global_norm(1), task.optimizer(hyper))

    rebuild = functools.partial(BilinearMLP.from_weights, residual=True)
    task = classifier_task(config, len(data.train.y), create, rebuild, noisy)
    return dataclasses.replace(task, optimizer=optimizer)


def classifier_task(
    config: ImageSettings,
    examples: int,
    create: Callable[[nnx.Rngs], Any],
    rebuild: Callable[[Weights], Any],
    noisy: bool,
) -> Task:
    """The engine's data is `(train, test)`. A member has `noise`, `weight_decay` and `learning_rate`."""
    require_memory(8 * config.width**2, f"One layer of width {config.width}", "Lower width.")

    def draw(key: Array, splits: Splits, rows: Array) -> Batch:
        chosen = rows if len(rows) < examples else ...  # a full batch needs no shuffling
        x, y = (jnp.asarray(array)[chosen] for array in splits[0])
        noise = jax.random.normal(key, x.shape, x.dtype) if noisy else None
        return x, y, noise

    def loss(weights: Weights, batch: Batch, hyper: Hyper) -> Array:
        x, y, noise = batch
        return _cross_entropy(rebuild(weights)(x if noise is None else x + hyper["noise"] * noise), y)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        def rate(step: Array) -> Array:
            epoch = step // (examples // config.batch_size)  # the cosine steps once an epoch
            return hyper["learning_rate"] * (1 + jnp.cos(jnp.pi * epoch / config.epochs)) / 2

        return optax.adamw(rate, weight_decay=hyper["weight_decay"])

    def evaluate(weights: Weights, splits: Splits, hyper: Hyper) -> dict[str, Array]:
        x, y = splits[1]
        logits = rebuild(weights)(x)
        return {"test_loss": _cross_entropy(logits, y), "accuracy": jnp.mean(logits.argmax(-1) == y)}

    return Task(
        init=lambda key, hyper: create(nnx.Rngs(key)).weights(),
        draw=draw,
        loss=loss,
        optimizer=optimizer,
        evaluate=evaluate,
        examples=examples,
        batch_size=config.batch_size,
        epochs=config.epochs,
        mixed_precision=config.mixed_precision,
    )


def _cross_entropy(logits: Array, labels: jax.typing.ArrayLike) -> Array:
    # Classes first, as the model computes them; a mask, since a gather's gradient is a slow scatter.
    logits = logits.T
    chosen = jnp.where(jnp.arange(len(logits))[:, None] == labels, logits, 0).sum(0)
    return jnp.mean(jax.nn.logsumexp(logits, axis=0) - chosen)
