"""Low-rank predictions for just the features that are active on each token."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxbil.language.circuits.dictionaries import Active, Reading, along, numbers_a_call
from jaxbil.language.circuits.refit import Refit, within_rank
from jaxbil.language.circuits.site import Site
from jaxbil.language.quadratic.approximation import Affine
from jaxbil.runtime import devices
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum

# A tile is some tokens of one feature, so that its eigenvectors are fetched once for all of them.
_TILE = 16

# Per feature: eigenvalues, eigenvectors, and the linear and constant terms for each rank or for all ranks.
_Terms = tuple[Array, Array, Array | None, Array | None]


class Predictor:
    """`spectrum` has an output for each of `features`. A site with a fit needs the `refit` of that spectrum.

    Each device holds the eigenvectors of an equal run of the features, and predicts those.
    """

    def __init__(
        self, site: Site, spectrum: Spectrum, ranks: tuple[int, ...], features: np.ndarray, refit: Refit | None
    ) -> None:
        self._site = site
        self._ranks = ranks
        self._refit = refit
        if refit is None:
            affine = jax.tree.map(lambda term: term[:, None], (spectrum.linear, spectrum.constant))
        else:
            affine = (-refit.slope, -refit.mean)
        self._terms = jax.tree.map(devices.split_by_row, (spectrum.values, spectrum.vectors, *affine))
        self._features = features
        self._share = math.ceil(len(features) / jax.local_device_count())
        self._readout = None if refit is None else devices.on_devices(site.raw_readout)
        self._offset = np.asarray(site.outputs.offset)[features, None]
        self._tiles = tiles_a_call(spectrum.k, spectrum.vectors.shape[-1])

    def __call__(self, reading: Reading, pairs: Active) -> np.ndarray:
        """[pairs, ranks], and with a fit two more columns: the linear baseline, and the whole fit.

        The pairs' features index the spectrum.
        """
        site = self._site
        x = reading["mlp-in"]
        if site.fit is None:
            predicted = self._by_rank(x, pairs)
            if not site.is_scaled:
                return predicted  # the spectrum's constant holds the offset
        else:
            assert self._refit is not None
            assert self._readout is not None
            of_site = pairs._replace(feature=self._features[pairs.feature])
            linear = along(self._readout, _apply(site.fit.linear, x), of_site)
            whole = along(self._readout, _apply(site.fit.form, x), of_site)
            by_rank = linear[:, None] + self._by_rank(x - self._refit.centre, pairs)
            predicted = np.column_stack([by_rank, linear, whole])
        return site.scale(reading)[pairs.token] * predicted + self._offset[pairs.feature]

    def _by_rank(self, x: Array, pairs: Active) -> np.ndarray:
        seen, starts, counts = np.unique(pairs.feature, return_index=True, return_counts=True)
        tiles = -(-counts // _TILE)
        first_slots = (np.cumsum(tiles) - tiles) * _TILE
        tile, place = np.divmod(np.arange(len(pairs.feature)) + (first_slots - starts).repeat(counts), _TILE)

        # Every call gives each device the next tiles of its own features.
        device, own_feature = np.divmod(seen.repeat(tiles), self._share)
        call, turn = np.divmod(np.arange(len(device)) - np.searchsorted(device, device), self._tiles)
        row = device * self._tiles + turn
        features = np.zeros((call.max(initial=0) + 1, jax.local_device_count() * self._tiles), np.int32)
        features[call, row] = own_feature
        slot = (call[tile], row[tile], place)
        tokens = np.zeros((*features.shape, _TILE), np.int32)
        tokens[slot] = pairs.token

        x = devices.place(x, devices.WHOLE)
        mesh = devices.local_mesh()
        placed = (devices.place(part, devices.SPLIT) for part in zip(features, tokens, strict=True))
        sums = jax.device_get([_partial_sums(self._terms, x, *part, self._ranks, mesh) for part in placed])
        return np.stack(sums)[slot]


def tiles_a_call(rank: int, width: int) -> int:
    """On each device."""
    return max(1, numbers_a_call() // ((_TILE + rank) * width))


@jax.jit
def _apply(function: Interaction | Affine, x: Array) -> Array:
    return function(x)


@functools.partial(jax.jit, static_argnames=("ranks", "mesh"))
def _partial_sums(terms: _Terms, x: Array, features: Array, tokens: Array, ranks: tuple[int, ...], mesh: Mesh) -> Array:
    own_sums = functools.partial(_own_sums, ranks=ranks)
    if mesh.size > 1:
        specs = (devices.SPLIT, devices.WHOLE, devices.SPLIT, devices.SPLIT)
        return jax.shard_map(own_sums, mesh=mesh, in_specs=specs, out_specs=devices.SPLIT)(terms, x, features, tokens)
    return own_sums(terms, x, features, tokens)


def _own_sums(terms: _Terms, x: Array, features: Array, tokens: Array, ranks: tuple[int, ...]) -> Array:
    values, vectors, linear, constant = jax.tree.map(lambda leaf: leaf[features], terms)
    x = x[tokens]
    squares = values[:, None] * einsum("tpi,tki->tpk", x, vectors) ** 2
    sums = einsum("tpk,kr->tpr", squares, jnp.asarray(within_rank(values.shape[1], ranks), squares.dtype))
    if linear is not None:
        sums += einsum("tpi,tri->tpr", x, linear)
    return sums if constant is None else sums + constant[:, None]
