"""The vision protocol as a task for the sweep engine."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxbil.data.dataset import Dataset, Split
from jaxbil.experiments.vision.config import VisionConfig
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.sweep.task import Hyper, Member, Task, Weights

Splits = tuple[Split, Split]
Batch = tuple[Array, Array, Array | None]


def members(config: VisionConfig) -> list[Member]:
    return [
        {
            "regime": name,
            "seed": seed,
            "noise": regime.noise,
            "weight_decay": regime.weight_decay,
            "learning_rate": regime.learning_rate or config.learning_rate,
        }
        for name, regime in config.regimes.items()
        for seed in config.seeds
    ]


def make_task(config: VisionConfig, data: Dataset) -> Task:
    """The engine's data for this task is `(data.train, data.test)`."""
    examples, inputs = data.train.x.shape
    noisy = any(regime.noise for regime in config.regimes.values())

    def init(key: Array, hyper: Hyper) -> Weights:
        return BilinearMLP(inputs, len(data.classes), width=config.width, rngs=nnx.Rngs(key)).weights()

    def draw(key: Array, splits: Splits, rows: Array) -> Batch:
        x, y = (jnp.asarray(array)[rows] for array in splits[0])
        return x, y, jax.random.normal(key, x.shape, x.dtype) if noisy else None

    def loss(weights: Weights, batch: Batch, hyper: Hyper) -> Array:
        x, y, noise = batch
        x = x if noise is None else x + hyper["noise"] * noise
        return _cross_entropy(BilinearMLP.from_weights(weights)(x), y)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        def rate(step: Array) -> Array:
            epoch = step // (examples // config.batch_size)  # the cosine steps once an epoch
            return hyper["learning_rate"] * (1 + jnp.cos(jnp.pi * epoch / config.epochs)) / 2

        return optax.adamw(rate, weight_decay=hyper["weight_decay"])

    def evaluate(weights: Weights, splits: Splits, hyper: Hyper) -> dict[str, Array]:
        x, y = splits[1]
        logits = BilinearMLP.from_weights(weights)(x)
        return {"test_loss": _cross_entropy(logits, y), "accuracy": jnp.mean(logits.argmax(-1) == y)}

    return Task(
        init=init,
        draw=draw,
        loss=loss,
        optimizer=optimizer,
        evaluate=evaluate,
        examples=examples,
        batch_size=config.batch_size,
        epochs=config.epochs,
    )


def _cross_entropy(logits: Array, labels: jax.typing.ArrayLike) -> Array:
    # Classes first, as the model computes them; a mask, since a gather's gradient is a slow scatter.
    logits = logits.T
    chosen = jnp.where(jnp.arange(len(logits))[:, None] == labels, logits, 0).sum(0)
    return jnp.mean(jax.nn.logsumexp(logits, axis=0) - chosen)
