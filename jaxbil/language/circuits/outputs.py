"""What is read from an MLP's output: an SAE's features, a transcoder's, or tokens and other directions."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError, NotQuadraticError
from jaxbil.language.circuits.dictionaries import Dictionary, Reading
from jaxbil.language.circuits.dictionaries_active import Active, along, everywhere
from jaxbil.language.circuits.words import Logit
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.sae import SAE, input_scale
from jaxbil.language.text.tokens import Batch
from jaxbil.runtime.devices_sharding import ByRows
from jaxbil.tensor.arrays import as_floats, einsum

STRONGEST_SHARE = 0.1  # a direction has no threshold, so this share of the tokens counts as its active ones

_encode = ByRows(SAE.encode, apart=True)
_preactivations = ByRows(SAE._preactivations)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Outputs:
    """Each output is `scale * (readout @ y) + offset`, where y is the value at `point`.

    Its row of `decoder` is the direction of y in which it is written.
    """

    point: str
    readout: Array
    offset: Array
    decoder: Array
    dictionary: Dictionary | None = None

    @property
    def is_scaled(self) -> bool:
        return False

    def scale(self, reading: Reading) -> Array:
        """[tokens, 1]."""
        return jnp.ones_like(reading[self.point][..., :1])

    def values(self, reading: Reading) -> Array:
        """[tokens, outputs], before any threshold."""
        return einsum("...i,oi->...o", reading[self.point], self.readout)

    def active(self, reading: Reading, batch: Batch) -> Active:
        assert self.dictionary is not None
        return self.dictionary.active(reading, batch)

    def true_values(self, reading: Reading, pairs: Active) -> np.ndarray:
        """What the real MLP gives on those pairs."""
        return pairs.value

    def activation(self, reading: Reading, feature: int) -> Array:
        """[...]: what an edit of that output should change."""
        return einsum("...i,i->...", reading[self.point], self.readout[feature])

    def gate(self, reading: Reading, feature: int) -> Array:
        """[...]: the output is active on the tokens where this is above its `threshold`."""
        assert self.dictionary is not None
        return _encode(self.dictionary.on_devices, self.dictionary.input(reading))[..., feature]

    def threshold(self, gates: np.ndarray) -> float:
        return 0.0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Features(Outputs):
    """An SAE's pre-activations."""

    dictionary: Dictionary

    @property
    def is_scaled(self) -> bool:
        return self.dictionary.config.normalize is not None

    def scale(self, reading: Reading) -> Array:
        return input_scale(self.dictionary.sae, self.dictionary.input(reading))

    def values(self, reading: Reading) -> Array:
        return _preactivations(self.dictionary.on_devices, self.dictionary.input(reading))

    def activation(self, reading: Reading, feature: int) -> Array:
        return self.gate(reading, feature)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TranscoderFeatures(Outputs):
    """The real MLP's output along each feature's decoder, on the tokens where the transcoder has it active."""

    def true_values(self, reading: Reading, pairs: Active) -> np.ndarray:
        return along(self.readout, reading[self.point], pairs)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Directions(Outputs):
    """Tokens, which come first and have `logits`, and the user's own directions. They count on every token."""

    labels: tuple[str, ...]
    logits: tuple[Logit, ...]

    def active(self, reading: Reading, batch: Batch) -> Active:
        return everywhere(np.asarray(self.values(reading)), batch)

    def gate(self, reading: Reading, feature: int) -> Array:
        return self.activation(reading, feature)

    def threshold(self, gates: np.ndarray) -> float:
        return float(np.quantile(gates, 1 - STRONGEST_SHARE))


def features_of(dictionary: Dictionary) -> Outputs:
    config = dictionary.config
    weights = dictionary.sae.weights()
    decoder = weights["decoder"]
    if config.transcoder:
        lengths = jnp.linalg.norm(decoder, axis=1, keepdims=True)
        readout = decoder / jnp.where(lengths > 0, lengths, 1)
        return TranscoderFeatures(
            point=dictionary.rebuilds,
            readout=_centred(readout) if config.centred else readout,
            offset=jnp.zeros(len(decoder)),
            decoder=decoder,
            dictionary=dictionary,
        )
    if config.bilinear:
        raise NotQuadraticError(
            "The output SAE's encoder multiplies two halves, so it is not affine and its features are not quadratic "
            "in the MLP's input. Use an SAE with a plain encoder."
        )
    encoder = weights["encoder"]
    offset = weights["encoder_bias"]
    if config.center:
        offset -= einsum("fi,i->f", encoder, weights["decoder_bias"])
    readout = _centred(encoder) if config.centred or config.normalize == "layer_norm" else encoder
    return Features(point=dictionary.rebuilds, readout=readout, offset=offset, decoder=decoder, dictionary=dictionary)


def directions_of(lm: Transformer, tokens: str | Iterable[str] | None, directions: Any) -> Directions:
    """`directions` are vectors of mlp-out: one, the rows of a matrix, or a mapping from labels."""
    tokens = [] if tokens is None else tokens
    words = tokens if isinstance(tokens, Iterable) and not isinstance(tokens, str) else [tokens]
    logits = tuple(dict.fromkeys(Logit.of(lm, word) for word in words))
    labelled = [(logit.label(lm), logit.direction(lm)) for logit in logits]
    for label, vector in _labelled(directions).items():
        labelled.append((str(label), np.asarray(as_floats(f"Direction {label!r}", vector, width=lm.config.d_model))))
    if not labelled:
        raise InputError("Give at least one token or direction.")
    for label, vector in labelled:
        if not (np.isfinite(vector).all() and vector.any()):
            raise InputError(f"The direction {label!r} is zero, or holds NaN or infinity. Leave it out.")
    rows = jnp.asarray(np.stack([vector for _, vector in labelled]))
    labels = tuple(label for label, _ in labelled)
    return Directions(
        point="mlp-out", readout=rows, offset=jnp.zeros(len(rows)), decoder=rows, labels=labels, logits=logits
    )


def _labelled(directions: Any) -> Mapping[Any, Any]:
    if directions is None or isinstance(directions, Mapping):
        return directions or {}
    rows = np.atleast_2d(np.asarray(as_floats("directions", directions)))
    return {f"direction {index}": row for index, row in enumerate(rows)}


def _centred(rows: Array) -> Array:
    """Reading a vector less its mean is reading it with rows less their means."""
    return rows - rows.mean(1, keepdims=True)
