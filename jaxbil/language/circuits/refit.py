"""The linear term of a truncated fit.

A fit's linear term offsets much of its quadratic one, so it is wrong for a few eigenpairs alone. The best linear
term for them is the best linear map of the MLP, less the best linear map of those eigenpairs' own terms.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxbil.language.quadratic.regression import LEAST_RIDGE, ridge
from jaxbil.runtime import devices
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.spectrum import Spectrum

_NUMBERS = 2**24  # of terms, held at once


@dataclasses.dataclass(frozen=True)
class Refit:
    """With z = x - `centre`, a feature's terms in z up to each rank are best matched by `slope @ z + mean`.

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
    size = max(1, _NUMBERS // (len(x) * spectrum.k))
    blocks = []
    starts = range(0, len(spectrum.values), size)
    for start in tqdm(starts, "Linear terms", unit="block", delay=2, disable=not progress):
        some = slice(start, start + size)
        blocks.append(jax.device_get(_regress(spectrum.values[some], spectrum.vectors[some], centred, solver, ranks)))
    return Refit(centre.astype(x.dtype), *map(np.concatenate, zip(*blocks, strict=True)))


def within_rank(k: int, ranks: tuple[int, ...]) -> Array:
    """[k, ranks]: whether each eigenpair counts at each rank."""
    return (jnp.arange(k)[:, None] < jnp.array(ranks)).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="ranks")
def _regress(values: Array, vectors: Array, z: Array, solver: Array, ranks: tuple[int, ...]) -> tuple[Array, Array]:
    terms = values[..., None] * einsum("fki,ti->fkt", vectors, z) ** 2
    sums = einsum("fkt,kr->frt", terms, within_rank(values.shape[1], ranks))
    mean = sums.mean(-1)
    return einsum("frt,it->fri", sums - mean[..., None], solver), mean
