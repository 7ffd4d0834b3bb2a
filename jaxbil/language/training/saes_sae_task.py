"""Top-k SAEs of an MLP's input and output, as a task for the sweep engine."""

import itertools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxbil.errors import DataError
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.passes import Reader, first_rows
from jaxbil.language.saes.sae import SAE
from jaxbil.language.saes.task_sparse import top_k
from jaxbil.language.saes.task_weights import POINTS, as_sae, initial_weights, unit_rows
from jaxbil.language.text.tokens import batches
from jaxbil.language.training.config import LanguageConfig
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.sweep.task_schedules import trapezoid

KEPT_SIXTEENTHS = (1, 2, 4, 8, 16)  # of the training, after which a version of each SAE is kept
PARTS = KEPT_SIXTEENTHS[-1]  # of a pass over the activations


class Activations:
    """`unit` is [points, tokens, width], centred and scaled to a mean square of 1, as the SAEs train on it."""

    def __init__(self, lm: Transformer, layer: int, texts: Iterable[str], tokens: int) -> None:
        raw = np.empty((len(POINTS), tokens, lm.config.d_model), np.float32)
        filled = 0
        reader = Reader(lm)
        for_limits, texts = itertools.tee(texts)
        limits = reader.limits(first_rows(for_limits, lm, lm.config.n_ctx), layer)
        del for_limits  # or it would keep all that is read after it
        for batch in batches(texts, lm.tokenizer, lm.config.n_ctx, 4096, multiple=jax.local_device_count()):
            wanted, values = reader.counted_in(batch, layer, limits, POINTS)
            counted = np.stack(values)[:, wanted]
            taken = min(counted.shape[1], tokens - filled)
            raw[:, filled : filled + taken] = counted[:, :taken]
            filled += taken
            if filled == tokens:
                break
        self.unit = raw[:, :filled]
        self.mean = self.unit.mean(1, dtype=np.float64).astype(np.float32)
        self.unit -= self.mean[:, None]
        self.scale = np.sqrt(np.einsum("ptw,ptw->p", self.unit, self.unit, dtype=np.float64) / self.unit[0].size)
        self.unit /= self.scale[:, None, None].astype(np.float32)


def fewest_tokens(config: LanguageConfig) -> int:
    return PARTS * config.sae_batch_size


def require_tokens(config: LanguageConfig, tokens: int) -> None:
    available = min(tokens, config.sae_tokens)
    if available < fewest_tokens(config):
        raise DataError(
            f"The SAEs need {fewest_tokens(config):,} tokens, {PARTS} batches, and would get {available:,}. "
            "Give more text, raise sae_tokens or lower sae_batch_size."
        )


def make_task(config: LanguageConfig, tokens: int) -> Task:
    """The engine's data is `Activations.unit`, and a member's `point` is its place in `POINTS`."""
    steps = tokens // config.sae_batch_size // PARTS * PARTS * config.sae_epochs

    def init(key: Array, hyper: Hyper) -> Weights:
        return initial_weights(key, config.sae_latents, config.width, encoder_length=0.5)

    def loss(weights: Weights, both: Array, hyper: Hyper) -> Array:
        x = both[hyper["point"].astype(int)] - weights["decoder_bias"]
        winners = top_k(jax.lax.stop_gradient(x @ weights["encoder"].T), config.sae_k)
        # From here on only the winners' rows are touched, also by the gradient.
        # `saes.sparse` adds in another order, which would change the rounding of stored language runs.
        values = jax.nn.relu(jnp.sum(weights["encoder"][winners] * x[:, None], -1))
        rebuilt = jnp.sum(values[..., None] * unit_rows(weights["decoder"])[winners], 1)
        return jnp.mean((rebuilt - x) ** 2)

    return Task(
        init=init,
        draw=lambda key, unit, rows: unit[:, rows],
        loss=loss,
        optimizer=lambda hyper: optax.adam(trapezoid(config.sae_learning_rate, steps)),
        examples=tokens,
        batch_size=config.sae_batch_size,
        epochs=config.sae_epochs * PARTS,
        parts=PARTS,
        keep=[config.sae_epochs * sixteenths for sixteenths in KEPT_SIXTEENTHS],
        mixed_precision=config.mixed_precision,
        batch_axis=1,
    )


def build(config: LanguageConfig, weights: Mapping[str, np.ndarray], data: Activations, point: int) -> SAE:
    return as_sae(
        weights, data.mean[point], data.scale[point], k=config.sae_k, point=POINTS[point], layer=config.sae_layer
    )
