"""The transformer as a task for the sweep engine."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax
from jax import Array

from jaxbil.language.model.families.bilinear import Bilinear
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.training.config import LanguageConfig
from jaxbil.sweep.task import Hyper, Task, Weights, trapezoid

_EMBEDDING = "transformer.wte.weight"
_STEPS_A_PART = 40
_WATCHED_ROWS = 32


class MLPKind(NamedTuple):
    """It has `expansion` hidden units for each dimension of the stream."""

    title: str
    activation: str
    gated: bool
    expansion: int


BILINEAR = "bilinear"
# A gated MLP has three matrices and a plain one two, so each of these has 12 x width**2 weights.
MLPS = {
    BILINEAR: MLPKind("bilinear", "identity", gated=True, expansion=4),
    "swiglu": MLPKind("SwiGLU", "silu", gated=True, expansion=4),
    "gelu": MLPKind("GELU", "gelu", gated=False, expansion=6),
}


def architecture(config: LanguageConfig, vocabulary: int, mlp: str = BILINEAR) -> Bilinear:
    kind = MLPS[mlp]
    return Bilinear(
        layers=config.layers,
        heads=config.heads,
        context=config.context,
        width=config.width,
        hidden=kind.expansion * config.width,
        vocabulary=vocabulary,
        activation=kind.activation,
        bilinear=kind.gated,
    )


def weight_count(shape: Bilinear) -> int:
    in_a_layer = sum(math.prod(size) for size in _trained_layer_shapes(shape).values())
    return shape.layers * in_a_layer + 2 * shape.vocabulary * shape.width


def _trained_layer_shapes(shape: Bilinear) -> dict[str, tuple[int, ...]]:
    return {name: size for name, size in shape.layer_shapes().items() if "rotary" not in name}


def build(shape: Bilinear, weights: Mapping[str, Any], tokenizer: Any = None) -> Transformer:
    """The model from its trained weights, which leave out the rotary frequencies."""
    return Transformer(shape.config(), {**weights, **shape.derived_tensors()}, lambda: tokenizer)


def make_task(config: LanguageConfig, shape: Bilinear, rows: int) -> Task:
    """The engine's data is `(training rows, validation rows)` of tokens."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys((_EMBEDDING, "lm_head.weight"), (shape.vocabulary, shape.width))
    for layer in range(shape.layers):
        shapes.update({f"transformer.h.{layer}.{name}": size for name, size in _trained_layer_shapes(shape).items()})
    steps = rows // config.batch_size
    parts = max(1, steps // _STEPS_A_PART)

    def init(key: Array, hyper: Hyper) -> Weights:
        """As PyTorch's layers start. Every kind of MLP has the same tensors, so each gets the same key in all twins."""
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        weights = {
            name: jax.random.uniform(keys[name], size, minval=-1) * size[1] ** -0.5 for name, size in shapes.items()
        }
        return {**weights, _EMBEDDING: jax.random.normal(keys[_EMBEDDING], shapes[_EMBEDDING])}

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        rate = trapezoid(config.learning_rate, max(1, steps // parts * parts * config.epochs))
        return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95, weight_decay=config.weight_decay))

    return Task(
        init=init,
        draw=lambda key, data, rows: data[0][rows],
        loss=lambda weights, tokens, hyper: build(shape, weights).loss(tokens),
        optimizer=optimizer,
        evaluate=lambda weights, data, hyper: {"valid_loss": build(shape, weights).loss(data[1][:_WATCHED_ROWS])},
        examples=rows,
        batch_size=config.batch_size,
        epochs=config.epochs * parts,
        parts=parts,
        mixed_precision=config.mixed_precision,
        batch_axis=0,
    )
