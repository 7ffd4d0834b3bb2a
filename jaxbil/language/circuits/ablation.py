"""What an edit of one output does to the real model, beside random controls.

It is measured on documents in which the output is active: in the output itself, the loss, and the next tokens.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from tqdm import tqdm

from jaxbil.language.circuits import edits
from jaxbil.language.circuits.dictionaries import Reading
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.positions import ALL, tiles
from jaxbil.language.circuits.site import Site
from jaxbil.language.intervals import mean_by_document
from jaxbil.language.model.block import Edit
from jaxbil.language.model.parts import Head
from jaxbil.language.model.stream import Stream
from jaxbil.language.outliers import edit_of_tokens
from jaxbil.language.passes import LOGIT_BATCH_TOKENS
from jaxbil.language.text.documents import FEWEST_DOCUMENTS
from jaxbil.language.text.entries import Entry
from jaxbil.language.text.tokens import Rows, pack, spellings
from jaxbil.language.words import Logit
from jaxbil.tensor.arrays import einsum

_log = logging.getLogger(__name__)

NO_EDIT = "none"
EIGENPAIRS = "eigenpairs"
WHOLE_FIT = "whole fit"
CONTROL_OF = {EIGENPAIRS: "random", WHOLE_FIT: "whole fit, random"}

ENOUGH_TOKENS = 200  # active ones
ENOUGH_DOCUMENTS = 30  # an interval rests on documents, however many tokens each one has

CONTROLS = 5  # of each edit in a run

_MOST_TOKENS = 8192
_MOST_FOR_A_DIRECTION = 1536
_PREDICTED = 128  # tokens of a row at a time, where only some get logits

WAYS = {"rose": +1, "fell": -1}
LISTED = 5  # tokens each way
LARGEST_MOVE = "largest_move"

_ROUNDING = 1e-6  # a smaller change of a probability may be float32's


class _ActiveText(NamedTuple):
    """Packed documents. `counted` and `active` are [rows, length]. `predicted` has each row's places with logits."""

    rows: Rows
    counted: np.ndarray
    active: np.ndarray
    predicted: np.ndarray


class _Outcome(NamedTuple):
    """Of one variant of the model. The first three have an entry for each place in the flattened rows."""

    activation: np.ndarray  # on the active tokens alone
    log_probability: np.ndarray
    loss: np.ndarray
    probabilities: np.ndarray  # [vocabulary], the mean over the active tokens


def most_tokens(*, is_dense: bool, has_fit: bool) -> int:
    """Under each edit in a run. A fit has twice the edits, and a direction is active on a tenth of any document."""
    return _MOST_FOR_A_DIRECTION if is_dense else _MOST_TOKENS >> has_fit


def effects(
    site: Site,
    feature: int,
    texts: Iterable[Entry],
    of_pairs: Sequence[Edit],
    scale: float,
    progress: bool = True,
    most_tokens: int | None = None,
) -> pd.DataFrame:
    """A row for the unedited model, each edit and each control. "Active" is where the feature is before any edit.

    `of_pairs` are the edit that multiplies its pairs by `scale`, and then its controls.
    All the texts are used or, with `most_tokens`, only enough of them. docs/language.md lists the columns.
    """
    controls = len(of_pairs) - 1
    edits_by_name = {EIGENPAIRS: of_pairs}
    if isinstance(site.mlp, FittedForm):
        edits_by_name[WHOLE_FIT] = edits.scaling_whole_fit(site, site.mlp, feature, scale, controls)
    names = [NO_EDIT]
    variants: list[list[Edit]] = [[]]
    for name, its_edits in edits_by_name.items():
        names += [name, *[CONTROL_OF[name]] * controls]
        variants += [[edit] for edit in its_edits]

    documents = _documents(site, feature, texts)
    text = _packed(site, feature, _enough(site, feature, documents, most_tokens) if most_tokens else list(documents))
    if most_tokens and site.outputs.is_dense:
        text = text._replace(predicted=_active_and_others(text))
    outcomes = _outcomes(site, feature, variants, text, progress)
    table = _table(site, feature, names, outcomes, text)
    if (count := table["active_documents"][0]) < FEWEST_DOCUMENTS:
        _log.warning(
            "Feature %d is active in %d of the documents, and an interval for its ablation needs %d. Give more text.",
            *(feature, count, FEWEST_DOCUMENTS),
        )
    return table


