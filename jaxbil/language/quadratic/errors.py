"""How far fitted MLPs are from the real ones: in their outputs, and in the model's predictions."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language.model.stream import Stream
from jaxbil.language.outliers import Outliers, counted_within, edit_of_tokens
from jaxbil.language.passes import LOGIT_BATCH_TOKENS, ForwardPass, sized
from jaxbil.language.quadratic.approximation import STAND_INS, Approximation, ErrorSums, Replace
from jaxbil.language.text.documents import TextSample
from jaxbil.language.text.tokens import Rows

# By default. A divergence takes the rest of the model, three times for each layer, so it gets fewer.
UNEXPLAINED_TOKENS = 16_384
DIVERGENCE_TOKENS = 2048

Fits = Mapping[int, Approximation]
Case = tuple[tuple[int, ...], str]  # ascending layers, and the stand-in for their MLPs


def unexplained(
    forward: ForwardPass, fits: Fits, rows: Rows
) -> tuple[dict[int, dict[str, float]], dict[int, Outliers]]:
    """By layer, the share of the variance of the MLP's output that each stand-in misses, and the tokens left out."""
    sums = {layer: ErrorSums(fit) for layer, fit in fits.items()}
    limits = {layer: fit.limits for layer, fit in fits.items()}
    found = {layer: Outliers.none_yet(limits[layer], forward.vocabulary) for layer in fits}
    for batch in forward.batches(rows):
        for layer, counted, [x, y] in forward.counted_at(batch, limits, ("mlp-in", "mlp-raw")):
            sums[layer].add(x, y, counted)
            found[layer].note(batch.tokens, batch.counted, counted)
    return {layer: one.unexplained() for layer, one in sums.items()}, found


def of_one_layer(
    forward: ForwardPass, layer: int, fit: Approximation, sample: TextSample, kl_tokens: int
) -> dict[str, float]:
    """The unexplained variance on the whole sample, the divergence on its first `kl_tokens`, and the tokens."""
    if sample.tokens < 2:
        raise InputError("The text is too short to measure the fit on. Give documents of several tokens.")
    shares, found = unexplained(forward, {layer: fit}, sample.rows())
    outlying = int(found[layer].counts.sum())
    comparison = Comparison(forward, {layer: fit}, sample.split(kl_tokens)[0].rows())
    return {**shares[layer], **comparison.divergences(layer), "tokens": sample.tokens - outlying}


class Comparison:
    """The real model's predictions on some rows, against which passes with MLPs replaced are measured.

    The real pass says which tokens count. An edited one could make others outlying, and so spare a bad stand-in.
    """

    def __init__(self, forward: ForwardPass, fits: Fits, rows: Rows) -> None:
        self._fits = fits
        self._batches = list(forward.batches(rows, LOGIT_BATCH_TOKENS))
        self._starts = [forward.entering(batch, min(fits)) for batch in self._batches]
        self._latest = self._starts
        self._counted: list[dict[int, Array]] = []
        self._ends = []
        for batch, stream in zip(self._batches, self._starts, strict=True):
            self._counted.append({})
            for layer in sorted(fits):
                stream, sizes, _ = sized(stream.up_to(layer))
                self._counted[-1][layer] = counted_within(fits[layer].limits, sizes, batch.counted)
            self._ends.append(stream.up_to(len(forward.parts.layout.blocks)))

    def divergences(self, layer: int) -> dict[str, float]:
        """The mean KL divergence from the real model, in nats a token, with each stand-in at that layer."""
        table = self.measure([((layer,), name) for name in STAND_INS])
        return {f"kl{ending}": float(kl) for ending, kl in zip(STAND_INS.values(), table["kl"], strict=True)}

    def replaced_losses(self) -> pd.DataFrame:
        """The loss and the KL divergence with one, half and all of the fitted MLPs replaced by each stand-in."""
        return self.measure(_cases(sorted(self._fits)))

    def measure(self, cases: Sequence[Case]) -> pd.DataFrame:
        """A row for each case: its `kl` from the real model, its `loss`, and the `real_loss`.

        All are measured on the same tokens, which count at every layer that any case replaces.
        """
        layers = sorted({layer for some, _ in cases for layer in some})
        below = self._latest if self._latest[0].layer <= layers[0] else self._starts
        self._latest = [stream.up_to(layers[0]) for stream in below]
        totals = np.zeros((len(cases), 3))
        tokens = np.zeros(3)
        for batch, stream, end, by_layer in zip(self._batches, self._latest, self._ends, self._counted, strict=True):
            real = _log_probabilities(end.logits())
            counted = np.all([by_layer[layer] for layer in layers], 0)
            followed = counted & batch.followed
            tokens += counted.sum(), followed.sum(), followed.sum()
            for row, case in enumerate(cases):
                logits = self._edited(stream, case, by_layer).logits()
                totals[row] += _totals(real, logits, batch.tokens, counted, followed)
        return pd.DataFrame(totals / np.where(tokens, tokens, np.nan), columns=["kl", "loss", "real_loss"])

    def _edited(self, stream: Stream, case: Case, counted: Mapping[int, Array]) -> Stream:
        layers, name = case
        for layer in layers:
            edit = edit_of_tokens("mlp-raw", Replace(self._fits[layer].stand_in(name)), counted[layer])
            stream, _ = stream.up_to(layer).advance(edits=[edit])
        return stream


def labelled_losses(losses: pd.DataFrame, layers: list[int]) -> pd.DataFrame:
    """`replaced_losses` with each row's number of `replaced` MLPs, their `layers`, and the `stand_in`."""
    labels = [(len(some), " ".join(map(str, some)), name) for some, name in _cases(layers)]
    return pd.DataFrame(labels, columns=["replaced", "layers", "stand_in"]).join(losses)


def _cases(layers: list[int]) -> list[Case]:
    """The middle layer, every second one, and all, less any choice that repeats another; each with each stand-in."""
    choices = dict.fromkeys(map(tuple, ([layers[len(layers) // 2]], layers[1::2], layers)))
    return [(some, name) for some in choices if some for name in STAND_INS]


_log_probabilities = jax.jit(jax.nn.log_softmax)


@jax.jit
def _totals(real: Array, logits: Array, tokens: Array, counted: Array, followed: Array) -> Array:
    edited = jax.nn.log_softmax(logits)
    divergence = jnp.sum(jnp.exp(real) * (real - edited), -1)
    following = jnp.roll(tokens, -1, 1)[..., None]
    losses = [-jnp.take_along_axis(side, following, -1)[..., 0] for side in (edited, real)]
    return jnp.stack([divergence.sum(where=counted), *(loss.sum(where=followed) for loss in losses)])
