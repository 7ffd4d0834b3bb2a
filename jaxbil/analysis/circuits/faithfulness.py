"""Checks that the interaction matrices and the SAEs describe the model that runs."""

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


def faithfulness(site: Site, texts: Iterable[str]) -> dict[str, float]:
    """docs/language.md describes the keys. Those about the input SAE are NaN without one."""
    count = site.form.n_outputs
    sampled = np.random.default_rng(0).choice(count, min(_FEATURES, count), replace=False)
    spectrum = decompose(site.form.select(sampled), progress=False)
    mlp, width = site.lm.interaction(site.layer), site.form.n_inputs
    exact, rebuilt_in, rebuilt_out, through = (
        Moments(len(sampled), 1),
        Moments(width, 1),
        Moments(width, 1),
        Moments(count, 1),
    )
    for batch in site.batches(texts):
        reading, counted = site.read(batch), batch.counted.ravel()
        true, rebuilt = _through_sae(site.sae_out, reading.mlp_out, sampled)
        _add_columns(exact, true, spectrum(reading.mlp_in), counted)
        _add_columns(rebuilt_out, reading.mlp_out, rebuilt, counted)
        if site.sae_in is not None:
            rebuilt, pre = _through_input_sae(site.sae_in, site.sae_out, mlp, reading)
            _add_columns(rebuilt_in, reading.source, rebuilt, counted)
            pairs = active(site.sae_out, reading.mlp_out, batch)
            through.add(pairs.feature, pairs.value, np.asarray(pre)[pairs.token, pairs.feature, None])
    r = through.correlations()
    return {
        "eigenpair_error": float(np.sqrt(np.abs(exact.unexplained()[0]))),
        "unexplained_out": float(rebuilt_out.unexplained()[0]),
        "unexplained_in": float(rebuilt_in.unexplained()[0]),
        "lost_through_input": float(through.unexplained()[0]),
        "r_through_input": float(np.nanmean(r)) if np.isfinite(r).any() else np.nan,
    }


def _add_columns(moments: Moments, true: Array, predicted: Array, counted: np.ndarray) -> None:
    """Each column of these [tokens, columns] arrays counts as a feature."""
    a, b = (np.asarray(array)[counted].T for array in (true, predicted))
    moments.add(np.arange(len(a)).repeat(a.shape[1]), a.ravel(), b.reshape(-1, 1))


@jax.jit
def _through_sae(sae: SAE, x: Array, sampled: Array) -> tuple[Array, Array]:
    return sae._preactivations(x)[:, sampled], sae(x)


@jax.jit
def _through_input_sae(sae_in: SAE, sae_out: SAE, mlp: Interaction, reading: Reading) -> tuple[Array, Array]:
    """The input SAE's reconstruction, and the output pre-activations that follow from it."""
    rebuilt = sae_in(reading.source)
    # The norm's true scale for each token: 1 if the SAE sits after it.
    normed, raw = (jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (reading.mlp_in, reading.source))
    return rebuilt, sae_out._preactivations(mlp(rebuilt * normed / jnp.where(raw > 0, raw, 1)))
