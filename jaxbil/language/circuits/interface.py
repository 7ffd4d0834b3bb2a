"""`Circuits`, the way in from Python. A method that takes text runs the stages that it needs, and keeps none."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.errors import InputError, suggest
from jaxbil.language import words
from jaxbil.language.circuits import ablation, edits
from jaxbil.language.circuits.circuit import USUAL_INPUTS, Circuit, circuit_of, circuit_on_text
from jaxbil.language.circuits.columns import DIRECTION_VIEWS, R_FIT, R_LINEAR, WEIGHTS, checked_ranks
from jaxbil.language.circuits.direction_shares import direction_table
from jaxbil.language.circuits.outputs import directions_of
from jaxbil.language.circuits.own_metric import own_spectrum
from jaxbil.language.circuits.pipeline import Pipeline
from jaxbil.language.circuits.positions import ALL, mask_from, positions_of
from jaxbil.language.circuits.prompts import (
    PromptExplanation,
    Prompts,
    at_last_word,
    contrast,
    explain,
    observed_prompt,
    refuse_outlying,
)
from jaxbil.language.circuits.search import products, scores
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.stages import SharedStages
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.circuits.views import Views, views_of
from jaxbil.language.model.transformer import Transformer, checked_layer, require_transformer
from jaxbil.language.quadratic.fit import QuadraticFit
from jaxbil.language.saes.sae import SAE
from jaxbil.language.text.documents import NO_HASHES, Distinct
from jaxbil.language.text.files import Text, documents
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.metric import MetricPairs
from jaxbil.tensor.spectrum import Spectrum

_EIGENVALUES = 16  # of a circuit


class Circuits:
    """One MLP of `lm`, the outputs to explain, and optionally an SAE of its input.

    The outputs are called features, and are numbered from 0. They are either the latents of `sae_out`, which may be
    a transcoder, or the `tokens`, the `neurons` and the `directions`, in that order. A `text` is a `Corpus`, or any
    source that one takes. A repeated document counts once, and no score uses one that the fit has seen.

    `positions` says which of a text's tokens count: "all", each document's "last", or for a token those where it is
    "likely", which is its default. A mask is a row of truth values for each document, or a function from a document's
    token ids to such a row. A `view` is "weights", or with a fit "whitened" or "refined", which use the fit's text.

    Args:
        point_in: the hook point that the input SAE reads, if its files do not say.
        tokens: each is spelt with its space, as in " not". For a difference of two, write " bad - good".
        neurons: each stands for the whole MLP's output along the direction that this neuron writes.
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
        neurons: int | Iterable[int] | None = None,
        directions: Any = None,
        fit: QuadraticFit | None = None,
    ) -> None:
        require_transformer(lm)
        if (sae_out is None) == (tokens is None and neurons is None and directions is None):
            raise InputError('Give one kind of output: either sae_out, or tokens=[" not"], neurons and directions.')
        layer = checked_layer(lm, layer)
        outputs = directions_of(lm, layer, tokens, neurons, directions) if sae_out is None else sae_out
        self._site = Site(lm, layer, outputs, sae_in, point_in, fit=fit)
        self._views: dict[tuple[int, int], Views] = {}  # by feature and rank, since refining takes seconds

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
        self,
        text: Text,
        ranks: Iterable[int] = (1, 2),
        features: Iterable[int] | None = None,
        *,
        positions: Any = None,
    ) -> pd.DataFrame:
        """Per feature: its `count` of active tokens, and on those Pearson's r with the prediction at each rank.

        With a fit, `r_linear` is that of the best linear map, and `r_fit` that of the whole fit. Tokens, neurons and
        directions then also get their nonlinear shares, as in features.csv. The whole text is used.
        """
        ranks = checked_ranks(ranks, self.form.n_inputs)
        chosen = None
        if features is not None:
            features = features if isinstance(features, Iterable) else [features]
            chosen = np.unique([self._site.feature(feature) for feature in features])
        with self._pipeline(text, positions) as pipeline:
            eigenpairs = pipeline.decompose(ranks, chosen)
            views = pipeline.choose_views(eigenpairs)
            tally, sample, *_ = pipeline.read_text(eigenpairs, views)
        table = tally.correlations(eigenpairs)
        if views is None or sample is None:
            return table
        return table.join(direction_table(pipeline.site, views, eigenpairs.features, sample))

    def faithfulness(self, text: Text) -> dict[str, float]:
        """How exactly the eigenpairs, and how nearly the SAEs, reproduce the model on `text`.

        With a fit, its errors on that text follow, as in `fit_unexplained` and `fit_kl_linear`.
        """
        with self._pipeline(text, ALL) as pipeline:
            return {**pipeline.check_faithfulness(), **pipeline.check_fit()}

    def circuit(
        self,
        feature: int,
        *,
        inputs: int = USUAL_INPUTS,
        directions: Mapping[str, Any] | None = None,
        text: Text | None = None,
        positions: Any = None,
    ) -> Circuit:
        """One output feature's circuit over that many input features. `directions` are labelled vectors."""
        feature = self._site.feature(feature)
        inputs = as_count("inputs", inputs)
        rank = min(_EIGENVALUES, self.form.n_inputs)
        if text is None:
            spectrum = decompose(self.form.select(feature), rank, progress=False)
            return circuit_of(self._site, feature, spectrum, inputs, directions or {})
        with self._pipeline(text, positions) as pipeline:
            eigenpairs = pipeline.decompose(checked_ranks([rank], rank), np.array([feature]))
            tally = pipeline.read_text(eigenpairs, examples=True).tally
        circuit = circuit_on_text(self._site, feature, eigenpairs, tally, inputs, directions or {})
        r = tally.correlations(eigenpairs).iloc[0]
        return dataclasses.replace(circuit, r_fit=r.get(R_FIT), r_linear=r.get(R_LINEAR))

    def own_spectrum(self, feature: int, text: Text, k: int = 4) -> Spectrum:
        """The feature's `k` leading eigenpairs in its own metric, which comes from its active tokens in `text`.

        Calling the result on the MLP's input predicts `form` at that rank. If the form has a linear term, the result's
        is the one that suits these `k` pairs, so ask again for another rank rather than truncating.
        """
        return self._own_spectrum(self._site.feature(feature), text, k)[0]

    def pairs(self, feature: int, view: str = "refined", k: int = 2) -> MetricPairs:
        """The `values`, `vectors` and `duals` of `k` pairs in that view, whose terms are about the fit's mean input."""
        feature, k = self._site.feature(feature), min(as_count("k", k), self.form.n_inputs)
        if view not in DIRECTION_VIEWS:
            raise InputError(f"view cannot be {view!r}. {suggest(view, DIRECTION_VIEWS)}")
        if not self._site.mlp.has_views:
            raise InputError(
                f"The view {view!r} is for tokens, neurons and directions, and is chosen on a fit's text. Give those "
                "and a fit. For an SAE's feature, use own_spectrum."
            )
        if (feature, k) not in self._views:
            self._views[feature, k] = views_of(self._site, feature, k)
        return self._views[feature, k].pairs(0, view, k)

    def explain(
        self, feature: int, prompt: str, *, pairs: int = 4, text: Text | None = None, view: str = WEIGHTS
    ) -> PromptExplanation:
        """The feature on each token of `prompt`, split into its leading eigenpairs and into pairs of input features.

        With `text`, the eigenpairs are those of its own metric there.
        """
        site = self._site
        feature = site.feature(feature)
        pairs = min(as_count("pairs", pairs), self.form.n_inputs)
        seen = observed_prompt(site, prompt)
        if text is not None:
            if view != WEIGHTS:
                raise InputError(f"The view {view!r} uses the fit's text, and not another. Leave text out.")
            return explain(site, feature, seen, *self._own_spectrum(feature, text, pairs))
        if isinstance(chosen := self._in_view(feature, view, pairs), MetricPairs):
            spectrum = Spectrum(chosen.values[None], chosen.vectors[None], duals=chosen.duals[None])
        else:
            spectrum = decompose(self.form.select(feature), pairs, progress=False)
        return explain(site, feature, seen, spectrum, site.mlp.centre)

    def unembedding(self, word: str, minus: str | None = None) -> np.ndarray:
        """The direction that raises the logit of `word`, less that of `minus` or else less that of common words."""
        return words.unembedding(self._site.lm, word, minus)

    def input_direction(self, prompts: Prompts) -> np.ndarray:
        """The MLP's mean input at the last word of the prompts."""
        refuse_outlying(self._site, prompts)
        return at_last_word(self._site.lm, prompts, "mlp-in", self._site.layer).mean(0)

    def contrast(self, prompts: Prompts, against: Prompts, side: str = "out") -> pd.DataFrame:
        """Features by how much more active they are at the last word of `prompts` than of `against`."""
        return contrast(self._site, prompts, against, side)

    def edited(self, feature: int, *, pairs: int = 2, scale: float = 0.0, view: str = WEIGHTS) -> Transformer:
        """A copy of the model in which the feature's leading eigenpairs are multiplied by `scale`."""
        feature = self._site.feature(feature)
        [edit] = edits.scaling_pairs(self._site, feature, self._in_view(feature, view, pairs), _finite(scale))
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
        view: str = WEIGHTS,
        positions: Any = None,
    ) -> pd.DataFrame:
        """The feature and the loss before and after that edit, and after `controls` edits in random directions.

        With a fit, the same follows for all that the fit says of the feature. A token adds its `log_probability`.
        Further columns give each change with its 95% interval. `next_tokens` adds the tokens whose probability of
        coming next moved most. The whole text is used.
        """
        feature = self._site.feature(feature)
        controls = 0 if controls == 0 else as_count("controls", controls)
        chosen = self._in_view(feature, view, pairs)
        with self._pipeline(text, positions) as pipeline:
            of_pairs = edits.scaling_pairs(pipeline.site, feature, chosen, _finite(scale), controls)
            effects = ablation.effects(pipeline.site, feature, pipeline.text.stream(), of_pairs, _finite(scale))
        return effects if next_tokens else ablation.without_next_tokens(effects)[0]

    def _in_view(self, feature: int, view: str, pairs: int) -> int | MetricPairs:
        return pairs if view == WEIGHTS else self.pairs(feature, view, as_count("pairs", pairs))

    def _own_spectrum(self, feature: int, text: Text, k: int) -> tuple[Spectrum, np.ndarray]:
        with self._pipeline(text, ALL, held_out=False) as pipeline:
            return own_spectrum(pipeline.site, feature, pipeline.text.stream(), k)

    @contextlib.contextmanager
    def _pipeline(self, text: Text, positions: Any, held_out: bool = True) -> Iterator[Pipeline]:
        site = self._site
        tokenizer = site.lm.tokenizer
        if isinstance(positions, Iterable) and not isinstance(positions, str):
            text = list(documents(text))
            positions = mask_from(positions, text, tokenizer, site.mlp.context)
        chosen = positions_of(positions, site.outputs.logits, tokenizer)
        distinct = Distinct(tokenizer, site.mlp.context, site.mlp.seen if held_out else NO_HASHES)
        with SharedStages.in_memory() as stages:
            yield Pipeline(site, AnalysedText.given(text, distinct), stages, positions=chosen)


def _finite(scale: float) -> float:
    if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
        raise InputError(f"scale must be a number, such as 0 to ablate or 2 to double; got {scale!r}.")
    return float(scale)
