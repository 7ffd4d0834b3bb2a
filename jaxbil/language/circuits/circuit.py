"""One output feature, described through the input features that drive it."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.tally import TallyState
from jaxbil.tensor.arrays import as_floats
from jaxbil.tensor.factors import unit_factors
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.pairs import Pairs, strongest_interactions
from jaxbil.tensor.spectrum import Spectrum

USUAL_INPUTS = 15
STRONG_PAIRS = 100
_RELATED = 3


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """Without an input SAE, `inputs` and `matrix` are empty and the shares are NaN.

    Attributes:
        feature: the output feature.
        values: its leading eigenvalues.
        inputs: the most strongly interacting `input` features, in order of `cluster`, with their decoder
            directions on the top two eigenvectors, `v1` and `v2`.
        matrix: their interactions, in that order.
        directions: `v1` and `v2` of each unit direction asked for, by `label`.
        related: the `other` output features whose decoders have the highest and lowest `cosine` with this one's.
        share: how much of all squared interactions between different input features the strongest 100 pairs hold.
        chance_share: that share with the dictionary's coordinates shuffled, which keeps both spectra.
        samples: `true` and rank-2 `predicted` activations on some active tokens, if there was text.
        r_fit, r_linear: with a fit and text, how well the whole fit and the best linear map predict the feature.
    """

    feature: int
    values: np.ndarray
    inputs: pd.DataFrame
    matrix: np.ndarray
    directions: pd.DataFrame
    related: pd.DataFrame
    share: float
    chance_share: float
    samples: pd.DataFrame | None = None
    r_fit: float | None = None
    r_linear: float | None = None

    def __repr__(self) -> str:
        return f"Circuit(feature={self.feature}, inputs={self.inputs['input'].tolist()})"


def circuit_on_text(
    site: Site,
    feature: int,
    eigenpairs: Eigenpairs,
    tally: TallyState,
    count: int,
    directions: Mapping[str, np.ndarray],
) -> Circuit:
    """Among the input features that fired, and with some of the feature's active tokens."""
    assert tally.points is not None
    index = int(np.searchsorted(eigenpairs.features, feature))
    spectrum = Spectrum(eigenpairs.spectrum.values[index][None], eigenpairs.spectrum.vectors[index][None])
    circuit = circuit_of(site, feature, spectrum, count, directions, tally.alive_inputs)
    return dataclasses.replace(circuit, samples=tally.points.table(index))


def circuit_of(
    site: Site,
    feature: int,
    spectrum: Spectrum,
    count: int,
    directions: Mapping[str, np.ndarray],
    alive: np.ndarray | None = None,
) -> Circuit:
    """`spectrum` is that of the one feature. `alive` masks the input features to consider."""
    form = site.form.select(feature)
    plane = np.asarray(spectrum.vectors[0, :2], np.float64)
    decoder = site.input_decoder
    candidates = np.arange(len(decoder)) if alive is None else np.flatnonzero(alive)
    chosen, matrix, shares = np.zeros(0, int), np.zeros((0, 0)), (math.nan, math.nan)
    if len(candidates) > 1:
        chosen, matrix, shares = _interactions(form, decoder[candidates], count)
    order, clusters = _clusters(matrix)
    inputs = candidates[chosen[order]]
    units = _unit([as_floats(f"Direction {label!r}", d, width=form.n_inputs) for label, d in directions.items()], plane)
    return Circuit(
        feature,
        np.asarray(spectrum.values[0]),
        pd.DataFrame({"input": inputs, "cluster": clusters, **_projected(decoder[inputs], plane)}),
        matrix[np.ix_(order, order)],
        pd.DataFrame({"label": pd.Series(list(directions), dtype=str), **_projected(units, plane)}),
        _related(_unit(site.outputs.decoder, plane), feature),
        *shares,
    )


def _unit(rows: object, like: np.ndarray) -> np.ndarray:
    array = np.asarray(rows, np.float64).reshape(-1, like.shape[1])
    return array / np.maximum(np.linalg.norm(array, axis=1, keepdims=True), 1e-300)


def _projected(rows: np.ndarray, plane: np.ndarray) -> dict[str, np.ndarray]:
    return {"v1": rows @ plane[0], "v2": rows @ plane[1]}


def _interactions(
    form: Interaction, decoder: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, tuple[float, float]]:
    """The rows of `decoder` in the strongest pairs, their matrix, and the shares of a `Circuit`."""
    factors = unit_factors(form)
    matrix = factors.matrix(0) * factors.scale[0]
    pairs = strongest_interactions(form, 0, decoder, count=max(STRONG_PAIRS, math.comb(count, 2)))
    chosen = pd.unique(np.column_stack([pairs.first, pairs.second]).ravel())[:count]
    rng = np.random.default_rng(0)
    shuffled = decoder[:, rng.permutation(form.n_inputs)] * rng.choice(np.array([-1, 1], np.float32), form.n_inputs)
    by_chance = strongest_interactions(form, 0, shuffled, count=STRONG_PAIRS)
    shares = _share(pairs, decoder, matrix), _share(by_chance, shuffled, matrix)
    return chosen, decoder[chosen] @ matrix @ decoder[chosen].T, shares


def _share(pairs: Pairs, decoder: np.ndarray, matrix: np.ndarray) -> float:
    rows = decoder.astype(np.float64)
    mapped = rows @ matrix
    # The squared norm of rows @ matrix @ rows.T, which is never built.
    total = np.sum((mapped.T @ mapped) * (rows.T @ rows)) - np.sum(np.sum(mapped * rows, 1) ** 2)
    return float(2 * np.sum(pairs.values[:STRONG_PAIRS] ** 2) / total) if total > 0 else math.nan


def _clusters(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order, and the clusters in it. Features cluster if their rows' mean cosine is above 0.5."""
    if len(matrix) < 2:
        return np.arange(len(matrix)), np.zeros(len(matrix), int)
    rows = _unit(matrix, matrix)
    distances = (1 - rows @ rows.T)[np.triu_indices(len(rows), 1)].clip(0)
    tree = hierarchy.linkage(distances, "average", optimal_ordering=True)
    order = hierarchy.leaves_list(tree)
    return order, pd.factorize(hierarchy.fcluster(tree, 0.5, "distance")[order])[0]


def _related(units: np.ndarray, feature: int) -> pd.DataFrame:
    others = pd.DataFrame({"other": np.arange(len(units)), "cosine": units @ units[feature]}).drop(feature)
    others = others.sort_values("cosine", ascending=False)
    return pd.concat([others.head(_RELATED), others.tail(_RELATED)]).drop_duplicates("other", ignore_index=True)