def _table(
    site: Site, feature: int, names: Sequence[str], outcomes: Sequence[_Outcome], text: _ActiveText
) -> pd.DataFrame:
    active = text.active.ravel()
    documents = text.rows.documents.ravel()
    has_logits = np.zeros_like(text.active)
    np.put_along_axis(has_logits, text.predicted, True, 1)
    has_loss = (text.counted & text.rows.followed & has_logits).ravel()  # a document's last token has none
    measures = {
        "activation": ("activation", active),
        "log_probability": ("log_probability", active),
        "loss_active": ("loss", has_loss & active),
        "loss_elsewhere": ("loss", has_loss & ~active),
    }
    if site.outputs.logit(feature) is None:
        del measures["log_probability"]
    sizes = {
        "documents": len(np.unique(text.rows.documents[text.counted])),
        "active_documents": len(set(documents[active])),
    }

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
            moved = _most_changed(site.lm.tokenizer, unedited.probabilities, outcome.probabilities)
        next_tokens = _next_token_columns(moved, unedited.probabilities, outcome.probabilities)
        records.append({"edit": name, "active_tokens": active.sum(), **means, **sizes, **changes, **next_tokens})
    return pd.DataFrame(records)


def change_columns(measure: str) -> list[str]:
    """Those of the mean paired change, and of the two ends of its interval."""
    return [f"{measure}_change", f"{measure}_change_low", f"{measure}_change_high"]


def _outcomes(
    site: Site, feature: int, variants: Sequence[list[Edit]], text: _ActiveText, progress: bool
) -> list[_Outcome]:
    """The layers below the site run once for all variants."""
    batches = list(site.forward.batches(text.rows, LOGIT_BATCH_TOKENS))
    active = np.zeros((len(batches), batches[0].tokens.size), bool)
    size = text.active.size  # without the last batch's padding
    active.flat[:size] = text.active

    predicted = np.resize(text.predicted, (len(batches), len(batches[0].tokens), text.predicted.shape[1]))

    by_token = np.empty((len(variants), 3, *active.shape))
    sums = np.zeros((len(variants), site.lm.config.n_vocab))
    bar = tqdm(batches, f"Ablating feature {feature}", unit="batch", delay=2, disable=not progress)
    for number, batch in enumerate(bar):
        stream = site.forward.entering(batch, site.layer)
        for place, variant in enumerate(variants):
            *columns, probabilities = _measure(site, feature, stream, variant, batch, active[number], predicted[number])
            by_token[place, :, number] = columns
            sums[place] += probabilities
    means = sums / (active.sum() or np.nan)
    flat = by_token.reshape(len(variants), 3, -1)[..., :size]
    return [_Outcome._make([*columns, mean]) for columns, mean in zip(flat, means, strict=True)]


def _measure(
    site: Site, feature: int, stream: Stream, variant: list[Edit], batch: Rows, active: np.ndarray, places: np.ndarray
) -> list[np.ndarray]:
    """The fields of an `_Outcome` for one batch, with the probabilities as sums."""
    if isinstance(site.mlp, FittedForm):  # which says nothing of the turns of a chat that do not count
        variant = [edit_of_tokens(edit.point, edit.change, batch.counted) for edit in variant]
    edited, values = stream.advance(site.points, variant)
    token, minus = site.outputs.logit(feature) or Logit(0)
    following, is_active = (
        np.take_along_axis(array, places, 1)
        for array in (np.roll(batch.tokens, -1, 1), active.reshape(batch.tokens.shape))
    )
    *found, probabilities = _predict(edited.parts.head, edited.final(), places, following, is_active, token, minus)
    activation = _at_tokens(site.outputs.activation, site, feature, values, active)
    columns = np.full((len(found), *batch.tokens.shape), np.nan)
    np.put_along_axis(columns, places[None], np.asarray(found), 2)
    return [activation, *columns.reshape(len(found), -1), np.asarray(probabilities)]


