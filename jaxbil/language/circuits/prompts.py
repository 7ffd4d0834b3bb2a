"""The user's prompts: features at their last word, and one output split token by token into its terms."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxbil.errors import InputError
from jaxbil.language import outliers
from jaxbil.language.circuits.forms import ExactForm, FittedForm
from jaxbil.language.circuits.input_terms import Codes, InputTerms
from jaxbil.language.circuits.pages.notebook import as_html
from jaxbil.language.circuits.site import Observation, Quadratic, Site, quadratics
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.text.files import documents
from jaxbil.language.text.tokens import batches, encoded, spellings
from jaxbil.tensor.spectrum import Spectrum

Prompts = str | Sequence[str]


def at_last_word(lm: Transformer, prompts: Prompts, point: str, layer: int) -> np.ndarray:
    """[prompts, width]: the activation on each prompt's own last token, before any that the tokenizer adds."""
    texts = list(documents([prompts] if isinstance(prompts, str) else prompts))
    lasts = [max(np.flatnonzero(np.equal(added, 0)), default=-1) for _, added in encoded(texts, lm.tokenizer)]
    if not texts or not 0 <= min(lasts) <= max(lasts) < lm.config.n_ctx:
        raise InputError(f"Give one or more prompts, each of 1 to {lm.config.n_ctx} tokens.")
    if lm.config.first_token_is_special and min(lasts) == 0:
        raise InputError(
            f"The prompt {texts[lasts.index(0)]!r} is a single token, and a text's first token has activations unlike "
            "all others. Put some words before it."
        )
    rows = []
    for batch in batches(texts, lm.tokenizer, lm.config.n_ctx, 512):
        places = np.array(lasts[batch.span.start : batch.span.stop])
        values = lm.activations(batch.tokens, point, layer, np.ones_like(batch.tokens))
        rows.append(np.asarray(values)[np.arange(len(places)), places])
    return np.concatenate(rows)


def refuse_outlying(site: Site, prompts: Prompts) -> None:
    """A prompt that ends on an outlying token would find the features of all such tokens, whatever it says."""
    if np.isinf(site.limits).all():
        return
    sizes = outliers.sizes_of(*(at_last_word(site.lm, prompts, point, site.layer) for point in outliers.SIZED_POINTS))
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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PromptExplanation:
    """From `Circuits.explain`. A notebook draws it.

    Attributes:
        values: the eigenvalues of the pairs that are shown.
        is_in_own_metric: whether they used text.
        tokens: by `position`, each `token`, the feature's `activation`, and its `value` before any threshold.
            The value is the sum of `pair_1` and so on, `other_pairs`, `affine` and any `fit_error`.
            With an input SAE it is also the sum of `resting`, `input_pairs`, `sae_error` and any `fit_error`.
        inputs: by `position`, the `term` of each active pair of input features, `first` and `second`, largest first.
            A second of -1 marks the first one's term with the SAE's bias and any linear part.
            Only a token's 64 strongest input features are listed, though `input_pairs` counts all.
    """

    feature: int
    values: np.ndarray
    is_in_own_metric: bool
    tokens: pd.DataFrame
    inputs: pd.DataFrame

    def __repr__(self) -> str:
        table = self.tokens.to_string(float_format="{:.3f}".format, formatters={"token": repr})
        return f"{self._title}\n{table}"

    def _repr_html_(self) -> str:
        return as_html(self._title, self.values, self.tokens, self.inputs)

    @property
    def _title(self) -> str:
        source = "that were chosen with text" if self.is_in_own_metric else "from the weights"
        return f"Feature {self.feature}, with eigenpairs {source}"


def observed_prompt(site: Site, prompt: str) -> Observation:
    """Only the prompt's own tokens count, and not those that the tokenizer adds."""
    if not isinstance(prompt, str):
        raise InputError(f"Give one prompt, as a string; got {type(prompt).__name__}.")
    [(_, added)] = encoded([prompt], site.lm.tokenizer)
    if (length := np.flatnonzero(np.equal(added, 0)).max(initial=-1) + 1) > site.mlp.context:
        raise InputError(f"The prompt has {length} tokens, and the context is {site.mlp.context}. Shorten it.")
    [batch] = site.batches([prompt], size=1)
    is_exact = isinstance(site.mlp, ExactForm)
    among = batch.counted.copy()
    among[0, 0] = is_exact and not any(added[:1])  # an exact form holds there too
    among[0, length:] = False
    if not among.any():
        skipped = "" if is_exact else " A fit leaves out a text's first token."
        raise InputError(f"The prompt {prompt!r} has no token to explain.{skipped} Give a longer one.")
    if not (seen := Observation(site, batch, among)).counted.any():
        raise InputError("The prompt has only outlying tokens, of which a fit says nothing. Give a longer one.")
    return seen


def explain(site: Site, feature: int, seen: Observation, spectrum: Spectrum, centre: np.ndarray) -> PromptExplanation:
    """`spectrum` is that of the one feature, and its pairs are taken about `centre`."""
    batch = seen.batch
    positions = np.flatnonzero(seen.counted)
    x = np.asarray(seen.reading["mlp-in"], np.float64)[positions]
    scale = site.scale(seen.reading)[:, 0]
    quadratic = quadratics(site)(feature)

    activation = np.zeros(batch.tokens.size)
    active = seen.outputs.only(seen.outputs.feature == feature)
    activation[active.token] = active.value
    table = pd.DataFrame(index=pd.Index(positions, name="position"))
    table["token"] = spellings(site.lm.tokenizer, batch.tokens.ravel()[positions])
    table["activation"] = activation[positions]
    table["value"] = np.asarray(site.outputs.values(seen.reading))[positions, feature]

    modelled = quadratic.output(quadratic(x), scale[positions])
    terms = scale[positions, None] * np.asarray(spectrum.terms(x - centre))[:, 0]
    affine = quadratic.output(quadratic.tangent(centre, x), scale[positions])
    for number, term in enumerate(terms.T, 1):
        table[f"pair_{number}"] = term
    table["other_pairs"] = modelled - affine - terms.sum(1)
    table["affine"] = affine
    if isinstance(site.mlp, FittedForm):
        table["fit_error"] = table["value"] - modelled

    inputs = pd.DataFrame(columns=["position", "first", "second", "term"])
    if site.inputs is not None:
        input_terms = InputTerms(site)
        coded = functools.partial(Codes.of, seen.inputs, seen.input_scale, seen.input_shift, scale)
        inputs = _input_pairs(input_terms, quadratic, coded().only(positions), positions)
        whole = coded(most=len(site.input_decoder)).only(positions)
        table["resting"] = input_terms.resting(quadratic, whole)
        table["input_pairs"] = input_terms.total(quadratic, whole)
        table["sae_error"] = modelled - table["resting"] - table["input_pairs"]
    return PromptExplanation(feature, np.asarray(spectrum.values[0]), spectrum.duals is not None, table, inputs)


def _input_pairs(input_terms: InputTerms, quadratic: Quadratic, codes: Codes, positions: np.ndarray) -> pd.DataFrame:
    pairs, terms = input_terms.all_pairs(quadratic, codes)
    occurs = terms != 0
    token = np.nonzero(occurs)[0]
    columns = {"position": positions[token], "first": pairs.first[occurs], "second": pairs.second[occurs]}
    table = pd.DataFrame({**columns, "term": terms[occurs]}).iloc[np.lexsort((-np.abs(terms[occurs]), token))]
    return table.reset_index(drop=True)
