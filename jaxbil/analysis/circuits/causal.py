"""What an edit of one output does to the real model, beside random controls."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from tqdm import tqdm

from jaxbil.analysis.circuits import edits
from jaxbil.analysis.circuits.outputs import Directions
from jaxbil.analysis.circuits.site import Site
from jaxbil.analysis.circuits.words import Logit
from jaxbil.analysis.quadratic.errors import LOGIT_BATCH_TOKENS
from jaxbil.data.packing import Rows, pack
from jaxbil.lm.block import Edit
from jaxbil.lm.stream import Stream

NO_EDIT = "none"
EIGENPAIRS = "eigenpairs"
WHOLE_FIT = "whole fit"
CONTROL_OF = {EIGENPAIRS: "random", WHOLE_FIT: "whole fit, random"}


def effects(
    site: Site, feature: int, texts: Iterable[str], pairs: int, scale: float, controls: int, progress: bool = True
) -> pd.DataFrame:
    """A row for the unedited model, each edit and each control. "Active" is where the feature is before any edit."""
    edits_by_name = {EIGENPAIRS: edits.scaling_eigenpairs(site, feature, pairs, scale, controls)}
    if site.fit is not None:
        edits_by_name[WHOLE_FIT] = edits.scaling_whole_fit(site, feature, scale, controls)
    names = [NO_EDIT]
    variants: list[list[Edit]] = [[]]
    for name, its_edits in edits_by_name.items():
        names += [name, *[CONTROL_OF[name]] * controls]
        variants += [[edit] for edit in its_edits]

    tables = _by_token(site, feature, variants, texts, progress)
    gates = tables[0]["gate"].to_numpy()
    on = gates > (site.outputs.threshold(gates) if len(gates) else 0)
    records = []
    for name, table in zip(names, tables, strict=True):
        means = {"activation": table["activation"][on].mean()}
        if _logit(site, feature) is not None:
            means["log_probability"] = table["log_probability"][on].mean()
        means["loss_active"] = table["loss"][on].mean()
        means["loss_elsewhere"] = table["loss"][~on].mean()
        records.append({"edit": name, "active_tokens": on.sum(), **means})
    return pd.DataFrame(records)


def _logit(site: Site, feature: int) -> Logit | None:
    outputs = site.outputs
    return outputs.logits[feature] if isinstance(outputs, Directions) and feature < len(outputs.logits) else None


def _by_token(
    site: Site, feature: int, variants: Sequence[list[Edit]], texts: Iterable[str], progress: bool
) -> list[pd.DataFrame]:
    """For each variant, a row for each counted token. The layers below the site run once for all of them."""
    rows, counted = _packed(site, texts)
    pieces: list[list[pd.DataFrame]] = [[] for _ in variants]
    batches = list(site.reader.batches(rows, LOGIT_BATCH_TOKENS))
    for batch in tqdm(batches, f"Ablating feature {feature}", unit="batch", delay=2, disable=not progress):
        stream = site.reader.embed(batch).up_to(site.layer)
        for its_pieces, variant in zip(pieces, variants, strict=True):
            its_pieces.append(_measure(site, feature, stream, variant, batch))
    return [pd.concat(some, ignore_index=True).iloc[np.flatnonzero(counted)] for some in pieces]


def _packed(site: Site, texts: Iterable[str]) -> tuple[Rows, np.ndarray]:
    """The documents in few rows, and which tokens of the flattened rows count."""
    documents = []
    masks = []
    for batch in site.batches(texts):
        for tokens, mask, length in zip(batch.tokens, batch.counted, batch.lengths, strict=False):
            documents.append(tokens[:length])
            masks.append(mask[:length])
    rows, starts = pack(documents, site.context)
    counted = np.zeros(rows.tokens.size, bool)
    for start, mask in zip(starts, masks, strict=True):
        counted[start : start + len(mask)] = mask
    return rows, counted


def _measure(site: Site, feature: int, stream: Stream, variant: list[Edit], batch: Rows) -> pd.DataFrame:
    edited, values = stream.advance(site.points, variant)
    reading = dict(zip(site.points, values, strict=True))
    token, minus = _logit(site, feature) or Logit(0)
    loss, log_probability = _from_logits(edited.logits(), batch.tokens, token, minus)
    columns = {
        "gate": site.outputs.gate(reading, feature),
        "activation": site.outputs.activation(reading, feature),
        "log_probability": log_probability,
        "loss": np.where(np.roll(batch.counted, -1, 1), loss, np.nan),  # a document's last token has no loss
    }
    return pd.DataFrame({name: np.asarray(column, np.float64).ravel() for name, column in columns.items()})


@jax.jit
def _from_logits(logits: Array, tokens: Array, token: Array, minus: Array | None) -> tuple[Array, Array]:
    """The loss on the next token; and the log-probability of `token`, less that of `minus`."""
    logs = jax.nn.log_softmax(logits)
    loss = -jnp.take_along_axis(logs, jnp.roll(tokens, -1, 1)[..., None], -1)[..., 0]
    return loss, logs[..., token] - (0 if minus is None else logs[..., minus])