@jax.jit
def _predict(
    head: Head, x: Array, places: Array, following: Array, active: Array, token: Array, minus: Array | None
) -> tuple[Array, Array, Array]:
    """At the `places`: log p of `token` less that of `minus`, the loss, and the active tokens' summed probabilities."""
    logits = head(jnp.take_along_axis(x, places[..., None], 1))
    top = logits.max(-1)
    odds = jnp.exp(logits - top[..., None])
    total = odds.sum(-1)
    log_total = top + jnp.log(total)
    loss = log_total - jnp.take_along_axis(logits, following[..., None], -1)[..., 0]
    log_probability = logits[..., token] - (log_total if minus is None else logits[..., minus])
    return log_probability, loss, einsum("rt,rtv->v", active / total, odds)


class _Document(NamedTuple):
    """`counted` are those of its `candidates` that are not outlying."""

    tokens: np.ndarray
    candidates: np.ndarray
    counted: np.ndarray
    gates: np.ndarray


def _enough(site: Site, feature: int, documents: Iterable[_Document], most_tokens: int) -> list[_Document]:
    """The first documents in which the feature is active, until they are enough or reach `most_tokens`.

    However long they are, there are as many as an interval needs.
    """
    chosen: list[_Document] = []
    last_read = []
    for document in documents:
        last_read = [document]
        # A direction's threshold is a quantile, so that any one document has some active tokens.
        if not _active(site, feature, [document])[0].any():
            continue
        chosen.append(document)
        counts = [active.sum() for active in _active(site, feature, chosen)]
        is_enough = sum(counts) >= ENOUGH_TOKENS and np.count_nonzero(counts) >= ENOUGH_DOCUMENTS
        tokens = sum(1 + one.candidates.sum() for one in chosen)
        is_full = tokens >= most_tokens and np.count_nonzero(counts) >= FEWEST_DOCUMENTS
        if is_enough or is_full:
            break
    return chosen or last_read


def _at_tokens(
    measure: Callable[[Reading, int], Array], site: Site, feature: int, values: Sequence[Array], wanted: np.ndarray
) -> np.ndarray:
    """A measure of the feature from the `values` at the site's points, on the `wanted` flat tokens. Others get NaN."""
    flat = [np.asarray(value).reshape(len(wanted), -1) for value in values]
    found = np.full(len(wanted), np.nan)
    for tile in tiles(np.flatnonzero(wanted)):
        reading = {point: jnp.asarray(value[tile]) for point, value in zip(site.points, flat, strict=True)}
        found[tile] = measure(reading, feature)
    return found


def _documents(site: Site, feature: int, texts: Iterable[Entry]) -> Iterator[_Document]:
    for batch in site.batches(texts):
        rows = pack(batch.by_document(batch.tokens), site.mlp.context, batch.by_document(batch.counted))
        by_batch = [_read(site, feature, some) for some in site.forward.batches(rows, LOGIT_BATCH_TOKENS)]
        counted, gates = map(np.concatenate, zip(*by_batch, strict=True))
        yield from map(_Document, *map(rows.by_document, (rows.tokens, rows.counted, counted, gates)))


