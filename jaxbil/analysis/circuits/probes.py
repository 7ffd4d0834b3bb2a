"""Directions and features that the user names by words."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxbil.analysis.circuits.site import Site
from jaxbil.data.text import documents
from jaxbil.data.tokens import batches, encoded, spellings
from jaxbil.errors import InputError
from jaxbil.lm.transformer import Transformer

Prompts = str | Sequence[str]


def token_of(lm: Transformer, word: str) -> int:
    """The one token for `word` in the middle of a text."""
    if not isinstance(word, str):
        raise InputError(f"Expected a word; got {word!r}.")
    options = [lm.tokenizer(text, add_special_tokens=False)["input_ids"] for text in (" " + word.strip(), word)]
    for tokens in options:
        if len(tokens) == 1 and spellings(lm.tokenizer, tokens)[0].strip().lower() == word.strip().lower():
            return tokens[0]
    raise InputError(f"{word!r} is not one token, but {spellings(lm.tokenizer, options[0])}. Choose a commoner word.")


def unembedding(lm: Transformer, word: str, minus: str | None) -> np.ndarray:
    head = lm.weights()["lm_head.weight"]
    direction = np.asarray(head[token_of(lm, word)], np.float32)
    return direction if minus is None else direction - np.asarray(head[token_of(lm, minus)], np.float32)


def at_last_word(lm: Transformer, prompts: Prompts, point: str, layer: int) -> np.ndarray:
    """[prompts, width]: the activation on each prompt's own last token, before any that the tokenizer adds."""
    texts = list(documents([prompts] if isinstance(prompts, str) else prompts))
    lasts = [max(np.flatnonzero(np.equal(added, 0)), default=-1) for _, added in encoded(texts, lm.tokenizer)]
    if not texts or not 0 <= min(lasts) <= max(lasts) < lm.config.n_ctx:
        raise InputError(f"Give one or more prompts, each of 1 to {lm.config.n_ctx} tokens.")
    rows = []
    for batch in batches(texts, lm.tokenizer, lm.config.n_ctx, 512):
        places = np.array(lasts[batch.first_document :][: batch.documents])
        rows.append(np.asarray(lm.activations(batch.tokens, point, layer))[np.arange(batch.documents), places])
    return np.concatenate(rows)


def contrast(site: Site, prompts: Prompts, against: Prompts, side: str) -> pd.DataFrame:
    if side not in ("out", "in") or (sae := site.sae_out if side == "out" else site.sae_in) is None:
        raise InputError(f'side must be "out", or "in" if there is an input SAE; got {side!r}.')
    point = "mlp-out" if side == "out" else site.point_in
    first, second = (
        np.asarray(sae.encode(at_last_word(site.lm, p, point, site.layer))).mean(0) for p in (prompts, against)
    )
    table = pd.DataFrame({"feature": np.arange(len(first)), "prompts": first, "against": second})
    return table.assign(difference=first - second).sort_values(
        "difference", ascending=False, kind="stable", ignore_index=True
    )
