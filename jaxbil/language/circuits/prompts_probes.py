"""Activations and features at the last word of the user's prompts."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxbil.errors import InputError
from jaxbil.language import outliers
from jaxbil.language.circuits.site import Site
from jaxbil.language.model.layout import ModelConfig
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.text.files import documents
from jaxbil.language.text.tokens import batches, encoded

Prompts = str | Sequence[str]


def at_last_word(lm: Transformer, prompts: Prompts, point: str, layer: int) -> np.ndarray:
    """[prompts, width]: the activation on each prompt's own last token, before any that the tokenizer adds."""
    texts = list(documents([prompts] if isinstance(prompts, str) else prompts))
    lasts = [max(np.flatnonzero(np.equal(added, 0)), default=-1) for _, added in encoded(texts, lm.tokenizer)]
    if not texts or not 0 <= min(lasts) <= max(lasts) < lm.config.n_ctx:
        raise InputError(f"Give one or more prompts, each of 1 to {lm.config.n_ctx} tokens.")
    if isinstance(lm.config, ModelConfig) and min(lasts) == 0:
        raise InputError(
            f"The prompt {texts[lasts.index(0)]!r} is a single token, and a text's first token has activations unlike "
            "all others. Put some words before it."
        )
    rows = []
    for batch in batches(texts, lm.tokenizer, lm.config.n_ctx, 512):
        places = np.array(lasts[batch.first_document :][: batch.documents])
        values = lm.activations(batch.tokens, point, layer, np.ones_like(batch.tokens))
        rows.append(np.asarray(values)[np.arange(batch.documents), places])
    return np.concatenate(rows)


def refuse_outlying(site: Site, prompts: Prompts) -> None:
    """A prompt that ends on an outlying token would find the features of all such tokens, whatever it says."""
    if np.isinf(site.limits).all():
        return
    sizes = outliers.sizes_of(*(at_last_word(site.lm, prompts, point, site.layer) for point in outliers.POINTS))
    texts = documents([prompts] if isinstance(prompts, str) else prompts)
    for text, counts in zip(texts, outliers.counted_within(site.limits, np.asarray(sizes), True), strict=True):
        if not counts:
            raise InputError(
                f"The prompt {text!r} ends on a token that has huge activations in layer {site.layer}, unlike all "
                "others. End it on another word, or put a sentence before it."
            )


def contrast(site: Site, prompts: Prompts, against: Prompts, side: str) -> pd.DataFrame:
    dictionary = {"out": site.outputs.dictionary, "in": site.inputs}.get(side)
    if dictionary is None:
        raise InputError(
            f'side must be "out" if there is an output SAE, or "in" if there is an input SAE; got {side!r}.'
        )

    def mean_latents(some: Prompts) -> np.ndarray:
        refuse_outlying(site, some)
        reading = {dictionary.reads: jnp.asarray(at_last_word(site.lm, some, dictionary.reads, site.layer))}
        return np.asarray(dictionary.sae.encode(dictionary.input(reading))).mean(0)

    first = mean_latents(prompts)
    second = mean_latents(against)
    table = pd.DataFrame({"feature": np.arange(len(first)), "prompts": first, "against": second})
    return table.assign(difference=first - second).sort_values(
        "difference", ascending=False, kind="stable", ignore_index=True
    )
