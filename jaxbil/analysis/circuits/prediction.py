"""Low-rank predictions for just the features that are active on each token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil import devices
from jaxbil.analysis.circuits.site import Active
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.spectrum import Spectrum

# A tile is some tokens of one feature, so that its eigenvectors are fetched once for all of them.
_TILE = 16
_NUMBERS = {"cpu": 2**20}  # gathered in one call; on a CPU they should stay in cache
_DEFAULT_NUMBERS = 2**27


class Predictor:
    def __init__(self, spectrum: Spectrum, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.spectrum = devices.place(spectrum, devices.WHOLE)
        numbers_a_tile = (_TILE + spectrum.k) * spectrum.vectors.shape[-1]
        numbers_a_call = _NUMBERS.get(jax.default_backend(), _DEFAULT_NUMBERS)
        self.tiles = max(1, numbers_a_call // numbers_a_tile) * jax.local_device_count()

    def __call__(self, x: Array, pairs: Active) -> np.ndarray:
        """[pairs, ranks]: the leading eigenpairs' terms plus the affine ones. Features index the spectrum."""
        seen, starts, counts = np.unique(pairs.feature, return_index=True, return_counts=True)
        tiles = -(-counts // _TILE)
        first_slots = (np.cumsum(tiles) - tiles) * _TILE
        slot = np.arange(len(pairs.feature)) + (first_slots - starts).repeat(counts)
        calls = max(1, -(-tiles.sum() // self.tiles))
        features = np.zeros((calls, self.tiles), np.int32)
        features.flat[: tiles.sum()] = seen.repeat(tiles)
        tokens = np.zeros((calls, self.tiles, _TILE), np.int32)
        tokens.flat[slot] = pairs.token
        x = devices.place(x, devices.WHOLE)
        placed = (devices.place(part, devices.SPLIT) for part in zip(features, tokens, strict=True))
        sums = jax.device_get([_partial_sums(self.spectrum, x, *part, self.ranks) for part in placed])
        return np.concatenate(sums).reshape(-1, len(self.ranks))[slot]


@functools.partial(jax.jit, static_argnames="ranks")
def _partial_sums(spectrum: Spectrum, x: Array, features: Array, tokens: Array, ranks: tuple[int, ...]) -> Array:
    by_tile = jax.tree.map(lambda leaf: leaf[features], spectrum)
    x = x[tokens]
    terms = by_tile.values[:, None] * einsum("tpi,tki->tpk", x, by_tile.vectors) ** 2
    within_rank = jnp.arange(spectrum.k)[:, None] < jnp.array(ranks)
    sums = einsum("tpk,kr->tpr", terms, within_rank.astype(terms.dtype))
    if by_tile.linear is not None:
        sums += einsum("tpi,ti->tp", x, by_tile.linear)[..., None]
    return sums if by_tile.constant is None else sums + by_tile.constant[:, None, None]
