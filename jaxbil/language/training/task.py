"""The transformer as a task for the sweep engine."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import optax
from jax import Array

from jaxbil.language.model.bilinear import TransformerConfig, rotary_frequencies
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.training.config import LanguageConfig
from jaxbil.sweep.task import Hyper, Task, Weights, trapezoid

_EMBEDDING = "transformer.wte.weight"
_STEPS_A_PART = 40
_WATCHED_ROWS = 32


def architecture(config: LanguageConfig, vocabulary: int) -> TransformerConfig:
    return TransformerConfig(
        n_layer=config.layers,
        n_head=config.heads,
        n_ctx=config.context,
        d_model=config.width,
        d_hidden=4 * config.width,
        n_vocab=vocabulary,
    )


def weight_count(shape: TransformerConfig) -> int:
    in_a_layer = sum(math.prod(size) for size in _trained_layer_shapes(shape).values())
    return shape.n_layer * in_a_layer + 2 * shape.n_vocab * shape.d_model


def _trained_layer_shapes(shape: TransformerConfig) -> dict[str, tuple[int, ...]]:
    return {name: size for name, size in shape.layer_shapes().items() if "rotary" not in name}


def build(shape: TransformerConfig, weights: Mapping[str, Any], tokenizer: Any = None) -> Transformer:
    """The model from its trained weights, which leave out the rotary frequencies."""
    frequencies = rotary_frequencies(shape.d_model // shape.n_head // 2)
    fixed: dict[str, Any] = {
        f"transformer.h.{layer}.attn.rotary.inv_freq": frequencies for layer in range(shape.n_layer)
    }
    return Transformer(shape, {**weights, **fixed}, lambda: tokenizer)


def make_task(config: LanguageConfig, shape: TransformerConfig, rows: int) -> Task:
    """The engine's data is `(training rows, validation rows)` of tokens."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys((_EMBEDDING, "lm_head.weight"), (shape.n_vocab, shape.d_model))
    for layer in range(shape.n_layer):
        shapes.update({f"transformer.h.{layer}.{name}": size for name, size in _trained_layer_shapes(shape).items()})
    steps = rows // config.batch_size
    parts = max(1, steps // _STEPS_A_PART)

    def init(key: Array, hyper: Hyper) -> Weights:
        """As PyTorch's layers start."""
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
