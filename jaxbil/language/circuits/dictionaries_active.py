"""The pairs of a feature and a token on which it is active, and values computed for those pairs alone."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language.saes.sae import SAE, sparse_codes
from jaxbil.language.text.tokens import Batch
from jaxbil.runtime import backends, devices, devices_sharding
from jaxbil.tensor.arrays import einsum


class Active(NamedTuple):
    """Sorted by feature, and then by the token's place in the flattened batch."""

    feature: np.ndarray
    token: np.ndarray
    value: np.ndarray

    @classmethod
    def empty(cls) -> "Active":
        return cls(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32))

    def only(self, wanted: np.ndarray) -> "Active":
        return Active(*(column[wanted] for column in self))


def active(sae: SAE, x: Array, batch: Batch) -> Active:
    """The latents above zero."""
    values, features = jax.device_get(sparse_codes(sae, x))
    counted = batch.counted.reshape(-1, 1)
    _require_finite(values[counted[:, 0]])
    token, slot = np.nonzero((values > 0) & counted)
    order = np.argsort(features[token, slot], kind="stable")
    return Active(features[token, slot], token, values[token, slot]).only(order)


def everywhere(values: np.ndarray, batch: Batch) -> Active:
    """Each column of `values` [tokens, features] on every counted token."""
    tokens = np.flatnonzero(batch.counted)
    features = values.shape[1]
    _require_finite(values[tokens])
    return Active(np.arange(features).repeat(len(tokens)), np.tile(tokens, features), values[tokens].T.ravel())


def numbers_a_call() -> int:
    return backends.current().gathered_numbers


def along(rows: Array, y: Array, pairs: Active) -> np.ndarray:
    """For each pair, `rows[feature] @ y[token]`."""
    count = len(pairs.token)
    size = max(1, numbers_a_call() // y.shape[-1])
    padding = (0, size - count % size)
    features = np.pad(pairs.feature.astype(np.int32), padding).reshape(-1, size)
    tokens = np.pad(pairs.token.astype(np.int32), padding).reshape(-1, size)
    rows = devices_sharding.on_devices(rows)
    y = devices.place(y, devices.WHOLE)
    return np.concatenate(jax.device_get([_dots(rows, y, *part) for part in zip(features, tokens, strict=True)]))[
        :count
    ]


@jax.jit
def _dots(rows: Array, y: Array, features: Array, tokens: Array) -> Array:
    return einsum("pi,pi->p", rows[features], y[tokens])


def _require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InputError("The model's activations hold NaN or infinity. Check its weights and its attention scale.")
