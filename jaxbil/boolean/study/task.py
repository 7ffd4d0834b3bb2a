"""Boolean nets as a task for the sweep engine."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxbil.boolean.net import BooleanNet, make_embedding
from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.study.models import StoredModel
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.bilinear_mlp import BilinearMLP

SHAPES = ("model", "inputs", "hidden", "outputs", "embedding", "examples")

_TRACKED_PARTS = 5  # of an epoch
_CLOSELY_TRACKED_EPOCHS = 3
_LEAST_PROGRESS = 1e-3
_LONGEST_STRIDE = 4096


def make_task(
    config: BooleanConfig, model: str, inputs: int, hidden: int, outputs: int, embedding: str, examples: int
) -> Task:
    """`config` is `resolved`. A member's data is its packed rows, under "train" and "valid"."""
    parts = parts_per_epoch(config)
    constants = {} if embedding == "identity" else {"embedding": jnp.asarray(make_embedding(embedding, inputs))}

    def init(key: Array, hyper: Hyper) -> Weights:
        return initial_weights(config, key, model, inputs, hidden, outputs) | constants

    def batch_of(words: Array) -> tuple[Array, Array]:
        return _bits(words[1:], inputs), _bits(words[:1], outputs)

    def draw(key: Array, data: Any, rows: Array) -> tuple[Array, Array]:
        _, splits = data
        return batch_of(splits["train"][:, rows])

    def loss(weights: Weights, batch: tuple[Array, Array], hyper: Hyper) -> Array:
        x, y = batch
        # The constant embedding stands in for the stored one, which so gets no gradient.
        net = build(model, {**weights, **constants})
        if model == "relu" and outputs == 1:
            assert isinstance(net, BooleanNet)
            logits = shallow_logits(net.disentangled(), weights["b1"], weights["w2"][0], x)
        else:
            logits = net(x.T).T
        return jnp.mean(jax.nn.softplus(logits) - y * logits)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        adam = optax.adam(config.learning_rate)
        if not config.weight_decay:
            return adam
        # Into the gradient, as PyTorch's Adam does it.
        decay = optax.add_decayed_weights(
            config.weight_decay, mask=lambda weights: {name: name not in constants for name in weights}
        )
        return optax.chain(decay, adam)

    def evaluate(weights: Weights, data: Any, hyper: Hyper) -> dict[str, Array]:
        _, splits = data
        return {"valid_loss": loss(weights, batch_of(splits["valid"]), hyper)}

    def stop(history: dict[str, Array], index: Array) -> Array:
        losses = history["valid_loss"]
        recent = jnp.arange(len(losses)) > index - parts * (config.patience or 0)
        best_before = jnp.nanmin(jnp.where(~recent, losses, jnp.inf))
        best_since = jnp.nanmin(jnp.where(recent, losses, jnp.inf))
        return best_since > best_before - _LEAST_PROGRESS

    return Task(
        init=init,
        draw=draw,
        loss=loss,
        optimizer=optimizer,
        evaluate=evaluate,
        examples=examples,
        batch_size=config.batch_size,
        epochs=parts * config.epochs,
        parts=parts,
        shuffle=_strided,
        keep=kept_parts(config),
        stop=stop if config.patience else None,
        mixed_precision=config.mixed_precision,
    )


def initial_weights(
    config: BooleanConfig, key: Array, model: str, inputs: int, hidden: int, outputs: int
) -> dict[str, Array]:
    """As PyTorch's Linear layers start, times `initial_scale`, but for the paper's wide biases."""
    rngs = nnx.Rngs(key)
    scale = config.initial_scale
    if model == "bilinear":
        weights = BilinearMLP(inputs, outputs, width=hidden, bias=True, rngs=rngs).weights()
        return {name: scale * weight for name, weight in weights.items()}

    def uniform(limit: float, *shape: int) -> Array:
        return limit * jax.random.uniform(rngs.params(), shape, minval=-1)

    weights = {
        "w1": uniform(scale * inputs**-0.5, hidden, inputs),
        "b1": uniform(1 if config.wide_biases else scale * inputs**-0.5, hidden),
        "w2": uniform(scale * hidden**-0.5, outputs, hidden),
    }
    if model == "deep":
        weights["w_middle"] = uniform(scale * hidden**-0.5, hidden, hidden)
        weights["b_middle"] = uniform(scale * hidden**-0.5, hidden)
    return weights


def build(model: str, weights: Mapping[str, Any]) -> BooleanNet | BilinearMLP:
    """The net of a member with that `model`."""
    return BilinearMLP.from_weights(weights) if model == "bilinear" else BooleanNet(weights)


def stored_model(model: str) -> StoredModel:
    return StoredModel("bilinear_mlp" if model == "bilinear" else "boolean")


def parts_per_epoch(config: BooleanConfig) -> int:
    """The engine counts each part as an epoch, since it can keep weights only between those."""
    return _TRACKED_PARTS if config.track_emergence else 1


def kept_parts(config: BooleanConfig) -> list[int]:
    """When to keep the weights: in fifths of the first three epochs, as in Figure 4, and then after each."""
    if not config.track_emergence:
        return []
    every_part = range(_TRACKED_PARTS * config.epochs + 1)
    early = _TRACKED_PARTS * _CLOSELY_TRACKED_EPOCHS
    return [*every_part[:early], *every_part[early::_TRACKED_PARTS]]


def _bits(words: Array, count: int) -> Array:
    """The first `count` bits of [words, rows], as [count, rows]."""
    shifts = jnp.arange(32, dtype=jnp.uint32)[:, None]
    bits = (words[:, None] >> shifts) & 1
    return bits.reshape(-1, words.shape[1])[:count].astype(jnp.float32)


def _strided(key: Array, examples: int) -> Array:
    """A random start and stride. The rows are in random order already, and sorting would cost more than the epoch."""
    limit = min(examples, 2**31 // examples, _LONGEST_STRIDE)  # so that no position overflows
    strides = [stride for stride in range(1, max(2, limit)) if math.gcd(stride, examples) == 1]
    start, choice = jax.random.randint(key, (2,), 0, jnp.array([examples, len(strides)]))
    stride = jnp.array(strides, jnp.uint32)[choice]
    positions = start.astype(jnp.uint32) + stride * jnp.arange(examples, dtype=jnp.uint32)
    return (positions % examples).astype(jnp.int32)


@jax.custom_vjp
def shallow_logits(w1: Array, b1: Array, w2: Array, x: Array) -> Array:
    """Of a net with one hidden layer and one output. Its gradient passes over the batch only once.

    `x` is [inputs, examples], and gets no gradient.
    """
    return _forward(w1, b1, w2, x)[0]


def _forward(w1: Array, b1: Array, w2: Array, x: Array) -> tuple[Array, tuple[Array, ...]]:
    before = einsum("hi,ib->hb", w1, x) + b1[:, None]
    return jnp.sum(w2[:, None] * jnp.maximum(before, 0), 0), (w1, b1, w2, x, before)


def _backward(saved: tuple[Array, ...], errors: Array) -> tuple[Array, Array, Array, None]:
    # An active neuron is linear, so w2's gradient follows from the same sums as the first layer's.
    w1, b1, w2, x, before = saved
    gated = jnp.where(before > 0, errors, 0)
    by_input = einsum("hb,ib->hi", gated, x)
    total = gated.sum(1)
    return w2[:, None] * by_input, w2 * total, jnp.sum(w1 * by_input, 1) + b1 * total, None


shallow_logits.defvjp(_forward, _backward)
