"""What a feature's leading eigenpairs predict at each rank, for just the tokens on which it is active."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from tqdm import tqdm

from jaxbil.language.circuits.columns import R_FIT, R_LINEAR, r_column
from jaxbil.language.circuits.dictionaries import Active, Reading, along, numbers_a_call
from jaxbil.language.circuits.forms import ExactForm, FittedForm
from jaxbil.language.circuits.site import Site
from jaxbil.language.quadratic.approximation import Affine
from jaxbil.language.quadratic.regression import LEAST_RIDGE, ridge
from jaxbil.runtime import devices
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum

# A tile is some tokens of one feature, so that its eigenvectors are fetched once for all of them.
_TILE = 16

# Per feature: eigenvalues, eigenvectors, and the linear and constant terms for each rank or for all ranks.
_Terms = tuple[Array, Array, Array | None, Array | None]

_TERMS_AT_ONCE = 2**24  # of terms, held at once


@dataclasses.dataclass(frozen=True)
class Refit:
    """The linear terms of a truncated fit.

    A fit's linear term offsets much of its quadratic one, so it is wrong for a few eigenpairs alone. The best linear
    term for them is the best linear map of the MLP, less the best linear map of those eigenpairs' own terms.

    With z = x - `centre`, a feature's terms in z up to each rank are best matched by `slope @ z + mean`.
    `slope` is [features, ranks, width], and `mean` [features, ranks].
    """

    centre: np.ndarray
    slope: np.ndarray
    mean: np.ndarray

    @staticmethod
    def joined(parts: list["Refit"]) -> "Refit":
        """Of consecutive runs of features."""
        if len(parts) == 1:
            return parts[0]
        slope = np.concatenate([part.slope for part in parts])
        return Refit(parts[0].centre, slope, np.concatenate([part.mean for part in parts]))


def refit(spectrum: Spectrum, ranks: tuple[int, ...], x: np.ndarray, progress: bool = False) -> Refit:
    """By least squares on the inputs `x`, [tokens, width]."""
    centre = x.mean(0, np.float64)
    z = x - centre
    solver = devices.split(ridge(z.T @ z, z.T, LEAST_RIDGE).astype(x.dtype))
    centred = devices.split(z.astype(x.dtype))
    size = max(1, _TERMS_AT_ONCE // (len(x) * spectrum.k))
    blocks = []
    starts = range(0, len(spectrum.values), size)
    for start in tqdm(starts, "Linear terms", unit="block", delay=2, disable=not progress):
        some = slice(start, start + size)
        blocks.append(jax.device_get(_regress(spectrum.values[some], spectrum.vectors[some], centred, solver, ranks)))
    return Refit(centre.astype(x.dtype), *map(np.concatenate, zip(*blocks, strict=True)))


def _within_rank(k: int, ranks: tuple[int, ...]) -> Array:
    """[k, ranks]: whether each eigenpair counts at each rank."""
    return (jnp.arange(k)[:, None] < jnp.array(ranks)).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="ranks")
def _regress(values: Array, vectors: Array, z: Array, solver: Array, ranks: tuple[int, ...]) -> tuple[Array, Array]:
    terms = values[..., None] * einsum("fki,ti->fkt", vectors, z) ** 2
    sums = einsum("fkt,kr->frt", terms, _within_rank(values.shape[1], ranks))
    mean = sums.mean(-1)
    return einsum("frt,it->fri", sums - mean[..., None], solver), mean


@dataclasses.dataclass(frozen=True)
class Eigenpairs:
    """The leading eigenpairs of the ascending `features`, up to the last of the `ranks`. A fit adds its `refit`."""

    spectrum: Spectrum
    ranks: tuple[int, ...]
    features: np.ndarray
    refit: Refit | None = None

    @property
    def columns(self) -> list[str]:
        """Of the correlations with what a `Predictor` gives."""
        return [*map(r_column, self.ranks), *(() if self.refit is None else (R_LINEAR, R_FIT))]

    def at_rank_2(self, site: Site, feature: int, x: np.ndarray) -> np.ndarray:
        """One feature's prediction on the host, before any norm's scale and the offset behind it.

        With a fit it includes the best linear map, and for an exact form the form's own linear term.
        """
        index = int(np.searchsorted(self.features, feature))
        spectrum = self._on_the_host
        z = x if self.refit is None else x - self.refit.centre
        squares = (spectrum.values[index, :2] * (z @ spectrum.vectors[index, :2].T) ** 2).sum(1)
        if self.refit is None:
            linear = 0 if spectrum.linear is None else x @ spectrum.linear[index]
            return squares + linear + (0 if spectrum.constant is None else spectrum.constant[index])
        assert isinstance(site.mlp, FittedForm)
        linear = site.mlp.linear_output(np.asarray(site.raw_readout)[feature], x)
        rank_2 = (index, self.ranks.index(2))
        return linear + squares - z @ self.refit.slope[rank_2] - self.refit.mean[rank_2]

    @functools.cached_property
    def _on_the_host(self) -> Spectrum:
        return jax.tree.map(np.asarray, self.spectrum)


class Predictor:
    """Each device holds the eigenvectors of an equal run of the features, and predicts those."""

    def __init__(self, site: Site, eigenpairs: Eigenpairs) -> None:
        spectrum, features, refit = eigenpairs.spectrum, eigenpairs.features, eigenpairs.refit
        self._site = site
        self._ranks = eigenpairs.ranks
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
        """[pairs, columns]. The pairs' features index the spectrum."""
        site = self._site
        x = reading["mlp-in"]
        if isinstance(site.mlp, ExactForm):
            predicted = self._by_rank(x, pairs)
            if not site.is_scaled:
                return predicted  # the spectrum's constant holds the offset
        else:
            assert self._refit is not None
            assert self._readout is not None
            of_site = pairs._replace(feature=self._features[pairs.feature])
            linear = along(self._readout, _apply(site.mlp.fit.linear, x), of_site)
            whole = along(self._readout, _apply(site.mlp.fit.form, x), of_site)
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
        calls = zip(features, tokens, strict=True)
        sums = jax.device_get([_partial_sums(self._terms, x, *part, self._ranks, mesh) for part in calls])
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
    sums = einsum("tpk,kr->tpr", squares, jnp.asarray(_within_rank(values.shape[1], ranks), squares.dtype))
    if linear is not None:
        sums += einsum("tpi,tri->tpr", x, linear)
    return sums if constant is None else sums + constant[:, None]
