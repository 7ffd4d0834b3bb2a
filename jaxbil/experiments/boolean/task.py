"""Boolean nets as a task for the sweep engine."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from jaxbil.experiments.boolean.config import BooleanConfig
from jaxbil.experiments.boolean.gradient import shallow_logits
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.models.boolean_net import BooleanNet, make_embedding
from jaxbil.sweep.task import Hyper, Task, Weights

SHAPES = ("model", "inputs", "hidden", "outputs", "embedding", "examples")
FINE_PARTS = 5  # of an epoch, when watching codes emerge
_LEAST_PROGRESS = 1e-3


def packed(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[1 + words, rows]: the labels' bits, then the inputs'. A batch is then a few words a row."""

    def words(bits: np.ndarray) -> np.ndarray:
        return np.packbits(np.pad(bits, ((0, 0), (0, -bits.shape[1] % 32))), axis=1, bitorder="little").view("<u4").T

    return np.concatenate([words(y), words(x)])


def build(weights: Mapping[str, Any]) -> BooleanNet | BilinearMLP:
    return BooleanNet(weights) if "w1" in weights else BilinearMLP.from_weights(weights)


def kept_parts(config: BooleanConfig) -> list[int]:
    """When to keep the weights: in fifths of the first three epochs, as in Figure 4, and then after each."""
    if config.topic != "emergence":
        return []
    return [part for part in range(FINE_PARTS * config.epochs + 1) if part < 3 * FINE_PARTS or not part % FINE_PARTS]


def make_task(
    config: BooleanConfig, model: str, inputs: int, hidden: int, outputs: int, embedding: str, examples: int
) -> Task:
    """A member's own data is its `packed` training and validation rows."""
    parts = FINE_PARTS if config.topic == "emergence" else 1
    matrix = {} if embedding == "identity" else {"embedding": jnp.asarray(make_embedding(embedding, inputs))}

    def init(key: Array, hyper: Hyper) -> Weights:
        """As PyTorch's Linear layers start; the paper's consecutive-four net has wider biases."""
        rngs = nnx.Rngs(key)
        if model == "bilinear":
            return BilinearMLP(inputs, outputs, width=hidden, bias=True, rngs=rngs).weights()
        shapes = {"w1": (hidden, inputs), "b1": (hidden,), "w2": (outputs, hidden)}
        shapes.update({"w_middle": (hidden, hidden), "b_middle": (hidden,)} if model == "deep" else {})
        limits = {"w1": inputs**-0.5, "b1": 1 if config.topic == "consecutive" else inputs**-0.5}
        return {
            **{
                n: limits.get(n, hidden**-0.5) * jax.random.uniform(rngs.params(), s, minval=-1)
                for n, s in shapes.items()
            },
            **matrix,
        }

    def unpacked(words: Array) -> tuple[Array, Array]:
        def bits(words: Array, count: int) -> Array:
            every = words[:, None] >> jnp.arange(32, dtype=jnp.uint32)[:, None] & 1
            return every.reshape(-1, words.shape[1])[:count].astype(jnp.float32)

        return bits(words[1:], inputs), bits(words[:1], outputs)

    def loss(weights: Weights, batch: tuple[Array, Array], hyper: Hyper) -> Array:
        # The constant matrix stands in for the stored one, which so gets no gradient.
        net, (x, y) = build({**weights, **matrix}), batch
        if isinstance(net, BooleanNet) and (model, outputs) == ("relu", 1):
            logits = shallow_logits(net.disentangled(), weights["b1"], weights["w2"][0], x)
        else:
            logits = net(x.T).T
        return jnp.mean(jax.nn.softplus(logits) - y * logits)

    def stop(history: dict[str, Array], index: Array) -> Array:
        losses, recent = (
            history["valid_loss"],
            jnp.arange(parts * config.epochs) > index - parts * (config.patience or 0),
        )
        before, since = (jnp.nanmin(jnp.where(rows, losses, jnp.inf)) for rows in (~recent, recent))
        return since > before - _LEAST_PROGRESS

    return Task(
        init=init,
        draw=lambda key, data, rows: unpacked(data[1]["train"][:, rows]),
        loss=loss,
        optimizer=lambda hyper: optax.adam(config.learning_rate),
        evaluate=lambda weights, data, hyper: {"valid_loss": loss(weights, unpacked(data[1]["valid"]), hyper)},
        examples=examples,
        batch_size=config.batch_size,
        epochs=parts * config.epochs,
        parts=parts,
        shuffle=_strided,
        keep=kept_parts(config),
        stop=stop if config.patience else None,
        mixed_precision=config.mixed_precision,
    )


def _strided(key: Array, examples: int) -> Array:
    """A random start and stride. The rows are in random order already, and sorting would cost more than the epoch."""
    strides = [
        step for step in range(1, max(2, min(examples, 2**31 // examples, 4096))) if math.gcd(step, examples) == 1
    ]
    start, stride = jax.random.randint(key, (2,), 0, jnp.array([examples, len(strides)]))
    return (
        (start.astype(jnp.uint32) + jnp.array(strides, jnp.uint32)[stride] * jnp.arange(examples, dtype=jnp.uint32))
        % examples
    ).astype(jnp.int32)
