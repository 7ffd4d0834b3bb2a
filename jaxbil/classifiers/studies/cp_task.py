"""CP models as a task for the sweep engine."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.models.cp import CPModel
from jaxbil.classifiers.studies.cp_config import CPConfig
from jaxbil.classifiers.studies.images_task import Batch, classifier_task, mlp_task
from jaxbil.sweep.task import Hyper, Task, Weights

# Adam moves a weight by about the learning rate a step: at most 1.5 over the dense protocol. A gate must travel 8
# to close and a scale 0.95 to be cut, so under a penalty they take steps this many times as long.
_STEP_FACTORS = {"gate": 30.0, "lambda": 5.0}


def make_task(config: CPConfig, data: Dataset, variant: str, rank: int) -> Task:
    """The engine's data is `(train, test)`. A member also has a `penalty`."""
    if variant == "dense":
        return mlp_task(config, data, noisy=False)
    examples, inputs = data.train.x.shape

    def create(rngs: nnx.Rngs) -> CPModel:
        return CPModel(inputs, len(data.classes), rank=rank, width=config.width, variant=variant, rngs=rngs)

    settings = config.replace(batch_size=examples) if config.full_batch else config
    task = classifier_task(settings, examples, create, CPModel.from_weights, noisy=any(config.noise))

    def loss(weights: Weights, batch: Batch, hyper: Hyper) -> Array:
        return task.loss(weights, batch, hyper) + hyper["penalty"] * CPModel.from_weights(weights).penalty()

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        def lengthen_steps(updates: Weights, _: Any) -> Weights:
            penalised = hyper["penalty"] > 0
            return {name: step * jnp.where(penalised, _STEP_FACTORS.get(name, 1), 1) for name, step in updates.items()}

        return optax.chain(task.optimizer(hyper), optax.stateless(lengthen_steps))

    return dataclasses.replace(task, loss=loss, optimizer=optimizer)