def _read(site: Site, feature: int, batch: Rows) -> tuple[np.ndarray, np.ndarray]:
    """For each place of the flattened batch, whether it counts, and the feature's gate if it is chosen."""
    # The shapes and the call are those of the unedited pass that follows, so the two compile once and round alike.
    _, values = site.forward.entering(batch, site.layer).advance(site.points)
    counted = site.counted(dict(zip(site.points, values, strict=True)), batch.counted).ravel()
    chosen = site.positions.chosen(site.forward, batch)[:, site.positions.column(feature)]
    if _is_active_throughout(site, feature):
        return counted, chosen.astype(float)
    return counted, _at_tokens(site.outputs.gate, site, feature, values, chosen)


def _is_active_throughout(site: Site, feature: int) -> bool:
    """A direction is active on all the positions that were chosen for it. If none were, it is where it is highest."""
    return site.outputs.is_dense and site.positions.kind_of(feature) != ALL


def _active(site: Site, feature: int, documents: Sequence[_Document]) -> list[np.ndarray]:
    gates = np.concatenate([document.gates[document.counted] for document in documents])
    threshold = site.outputs.threshold(gates) if len(gates) and not _is_active_throughout(site, feature) else 0
    return [document.counted & (document.gates > threshold) for document in documents]


def _packed(site: Site, feature: int, documents: Sequence[_Document]) -> _ActiveText:
    rows = pack([one.tokens for one in documents], site.mlp.context, [one.candidates for one in documents])
    counted, active = np.zeros((2, *rows.tokens.shape), bool)
    places = np.concatenate(rows.by_document(np.arange(rows.tokens.size)))
    counted.flat[places] = np.concatenate([document.counted for document in documents])
    active.flat[places] = np.concatenate(_active(site, feature, documents))
    return _ActiveText(rows, counted, active, np.indices(active.shape)[1])


def _active_and_others(text: _ActiveText) -> np.ndarray:
    """In each row, the active places and a random sample of the rest. Logits can cost as much as the layers above."""
    count = _PREDICTED * (1 + text.active.sum(1).max() // _PREDICTED)
    keys = np.random.default_rng(0).random(text.active.shape) + 2 * ~text.counted - 2 * text.active
    return np.argsort(keys, axis=1)[:, :count]


class NextToken(NamedTuple):
    """Its mean probability on the active tokens, before and after an edit."""

    token: str
    before: float
    after: float


_NO_TOKEN = NextToken("", np.nan, np.nan)


def _most_changed(tokenizer: Any, before: np.ndarray, after: np.ndarray) -> dict[str, tuple[int, str]]:
    """By its place, such as "rose_1", each token's number and spelling. Fewer than `LISTED` may have moved."""
    moved = {}
    for way, sign in WAYS.items():
        gains = sign * (after - before)
        tokens = [int(token) for token in np.argsort(-gains, kind="stable")[:LISTED] if gains[token] > _ROUNDING]
        for place, token, spelling in zip(places(way), tokens, spellings(tokenizer, tokens), strict=False):
            # A null byte, or a row that only pads the vocabulary, has no spelling to tell it by.
            moved[place] = (token, spelling if spelling.strip("\0") else f"<token {token}>")
    return moved


def _next_token_columns(moved: Mapping[str, tuple[int, str]], before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    """What one edit does to those tokens, and the most that it does to any."""
    cells: dict[str, Any] = {LARGEST_MOVE: np.abs(after - before).max()}
    for way in WAYS:
        for place in places(way):
            move = _NO_TOKEN
            if place in moved:
                token, spelling = moved[place]
                move = NextToken(spelling, before[token], after[token])
            cells.update({f"{place}_{field}": value for field, value in move._asdict().items()})
    return cells


def without_next_tokens(effects: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The table of effects without these columns, and they alone. Users average the first, so it holds no tokens."""
    names = [
        LARGEST_MOVE,
        *(f"{place}_{field}" for way in WAYS for place in places(way) for field in NextToken._fields),
    ]
    return effects.drop(columns=names), effects[names]


def places(way: str) -> list[str]:
    return [f"{way}_{number + 1}" for number in range(LISTED)]
