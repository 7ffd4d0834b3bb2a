"""Checks that the interaction matrices and the SAEs describe the model that runs."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.analysis.circuits.moments import Moments
from jaxbil.analysis.circuits.site import Reading, Site, active
from jaxbil.models.sae import SAE
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction

EXACT_ENOUGH = 1e-3
_FEATURES = 8


@dataclasses.dataclass(frozen=True)
class Faithfulness:
    """docs/language.md describes these measures. Those about the input SAE are NaN without one."""

    eigenpair_error: float
    unexplained_out: float
    unexplained_in: float
    lost_through_input: float
    r_through_input: float

    def as_dict(self) -> dict[str, float]:
        return {name: float(value) for name, value in vars(self).items()}


def faithfulness(site: Site, texts: Iterable[str]) -> Faithfulness:
    features = site.form.n_outputs
    sampled = np.random.default_rng(0).choice(features, min(_FEATURES, features), replace=False)
    spectrum = decompose(site.form.select(sampled), progress=False)
    mlp = site.lm.interaction(site.layer)
    eigenpairs = Moments.empty(len(sampled), 1)
    rebuilt_in = Moments.empty(site.form.n_inputs, 1)
    rebuilt_out = Moments.empty(site.form.n_inputs, 1)
    through_input = Moments.empty(features, 1)
    for batch in site.batches(texts):
        reading = site.read(batch)
        counted = batch.counted.ravel()
        true, rebuilt = _through_sae(site.sae_out, reading.mlp_out, sampled)
        _add_columns(eigenpairs, true, spectrum(reading.mlp_in), counted)
        _add_columns(rebuilt_out, reading.mlp_out, rebuilt, counted)
        if site.sae_in is not None:
            rebuilt, preactivations = _through_input_sae(site.sae_in, site.sae_out, mlp, reading)
            _add_columns(rebuilt_in, reading.source, rebuilt, counted)
            pairs = active(site.sae_out, reading.mlp_out, batch)
            predicted = np.asarray(preactivations)[pairs.token, pairs.feature, None]
            through_input.add(pairs.feature, pairs.value, predicted)
    r = through_input.correlations()
    return Faithfulness(
        eigenpair_error=float(np.sqrt(np.abs(eigenpairs.unexplained()[0]))),
        unexplained_out=float(rebuilt_out.unexplained()[0]),
        unexplained_in=float(rebuilt_in.unexplained()[0]),
        lost_through_input=float(through_input.unexplained()[0]),
        r_through_input=float(np.nanmean(r)) if np.isfinite(r).any() else np.nan,
    )


def _add_columns(moments: Moments, true: Array, predicted: Array, counted: np.ndarray) -> None:
    """Each column of these [tokens, columns] arrays counts as a feature."""
    true_columns = np.asarray(true)[counted].T
    predicted_columns = np.asarray(predicted)[counted].T
    columns, tokens = true_columns.shape
    moments.add(np.arange(columns).repeat(tokens), true_columns.ravel(), predicted_columns.reshape(-1, 1))


@jax.jit
def _through_sae(sae: SAE, x: Array, sampled: Array) -> tuple[Array, Array]:
    return sae._preactivations(x)[:, sampled], sae(x)


@jax.jit
def _through_input_sae(sae_in: SAE, sae_out: SAE, mlp: Interaction, reading: Reading) -> tuple[Array, Array]:
    """The input SAE's reconstruction, and the output pre-activations that follow from it."""
    rebuilt = sae_in(reading.source)
    # The norm's true scale for each token: 1 if the SAE sits after it.
    normed = jnp.linalg.norm(reading.mlp_in, axis=-1, keepdims=True)
    raw = jnp.linalg.norm(reading.source, axis=-1, keepdims=True)
    return rebuilt, sae_out._preactivations(mlp(rebuilt * normed / jnp.where(raw > 0, raw, 1)))
