"""Edit a feature's eigenpairs in the model's weights, and measure what changes."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax import Array

from jaxbil.analysis.circuits.search import product_terms
from jaxbil.analysis.circuits.site import Site
from jaxbil.data.tokens import Batch, batches
from jaxbil.errors import InputError
from jaxbil.lm.transformer import Transformer, with_added_units
from jaxbil.models.sae import SAE
from jaxbil.tensor.arrays import as_floats
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction

_BATCH_TOKENS = 1024  # the logits are [tokens, vocabulary]


def can_edit(site: Site, feature: int) -> bool:
    encoder, decoder = _rows(site, feature)
    return bool(abs(encoder @ decoder) > 1e-3 * np.linalg.norm(encoder) * np.linalg.norm(decoder))


def edited(site: Site, feature: int, pairs: int, scale: float, random_seed: int | None = None) -> Transformer:
    """The model with the terms of the feature's leading eigenpairs multiplied by `scale`.

    The change is written along the feature's decoder. With `random_seed`, the same eigenvalues get random vectors.
    """
    if not can_edit(site, feature):
        raise InputError(f"Feature {feature}'s encoder does not read what its decoder writes. Choose another feature.")
    spectrum = decompose(site.form.select(feature), pairs, tolerance=1e-4, progress=False)
    vectors = np.asarray(spectrum.vectors[0])
    if random_seed is not None:
        vectors = np.linalg.qr(np.random.default_rng(random_seed).standard_normal(vectors.T.shape))[0].T
    encoder, decoder = _rows(site, feature)
    out = np.outer(decoder / (encoder @ decoder), (scale - 1) * np.asarray(spectrum.values[0]))
    return with_added_units(site.lm, site.layer, Interaction(vectors, vectors, out))


def without_product(site: Site, a: Any, b: Any, keep: Iterable[Any]) -> Transformer:
    """The model whose MLP no longer multiplies the input's part along `a` by its part along `b`.

    Those parts are coordinates in a basis that begins with `a`, `b` and `keep`, and is orthogonal to them otherwise.
    """
    terms = product_terms(site.lm.interaction(site.layer), a, b)
    basis = np.stack([as_floats("Each direction", row, width=len(terms)) for row in (a, b, *keep)]).astype(np.float64)
    first, second = np.linalg.pinv(basis, rtol=1e-6).T[:2]
    return with_added_units(site.lm, site.layer, Interaction([first], [second], -terms[:, None]))


def effects(site: Site, feature: int, texts: Iterable[str], pairs: int, scale: float, controls: int) -> pd.DataFrame:
    """A row for the unedited model, the edit and each control. "Active" is where the feature is before any edit."""
    rows = list(batches(texts, site.lm.tokenizer, site.lm.config.n_ctx, _BATCH_TOKENS))
    counted = np.concatenate([batch.counted.ravel() for batch in rows])
    latents, losses = _run(site, site.lm, feature, rows)
    on, off = counted & (latents > 0), counted & (latents <= 0)

    def record(edit: str, latents: np.ndarray, losses: np.ndarray) -> dict[str, object]:
        means = {"activation": latents[on], "loss_active": losses[on], "loss_elsewhere": losses[off]}
        return {"edit": edit, "active_tokens": on.sum(), **{k: pd.Series(v).mean() for k, v in means.items()}}

    records = [record("none", latents, losses)]
    for edit, seed in [("eigenpairs", None), *(("random", seed) for seed in range(controls))]:
        records.append(record(edit, *_run(site, edited(site, feature, pairs, scale, seed), feature, rows)))
    return pd.DataFrame(records)


def _rows(site: Site, feature: int) -> tuple[np.ndarray, np.ndarray]:
    weights = site.sae_out.weights()
    return np.asarray(weights["encoder"][feature], np.float64), np.asarray(weights["decoder"][feature], np.float64)


def _run(site: Site, lm: Transformer, feature: int, rows: list[Batch]) -> tuple[np.ndarray, np.ndarray]:
    """Per token: the feature's latent, and the loss on the next token, or NaN where none follows."""
    latents, losses = [], []
    for batch in rows:
        mlp_out = lm.activations(batch.tokens, "mlp-out", site.layer)
        latent, loss = _measures(site.sae_out, mlp_out, feature, lm(batch.tokens), batch.tokens)
        latents.append(np.ravel(latent))
        losses.append(np.where(np.pad(batch.counted[:, 1:], ((0, 0), (0, 1))), loss, np.nan).ravel())
    return np.concatenate(latents).astype(np.float64), np.concatenate(losses).astype(np.float64)


@jax.jit
def _measures(sae: SAE, mlp_out: Array, feature: Array, logits: Array, tokens: Array) -> tuple[Array, Array]:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1))
    return sae.encode(mlp_out)[..., feature], losses
