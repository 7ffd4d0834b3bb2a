"""What an edit of one output does to the real model, beside random controls."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from tqdm import tqdm

from jaxbil.language.circuits import ablation_active_text, ablation_moves, edits
from jaxbil.language.circuits.ablation_active_text import ActiveText
from jaxbil.language.circuits.moments_intervals import mean_by_document
from jaxbil.language.circuits.outputs import Directions
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.words import Logit
from jaxbil.language.model.block import Edit
from jaxbil.language.model.parts import Head
from jaxbil.language.model.stream import Stream
from jaxbil.language.passes import LOGIT_BATCH_TOKENS
from jaxbil.language.text.documents import FEWEST_DOCUMENTS
from jaxbil.language.text.tokens_packing import Rows
from jaxbil.tensor.arrays import einsum

_log = logging.getLogger(__name__)

NO_EDIT = "none"
EIGENPAIRS = "eigenpairs"
WHOLE_FIT = "whole fit"
CONTROL_OF = {EIGENPAIRS: "random", WHOLE_FIT: "whole fit, random"}


class _Outcome(NamedTuple):
    """Of one variant of the model. The first three have an entry for each place in the flattened rows."""

    activation: np.ndarray  # on the active tokens alone
    log_probability: np.ndarray
    loss: np.ndarray
    probabilities: np.ndarray  # [vocabulary], the mean over the active tokens


def effects(
    site: Site,
    feature: int,
    texts: Iterable[str],
    pairs: int,
    scale: float,
    controls: int,
    progress: bool = True,
    most_tokens: int | None = None,
) -> pd.DataFrame:
    """A row for the unedited model, each edit and each control. "Active" is where the feature is before any edit.

    All the texts are used or, with `most_tokens`, only enough of them. docs/language.md lists the columns.
    """
    edits_by_name = {EIGENPAIRS: edits.scaling_eigenpairs(site, feature, pairs, scale, controls)}
    if site.fit is not None:
        edits_by_name[WHOLE_FIT] = edits.scaling_whole_fit(site, feature, scale, controls)
    names = [NO_EDIT]
    variants: list[list[Edit]] = [[]]
    for name, its_edits in edits_by_name.items():
        names += [name, *[CONTROL_OF[name]] * controls]
        variants += [[edit] for edit in its_edits]

    if most_tokens is None:
        text = ablation_active_text.all_of(site, feature, texts)
    else:
        text = ablation_active_text.enough_of(site, feature, texts, most_tokens)
    outcomes = _outcomes(site, feature, variants, text, progress)
    table = _table(site, feature, names, outcomes, text)
    if (documents := table["active_documents"][0]) < FEWEST_DOCUMENTS:
        _log.warning(
            "Feature %d is active in %d of the documents, and an interval for its ablation needs %d. Give more text.",
            *(feature, documents, FEWEST_DOCUMENTS),
        )
    return table


def _table(
    site: Site, feature: int, names: Sequence[str], outcomes: Sequence[_Outcome], text: ActiveText
) -> pd.DataFrame:
    active = text.active.ravel()
    documents = text.document.ravel()
    has_loss = (text.counted & np.roll(text.rows.counted, -1, 1)).ravel()  # a document's last token has none
    measures = {
        "activation": ("activation", active),
        "log_probability": ("log_probability", active),
        "loss_active": ("loss", has_loss & active),
        "loss_elsewhere": ("loss", has_loss & ~active),
    }
    if _logit(site, feature) is None:
        del measures["log_probability"]
    sizes = {"documents": len(np.unique(text.document[text.counted])), "active_documents": len(set(documents[active]))}

    unedited = outcomes[0]
    moved: dict[str, tuple[int, str]] = {}
    records: list[dict[str, Any]] = []
    for name, outcome in zip(names, outcomes, strict=True):
        means = {}
        changes: dict[str, float] = {}
        for measure, (field, where) in measures.items():
            values = getattr(outcome, field)[where]
            means[measure] = values.mean() if len(values) else np.nan
            change = mean_by_document(values - getattr(unedited, field)[where], documents[where])
            changes.update(zip(change_columns(measure), change, strict=True))
        if name in CONTROL_OF:  # its controls follow it, and report on the same tokens
            moved = ablation_moves.most_moved(site.lm.tokenizer, unedited.probabilities, outcome.probabilities)
        its_moves = ablation_moves.columns(moved, unedited.probabilities, outcome.probabilities)
        records.append({"edit": name, "active_tokens": active.sum(), **means, **sizes, **changes, **its_moves})
    return pd.DataFrame(records)


def change_columns(measure: str) -> list[str]:
    """Those of the mean paired change, and of the two ends of its interval."""
    return [f"{measure}_change", f"{measure}_change_low", f"{measure}_change_high"]


def _logit(site: Site, feature: int) -> Logit | None:
    outputs = site.outputs
    return outputs.logits[feature] if isinstance(outputs, Directions) and feature < len(outputs.logits) else None


def _outcomes(
    site: Site, feature: int, variants: Sequence[list[Edit]], text: ActiveText, progress: bool
) -> list[_Outcome]:
    """The layers below the site run once for all variants."""
    batches = list(site.reader.batches(text.rows, LOGIT_BATCH_TOKENS))
    active = np.zeros((len(batches), batches[0].tokens.size), bool)
    size = text.active.size  # without the last batch's padding
    active.flat[:size] = text.active

    by_token = np.empty((len(variants), 3, *active.shape))
    sums = np.zeros((len(variants), site.lm.config.n_vocab))
    bar = tqdm(batches, f"Ablating feature {feature}", unit="batch", delay=2, disable=not progress)
    for number, batch in enumerate(bar):
        stream = site.reader.embed(batch).up_to(site.layer)
        for place, variant in enumerate(variants):
            *columns, probabilities = _measure(site, feature, stream, variant, batch, active[number])
            by_token[place, :, number] = columns
            sums[place] += probabilities
    means = sums / (active.sum() or np.nan)
    flat = by_token.reshape(len(variants), 3, -1)[..., :size]
    return [_Outcome._make([*columns, mean]) for columns, mean in zip(flat, means, strict=True)]


def _measure(
    site: Site, feature: int, stream: Stream, variant: list[Edit], batch: Rows, active: np.ndarray
) -> list[np.ndarray]:
    """The fields of an `_Outcome` for one batch, with the probabilities as sums."""
    edited, values = stream.advance(site.points, variant)
    token, minus = _logit(site, feature) or Logit(0)
    predictions = _predict(edited.parts.head, edited.final(), batch.tokens, active, token, minus)
    activation = ablation_active_text.at_tokens(site.outputs.activation, site, feature, values, active)
    return [activation, *map(np.asarray, predictions)]


@jax.jit
def _predict(
    head: Head, x: Array, tokens: Array, active: Array, token: Array, minus: Array | None
) -> tuple[Array, Array, Array]:
    """The log-probability of `token` less that of `minus`, the loss, and the active tokens' summed probabilities."""
    logits = head(x).reshape(tokens.size, -1)
    top = logits.max(-1)
    odds = jnp.exp(logits - top[:, None])
    total = odds.sum(-1)
    log_total = top + jnp.log(total)
    following = jnp.roll(tokens, -1, 1).reshape(-1, 1)
    loss = log_total - jnp.take_along_axis(logits, following, -1)[:, 0]
    log_probability = logits[:, token] - (log_total if minus is None else logits[:, minus])
    return log_probability, loss, einsum("t,tv->v", active / total, odds)
