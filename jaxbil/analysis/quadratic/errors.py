"""How far fitted MLPs are from the real ones: in their outputs, and in the model's predictions."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxbil.analysis.passes import LOGIT_BATCH_TOKENS, Reader
from jaxbil.analysis.quadratic.approximation import STAND_INS, Approximation, ErrorSums, replacing
from jaxbil.analysis.quadratic.summing import at_layers
from jaxbil.data.packing import Rows
from jaxbil.data.sampling import Sample
from jaxbil.errors import InputError
from jaxbil.lm.block import Edit
from jaxbil.lm.stream import Stream

# By default. A divergence takes the rest of the model, three times for each layer, so it gets fewer.
UNEXPLAINED_TOKENS = 16_384
DIVERGENCE_TOKENS = 2048

Fits = Mapping[int, Approximation]


def unexplained(reader: Reader, fits: Fits, rows: Rows) -> dict[int, dict[str, float]]:
    """By layer, the share of the variance of the MLP's output that each stand-in misses."""
    sums = {layer: ErrorSums(fit) for layer, fit in fits.items()}
    for batch in reader.batches(rows):
        for layer, [x, y] in at_layers(reader, batch, sorted(fits), ("mlp-in", "mlp-raw")):
            sums[layer].add(x, y, batch.counted)
    return {layer: one.unexplained() for layer, one in sums.items()}


def of_one_layer(reader: Reader, layer: int, fit: Approximation, sample: Sample, kl_tokens: int) -> dict[str, float]:
    """The unexplained variance on the whole sample, and the divergence on its first `kl_tokens`."""
    if sample.tokens < 2:
        raise InputError("The text is too short to measure the fit on. Give documents of several tokens.")
    comparison = Comparison(reader, sample.split(kl_tokens)[0].rows())
    return {**unexplained(reader, {layer: fit}, sample.rows())[layer], **comparison.divergences(layer, fit)}


class Comparison:
    """The real model's predictions on some rows, against which edited passes are measured."""

    def __init__(self, reader: Reader, rows: Rows) -> None:
        self._batches = list(reader.batches(rows, LOGIT_BATCH_TOKENS))
        self._starts = [reader.embed(batch) for batch in self._batches]
        self._latest = self._starts
        self._ends = [stream.up_to(len(reader.parts.layout.blocks)) for stream in self._starts]

    def divergences(self, layer: int, fit: Approximation) -> dict[str, float]:
        """The mean KL divergence from the real model, in nats a token, with each stand-in at that layer."""
        table = self.measure([{layer: replacing(fit.stand_in(name))} for name in STAND_INS])
        return {f"kl{ending}": float(kl) for ending, kl in zip(STAND_INS.values(), table["kl"], strict=True)}

    def measure(self, variants: Sequence[Mapping[int, Edit]]) -> pd.DataFrame:
        """A row for each variant's edits, by layer: its `kl` from the real model, its `loss`, and the `real_loss`."""
        lowest = min(min(edits) for edits in variants)
        below = self._latest if self._latest[0].layer <= lowest else self._starts
        self._latest = [stream.up_to(lowest) for stream in below]
        totals = np.zeros((len(variants), 3))
        for batch, stream, end in zip(self._batches, self._latest, self._ends, strict=True):
            real = _log_probabilities(end.logits())
            for row, edits in enumerate(variants):
                totals[row] += _totals(
                    real, _edited(stream, edits).logits(), batch.tokens, batch.counted, batch.followed
                )
        counted = sum(batch.counted.sum() for batch in self._batches)
        followed = sum(batch.followed.sum() for batch in self._batches) or np.nan
        return pd.DataFrame(totals / [counted, followed, followed], columns=["kl", "loss", "real_loss"])


def replaced_losses(comparison: Comparison, fits: Fits) -> pd.DataFrame:
    """The loss and the KL divergence with one, half and all of these layers' MLPs replaced by each stand-in."""
    cases = _cases(sorted(fits))
    variants = [{layer: replacing(fits[layer].stand_in(name)) for layer in layers} for layers, name in cases]
    return comparison.measure(variants)


def labelled_losses(losses: pd.DataFrame, layers: list[int]) -> pd.DataFrame:
    """`replaced_losses` with each row's number of `replaced` MLPs, their `layers`, and the `stand_in`."""
    labels = [(len(some), " ".join(map(str, some)), name) for some, name in _cases(layers)]
    return pd.DataFrame(labels, columns=["replaced", "layers", "stand_in"]).join(losses)


def _cases(layers: list[int]) -> list[tuple[tuple[int, ...], str]]:
    """The middle layer, every second one, and all, less any choice that repeats another; each with each stand-in."""
    choices = dict.fromkeys(map(tuple, ([layers[len(layers) // 2]], layers[1::2], layers)))
    return [(some, name) for some in choices if some for name in STAND_INS]


def _edited(stream: Stream, edits: Mapping[int, Edit]) -> Stream:
    for layer in sorted(edits):
        stream, _ = stream.up_to(layer).advance(edits=[edits[layer]])
    return stream


_log_probabilities = jax.jit(jax.nn.log_softmax)


@jax.jit
def _totals(real: Array, logits: Array, tokens: Array, counted: Array, followed: Array) -> Array:
    edited = jax.nn.log_softmax(logits)
    divergence = jnp.sum(jnp.exp(real) * (real - edited), -1)
    following = jnp.roll(tokens, -1, 1)[..., None]
    losses = [-jnp.take_along_axis(side, following, -1)[..., 0] for side in (edited, real)]
    return jnp.stack([divergence.sum(where=counted), *(loss.sum(where=followed) for loss in losses)])
