"""`Circuits`, the way in from Python."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.errors import InputError
from jaxbil.language.circuits import ablation, edits, words
from jaxbil.language.circuits import prompts as probes
from jaxbil.language.circuits.circuit import Circuit, describe
from jaxbil.language.circuits.faithfulness import faithfulness, fit_check
from jaxbil.language.circuits.outputs import directions_of
from jaxbil.language.circuits.own_metric import own_spectrum
from jaxbil.language.circuits.prompts import PromptExplanation, explain, prompt_batch
from jaxbil.language.circuits.refit import refit
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.statistics import R_FIT, R_LINEAR, checked_ranks, products, scores
from jaxbil.language.circuits.tally import Tally
from jaxbil.language.model.transformer import Transformer, require_transformer
from jaxbil.language.quadratic.fit import QuadraticFit, text_of
from jaxbil.language.saes.sae import SAE
from jaxbil.language.text.documents import NO_HASHES, Distinct
from jaxbil.language.text.files import Text, documents
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum


class Circuits:
    """One MLP of `lm`, the outputs to explain, and optionally an SAE of its input.

    The outputs are called features, and are numbered from 0. They are either the latents of `sae_out`, which may be
    a transcoder, or the `tokens` followed by the `directions`. A `text` is a .txt or .jsonl file, a folder of them,
    or a list of strings. A repeated document counts once, and no score uses one that the fit has seen.

    Args:
        point_in: the hook point that the input SAE reads, if its files do not say.
        tokens: each is spelt with its space, as in " not". For a difference of two, write " bad - good".
        directions: vectors of `mlp-out`, as the rows of a matrix or by label.
        fit: from `fit_quadratic` or `load_quadratic`. Every MLP needs one but a bilinear one.
    """

    def __init__(
        self,
        lm: Transformer,
        layer: int,
        sae_out: SAE | None = None,
        sae_in: SAE | None = None,
        *,
        point_in: str | None = None,
        tokens: str | Iterable[str] | None = None,
        directions: Any = None,
        fit: QuadraticFit | None = None,
    ) -> None:
        require_transformer(lm)
        if (sae_out is None) == (tokens is None and directions is None):
            raise InputError('Give one kind of output: either sae_out, or tokens=[" not"] and directions.')
        outputs = directions_of(lm, tokens, directions) if sae_out is None else sae_out
        self._site = Site(lm, layer, outputs, sae_in, point_in, fit=fit)

    @property
    def form(self) -> Interaction:
        """From the MLP's input to every output feature's pre-activation.

        Behind a norm, the pre-activation is this times a scale for each token, plus the encoder's bias.
        """
        return self._site.form

    def search(self) -> pd.DataFrame:
        """Every output feature's top two eigenvalues and scores, strongest first."""
        table = scores(self.form, decompose(self.form, 2))
        return table.sort_values("strength", ascending=False, kind="stable", ignore_index=True)

    def products(self, a: Any, b: Any) -> pd.DataFrame:
        """Output features by how strongly they multiply two directions of the MLP's input: `2 * a @ Q @ b`."""
        return products(self.form, a, b)

    def correlation(
        self, text: Text, ranks: Iterable[int] = (1, 2), features: Iterable[int] | None = None
    ) -> pd.DataFrame:
        """Per feature: its `count` of active tokens, and on those Pearson's r with the prediction at each rank.

        With a fit, `r_linear` is that of the best linear map, and `r_fit` that of the whole fit.
        """
        return self._tally(text, ranks, features, examples=False).table()

    def faithfulness(self, text: Text) -> dict[str, float]:
        """How exactly the eigenpairs, and how nearly the SAEs, reproduce the model on `text`.

        With a fit, its errors on that text follow, as in `fit_unexplained` and `fit_kl_linear`.
        """
        site, texts = self._on(text)
        if site.fit is None:
            return faithfulness(site, texts).as_dict()
        listed = list(texts)
        return {**faithfulness(site, listed).as_dict(), **fit_check(site, listed).as_dict()}

    def circuit(
        self, feature: int, *, inputs: int = 15, directions: Mapping[str, Any] | None = None, text: Text | None = None
    ) -> Circuit:
        """One output feature's circuit over that many input features. `directions` are labelled vectors."""
        feature = self._site.feature(feature)
        spectrum = decompose(self.form.select(feature), min(16, self.form.n_inputs), progress=False)
        described = functools.partial(
            describe, self._site, feature, spectrum, as_count("inputs", inputs), directions or {}
        )
        if text is None:
            return described()
        tally = self._tally(text, [2], [feature], examples=True)
        samples = tally.state.samples
        assert samples is not None
        r = tally.table().iloc[0]
        circuit = described(tally.state.alive_inputs)
        return dataclasses.replace(circuit, samples=samples.table(0), r_fit=r.get(R_FIT), r_linear=r.get(R_LINEAR))

    def own_spectrum(self, feature: int, text: Text, k: int = 4) -> Spectrum:
        """The feature's `k` leading eigenpairs in its own metric, which comes from its active tokens in `text`.

        Calling the result on the MLP's input predicts `form` at that rank. If the form has a linear term, the result's
        is the one that suits these `k` pairs, so ask again for another rank rather than truncating.
        """
        feature = self._site.feature(feature)
        site, texts = self._on(text, held_out=False)
        return own_spectrum(site, feature, texts, k)[0]

    def explain(self, feature: int, prompt: str, *, pairs: int = 4, text: Text | None = None) -> PromptExplanation:
        """The feature on each token of `prompt`, split into its leading eigenpairs and into pairs of input features.

        With `text`, the eigenpairs are those of its own metric there.
        """
        site = self._site
        feature = site.feature(feature)
        pairs = min(as_count("pairs", pairs), self.form.n_inputs)
        batch = prompt_batch(site, prompt)
        if text is not None:
            on_text, texts = self._on(text, held_out=False)
            return explain(site, feature, batch, *own_spectrum(on_text, feature, texts, pairs))
        spectrum = decompose(self.form.select(feature), pairs, progress=False)
        centre = np.zeros(self.form.n_inputs) if site.fit is None else site.fit_inputs.mean(0, np.float64)
        return explain(site, feature, batch, spectrum, centre)

    def unembedding(self, word: str, minus: str | None = None) -> np.ndarray:
        """The direction that raises the logit of `word`, less that of `minus`."""
        return words.unembedding(self._site.lm, word, minus)

    def input_direction(self, prompts: probes.Prompts) -> np.ndarray:
        """The MLP's mean input at the last word of the prompts."""
        probes.refuse_outlying(self._site, prompts)
        return probes.at_last_word(self._site.lm, prompts, "mlp-in", self._site.layer).mean(0)

    def contrast(self, prompts: probes.Prompts, against: probes.Prompts, side: str = "out") -> pd.DataFrame:
        """Features by how much more active they are at the last word of `prompts` than of `against`."""
        return probes.contrast(self._site, prompts, against, side)

    def edited(self, feature: int, *, pairs: int = 2, scale: float = 0.0) -> Transformer:
        """A copy of the model in which the feature's leading eigenpairs are multiplied by `scale`."""
        [edit] = edits.scaling_eigenpairs(self._site, self._site.feature(feature), pairs, _finite(scale))
        return edits.applied(self._site, edit)

    def without_product(self, a: Any, b: Any, keep: Iterable[Any] = ()) -> Transformer:
        """A copy of the model whose MLP does not multiply `a` by `b`. Inputs along `keep` count as having neither."""
        return edits.applied(self._site, edits.removing_product(self._site, a, b, keep))

    def ablate(
        self,
        feature: int,
        text: Text,
        *,
        pairs: int = 2,
        scale: float = 0.0,
        controls: int = 5,
        next_tokens: bool = False,
    ) -> pd.DataFrame:
        """The feature and the loss before and after that edit, and after `controls` edits in random directions.

        With a fit, the same follows for all that the fit says of the feature. A token adds its `log_probability`.
        Further columns give each change with its 95% interval. `next_tokens` adds the tokens whose probability of
        coming next moved most. The whole text is used.
        """
        feature = self._site.feature(feature)
        controls = 0 if controls == 0 else as_count("controls", controls)
        site, texts = self._on(text)
        effects = ablation.effects(site, feature, texts, pairs, _finite(scale), controls)
        return effects if next_tokens else ablation.apart(effects)[0]

    def _tally(self, text: Text, ranks: Iterable[int], features: Iterable[int] | None, examples: bool) -> Tally:
        site = self._site
        ranks = checked_ranks(ranks, self.form.n_inputs)
        chosen = np.arange(self.form.n_outputs)
        if features is not None:
            features = features if isinstance(features, Iterable) else [features]
            chosen = np.unique([site.feature(feature) for feature in features])
        site, texts = self._on(text)
        spectrum = decompose(self.form.select(chosen), ranks[-1])
        linear_terms = None if site.fit is None else refit(spectrum, ranks, site.fit_inputs, progress=True)
        tally = Tally(site, spectrum, ranks, chosen, examples, linear_terms)
        for batch in site.batches(texts):
            tally.add(batch)
        return tally

    def _on(self, text: Text, held_out: bool = True) -> tuple[Site, Iterator[str]]:
        """The site with its limits for this text, and the text's distinct documents."""
        site = self._site
        seen = text_of(site.fit).hashes if held_out and site.fit is not None else NO_HASHES
        distinct = Distinct(site.lm.tokenizer, site.context, seen)
        texts = distinct(documents(text))
        if (first := next(texts, None)) is None:
            if distinct.census.seen:
                distinct.census.require(1, "The text", "Give other text than the fit's own.")
            raise InputError("The text is empty. Give at least one document.")
        for_limits, texts = itertools.tee(itertools.chain([first], texts))
        return site.with_limits(site.limits_on(for_limits)), texts


def _finite(scale: float) -> float:
    if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
        raise InputError(f"scale must be a number, such as 0 to ablate or 2 to double; got {scale!r}.")
    return float(scale)
