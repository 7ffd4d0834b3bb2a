"""`Circuits`, the way in from Python."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.analysis.circuits import causal, probes
from jaxbil.analysis.circuits.circuit import Circuit, describe
from jaxbil.analysis.circuits.correlation import Tally
from jaxbil.analysis.circuits.faithfulness import faithfulness
from jaxbil.analysis.circuits.ranks import checked_ranks
from jaxbil.analysis.circuits.search import products, scores
from jaxbil.analysis.circuits.site import Site
from jaxbil.data.text import Text, documents
from jaxbil.errors import InputError
from jaxbil.lm.transformer import Transformer
from jaxbil.models.sae import SAE
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction


class Circuits:
    """One MLP of `lm`, an SAE of its output, and optionally one of `mlp-in` or `resid-mid`.

    `point_in` says which of those two an input SAE reads, if its files do not.
    A `text` is a .txt or .jsonl file, a folder of them, or a list of strings.
    """

    def __init__(
        self, lm: Transformer, layer: int, sae_out: SAE, sae_in: SAE | None = None, *, point_in: str | None = None
    ) -> None:
        self._site = Site(lm, layer, sae_out, sae_in, point_in)

    @property
    def form(self) -> Interaction:
        """From the MLP's input to every output feature's pre-activation."""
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
        """Per feature: its `count` of active tokens, and on those Pearson's r with the prediction at each rank."""
        return self._tally(text, ranks, features, examples=False).table()

    def faithfulness(self, text: Text) -> dict[str, float]:
        """How exactly the eigenpairs, and how nearly the SAEs, reproduce the model on `text`."""
        return faithfulness(self._site, _some(text)).as_dict()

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
        tally = self._tally(text, [2], [feature], examples=True).state
        assert tally.samples is not None
        return dataclasses.replace(described(tally.alive_inputs), samples=tally.samples.table(0))

    def unembedding(self, word: str, minus: str | None = None) -> np.ndarray:
        """The direction that raises the logit of `word`, less that of `minus`."""
        return probes.unembedding(self._site.lm, word, minus)

    def input_direction(self, prompts: probes.Prompts) -> np.ndarray:
        """The MLP's mean input at the last word of the prompts."""
        return probes.at_last_word(self._site.lm, prompts, "mlp-in", self._site.layer).mean(0)

    def contrast(self, prompts: probes.Prompts, against: probes.Prompts, side: str = "out") -> pd.DataFrame:
        """Features by how much more active they are at the last word of `prompts` than of `against`."""
        return probes.contrast(self._site, prompts, against, side)

    def edited(self, feature: int, *, pairs: int = 2, scale: float = 0.0) -> Transformer:
        """A copy of the model in which the feature's leading eigenpairs are multiplied by `scale`."""
        return causal.edited(self._site, self._site.feature(feature), pairs, _finite(scale))

    def without_product(self, a: Any, b: Any, keep: Iterable[Any] = ()) -> Transformer:
        """A copy of the model whose MLP does not multiply `a` by `b`. Inputs along `keep` count as having neither."""
        return causal.without_product(self._site, a, b, keep)

    def ablate(
        self, feature: int, text: Text, *, pairs: int = 2, scale: float = 0.0, controls: int = 5
    ) -> pd.DataFrame:
        """The feature and the loss before and after that edit, and after `controls` edits in random directions."""
        feature = self._site.feature(feature)
        controls = 0 if controls == 0 else as_count("controls", controls)
        return causal.effects(self._site, feature, _some(text), pairs, _finite(scale), controls)

    def _tally(self, text: Text, ranks: Iterable[int], features: Iterable[int] | None, examples: bool) -> Tally:
        site = self._site
        ranks = checked_ranks(ranks, self.form.n_inputs)
        chosen = np.arange(self.form.n_outputs)
        if features is not None:
            features = features if isinstance(features, Iterable) else [features]
            chosen = np.unique([site.feature(feature) for feature in features])
        tally = Tally(site, decompose(self.form.select(chosen), ranks[-1]), ranks, chosen, examples)
        for batch in site.batches(_some(text)):
            tally.add(batch)
        return tally


def _some(text: Text) -> Iterable[str]:
    texts = documents(text)
    if (first := next(texts, None)) is None:
        raise InputError("The text is empty. Give at least one document.")
    return itertools.chain([first], texts)


def _finite(scale: float) -> float:
    if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
        raise InputError(f"scale must be a number, such as 0 to ablate or 2 to double; got {scale!r}.")
    return float(scale)
