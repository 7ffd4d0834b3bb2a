"""Modular addition as a task for the sweep engine. To train a model of your own, start from a copy of this file."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxbil.classifiers.studies.grokking_config import GrokkingConfig
from jaxbil.errors import ConfigError
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.tensor.interaction import Interaction

Examples = tuple[np.ndarray, np.ndarray]  # two one-hot numbers side by side, and their sum


def split_pairs(config: GrokkingConfig) -> dict[str, Examples]:
    """All pairs of numbers, dealt at random into "train" and "test"."""
    p = config.modulus
    count = round(config.train_share * p**2)
    if not 0 < count < p**2:
        raise ConfigError(f"train_share {config.train_share} takes {count} of the {p**2} pairs. Bring it nearer 0.5.")
    a, b = np.divmod(np.random.default_rng(config.split_seed).permutation(p**2), p)
    one_hot = np.eye(p, dtype=np.float32)
    x = np.hstack([one_hot[a], one_hot[b]])
    y = (a + b) % p
    return {"train": (x[:count], y[:count]), "test": (x[count:], y[count:])}


def logits(weights: Weights, x: np.ndarray) -> Array:
    return ((x @ weights["left"].T) * (x @ weights["right"].T)) @ weights["out"].T


def to_interaction(weights: Mapping[str, Any]) -> Interaction:
    """The logits less their mean. The softmax ignores that mean, so it is free to grow until it hides the rest."""
    return Interaction(weights["left"], weights["right"], weights["out"] - weights["out"].mean(0))


def addition_task(config: GrokkingConfig, examples: int) -> Task:
    """An epoch is one step on all the training pairs. A member has a `weight_decay`."""
    p = config.modulus
    shapes = {"left": (config.width, 2 * p), "right": (config.width, 2 * p), "out": (p, config.width)}

    def init(key: Array, hyper: Hyper) -> Weights:
        keys = dict(zip(shapes, jax.random.split(key, 3), strict=True))
        return {name: jax.random.normal(keys[name], shape) / shape[1] ** 0.5 for name, shape in shapes.items()}

    def loss(weights: Weights, batch: Examples, hyper: Hyper) -> Array:
        x, y = batch
        return optax.softmax_cross_entropy(logits(weights, x), jax.nn.one_hot(y, p)).mean()

    def evaluate(weights: Weights, data: dict[str, Examples], hyper: Hyper) -> dict[str, Array]:
        return {f"{name}_accuracy": jnp.mean(logits(weights, x).argmax(-1) == y) for name, (x, y) in data.items()}

    # Evenly spaced in the logarithm, since memorising takes far fewer epochs than generalising.
    later = np.geomspace(config.epochs, config.epochs / 200, config.snapshots - 1)
    return Task(
        init=init,
        draw=lambda key, data, rows: data["train"],
        loss=loss,
        optimizer=lambda hyper: optax.adamw(config.learning_rate, b2=0.98, weight_decay=hyper["weight_decay"]),
        evaluate=evaluate,
        examples=examples,
        batch_size=examples,
        epochs=config.epochs,
        keep=sorted({0, *map(round, later)}),
    )
