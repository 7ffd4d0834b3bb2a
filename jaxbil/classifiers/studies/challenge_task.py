"""The challenge task for the sweep engine: its labels, and how it departs from the vision protocol."""

import dataclasses
from collections.abc import Callable

import numpy as np
import optax
from flax import nnx
from jax import Array

from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.challenge_config import ChallengeConfig
from jaxbil.classifiers.studies.images_task import classifier_task
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.tensor.bilinear_mlp import BilinearMLP


def challenge_labels(x: np.ndarray, target: np.ndarray, threshold: float) -> np.ndarray:
    """1 where an image's cosine with the target, or with its complement, is above the threshold."""
    both = np.stack([target, 1 - target])
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(both, axis=1))
    return (x @ both.T > threshold * norms).any(1).astype(np.int32)


def make_task(config: ChallengeConfig, train: Split) -> Task:
    """The model has biases, the noisy image may be clamped, and the learning rate is constant."""
    examples, inputs = train.x.shape

    def create(rngs: nnx.Rngs) -> BilinearMLP:
        return BilinearMLP(inputs, 2, width=config.width, bias=True, rngs=rngs)

    def rebuild(weights: Weights) -> Callable[[Array], Array]:
        return lambda x: BilinearMLP.from_weights(weights)(x.clip(0, 1) if config.clamp else x)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        return optax.adamw(hyper["learning_rate"], weight_decay=hyper["weight_decay"])

    noisy = any(regime.noise for regime in config.regimes.values())
    return dataclasses.replace(classifier_task(config, examples, create, rebuild, noisy), optimizer=optimizer)
