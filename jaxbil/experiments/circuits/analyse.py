"""The whole analysis of one layer, stage by stage."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.analysis.circuits import causal, probes
from jaxbil.analysis.circuits.circuit import Circuit, describe
from jaxbil.analysis.circuits.correlation import Tally, checked_ranks, threshold_table
from jaxbil.analysis.circuits.examples import alive_inputs, samples_of
from jaxbil.analysis.circuits.faithfulness import EXACT_ENOUGH, faithfulness
from jaxbil.analysis.circuits.moments import FEWEST_TOKENS
from jaxbil.analysis.circuits.search import SCORES, scores
from jaxbil.analysis.circuits.site import Site
from jaxbil.data.tokens import batches, spellings
from jaxbil.errors import ConfigError
from jaxbil.experiments.circuits.config import CircuitSettings
from jaxbil.experiments.circuits.scan import check_size, saved_spectrum, scan
from jaxbil.experiments.study import fingerprint
from jaxbil.models.transformer import Transformer
from jaxbil.tensor.spectrum import Spectrum

_log = logging.getLogger(__name__)

_CHECKED_TOKENS = 32_768
_ABLATED_TOKENS = 4096
_CONTROLS = 5
_CONTRASTED = 3
_INPUTS = 15


@dataclasses.dataclass(frozen=True)
class Analysis:
    """`row` goes into runs.csv. docs/formats.md lists the arrays and tables."""

    row: dict[str, Any]
    arrays: dict[str, np.ndarray]
    tables: dict[str, pd.DataFrame]
    resumed_from: int


def check_words(lm: Transformer, layer: int, settings: CircuitSettings) -> dict[str, np.ndarray]:
    """Refuse bad words and prompts, and return the directions that the settings name, by label."""
    if bool(settings.prompts) != bool(settings.against):
        raise ConfigError('A contrast needs both prompts and against, such as "it was not good" and "it was good".')
    if settings.prompts:
        probes.at_last_word(lm, [*settings.prompts, *settings.against], "mlp-in", layer)
    directions = {}
    for words in settings.unembed:
        word, _, minus = words.partition(" - ")
        directions[f"unembed {words}"] = probes.unembedding(lm, word, minus or None)
    for prompt in settings.inputs_at:
        directions[f"input at “{prompt}”"] = probes.at_last_word(lm, prompt, "mlp-in", layer)[0]
    return directions


def _fingerprints(site: Site) -> dict[str, str | None]:
    models: dict[str, Any] = {"weights": site.lm, "sae_out": site.sae_out, "sae_in": site.sae_in}
    return {
        **{f"{key}_fingerprint": model and fingerprint(model.weights(), model.config) for key, model in models.items()},
        "tokenizer_fingerprint": fingerprint({}, sorted(site.lm.tokenizer.get_vocab().items())),
    }


class Job:
    """Building it makes every check. `texts()` streams the same `total` documents each time."""

    def __init__(self, site: Site, settings: CircuitSettings, texts: Callable[[], Iterator[str]], total: int) -> None:
        self.site, self.settings, self.texts, self.total = site, settings, texts, total
        self.ranks = checked_ranks(settings.ranks, site.form.n_inputs)
        check_size(site.form.n_outputs, self.ranks[-1], site.form.n_inputs)
        self.chosen = [(site.feature(feature), "asked for") for feature in settings.features]
        self.fingerprints = _fingerprints(site)
        self.directions = check_words(site.lm, site.layer, settings)

    def sample(self) -> Iterator[str]:
        """Documents from all over the text, for the checks that need only some."""
        lm, first = self.site.lm, itertools.islice(self.texts(), 256)
        length = np.mean(
            np.concatenate([batch.lengths for batch in batches(first, lm.tokenizer, lm.config.n_ctx, 4096)])
        )
        wanted = max(1, int(_CHECKED_TOKENS / max(1, length)))
        return itertools.islice(self.texts(), 0, None, -(-self.total // wanted))

    def run(self, work: Path, progress: bool) -> Analysis:
        site = self.site
        checks = faithfulness(site, self.sample())
        if checks["eigenpair_error"] > EXACT_ENOUGH:
            _log.warning("The eigenpairs miss the true pre-activations by %.1e.", checks["eigenpair_error"])
        spectrum = saved_spectrum(site, self.ranks[-1], work, progress)
        tally = Tally(site, spectrum, self.ranks, np.arange(site.form.n_outputs), examples=True)
        resumed_from = scan(tally, self.texts(), self.total, work, progress)
        features = tally.table().merge(scores(site.form, spectrum))
        first = ["feature", "count", "lambda_1", "lambda_2", *SCORES]
        tables = {
            "features": features[[*first, *features.columns.drop(first)]],
            "thresholds": threshold_table(features),
        }
        if self.settings.prompts:
            contrast = probes.contrast(site, self.settings.prompts, self.settings.against, "out")
            tables["contrast"] = contrast[contrast["difference"] > 0].head(10)

        leading, examples = self._leading(features, tables.get("contrast")), tally.arrays()
        circuits = self._circuits(leading["feature"].tolist(), spectrum, examples, progress)
        tables.update(_circuit_tables(leading, circuits))
        ablated = [c for c in circuits if c.samples is not None and len(c.samples) and causal.can_edit(site, c.feature)]
        if ablated := ablated[: self.settings.ablations]:
            bar = tqdm(ablated, "Ablating", unit="feature", delay=2, disable=not progress)
            tables["ablations"] = pd.concat([self._ablate(circuit) for circuit in bar], ignore_index=True)
        whose = [self.fingerprints["weights_fingerprint"], str(site.layer), self.fingerprints["sae_out_fingerprint"]]
        row = {"layer": site.layer, "tokens": int(tally.tokens[0]), **_headlines(features), **checks}
        return Analysis(
            row,
            {"site": np.array(whose), "values": np.asarray(spectrum.values), **_contexts(site, examples)},
            tables,
            resumed_from,
        )

    def _leading(self, features: pd.DataFrame, contrast: pd.DataFrame | None) -> pd.DataFrame:
        """The features to describe, with the `reason`: those asked for, then the searches' finds in turn."""
        chosen = list(self.chosen)
        chosen += [] if contrast is None else [(f, "contrast") for f in contrast["feature"][:_CONTRASTED]]
        alive = features[features["count"] >= FEWEST_TOKENS]
        alive = alive if len(alive) else features
        tops = [[(f, score) for f in alive.nlargest(self.settings.leading, score)["feature"]] for score in SCORES]
        chosen += [entry for entries in itertools.zip_longest(*tops) for entry in entries if entry]
        return pd.DataFrame(chosen, columns=["feature", "reason"]).drop_duplicates("feature", ignore_index=True)

    def _circuits(
        self, leading: list[int], spectrum: Spectrum, examples: dict[str, np.ndarray], progress: bool
    ) -> list[Circuit]:
        circuits = []
        for feature in tqdm(leading, "Circuits", unit="feature", delay=2, disable=not progress):
            own = Spectrum(spectrum.values[feature][None], spectrum.vectors[feature][None])
            circuit = describe(self.site, feature, own, _INPUTS, self.directions, alive_inputs(examples))
            circuits.append(dataclasses.replace(circuit, samples=samples_of(examples, feature)))
        return circuits

    def _ablate(self, circuit: Circuit) -> pd.DataFrame:
        """On some documents in which the feature is active."""
        assert circuit.samples is not None
        wanted = set(circuit.samples["document"].unique()[: max(1, _ABLATED_TOKENS // self.site.lm.config.n_ctx)])
        texts = [
            text for number, text in enumerate(itertools.islice(self.texts(), max(wanted) + 1)) if number in wanted
        ]
        return causal.effects(self.site, circuit.feature, texts, 2, 0.0, _CONTROLS).assign(feature=circuit.feature)


def _headlines(features: pd.DataFrame) -> dict[str, Any]:
    r = features["r_rank_2"].dropna()
    means = {f"mean_{name}": column.mean() for name, column in features.filter(like="r_rank_").items()}
    return {"features": len(features), "features_with_r": len(r), **means, "share_above_0.75": (r > 0.75).mean()}


def _circuit_tables(leading: pd.DataFrame, circuits: list[Circuit]) -> dict[str, pd.DataFrame]:
    def stacked(part: Callable[[Circuit], Any]) -> pd.DataFrame:
        return pd.concat([pd.DataFrame(part(c)).assign(feature=c.feature) for c in circuits], ignore_index=True)

    return {
        "leading": leading.assign(share=[c.share for c in circuits], chance_share=[c.chance_share for c in circuits]),
        "inputs": stacked(lambda c: c.inputs),
        "interactions": stacked(lambda c: {"value": c.matrix.ravel()}),
        "directions": stacked(lambda c: c.directions),
        "related": stacked(lambda c: c.related),
        "samples": stacked(lambda c: c.samples),
    }


def _contexts(site: Site, examples: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The contexts, with their tokens as positions in `words`; position 0 is no token."""
    contexts = {name: a for name, a in examples.items() if name.startswith("contexts_") and not name.endswith("_score")}
    tokens = {name: a for name, a in contexts.items() if name.endswith("_tokens")}
    used = np.unique(np.concatenate([[-1], *(a.ravel() for a in tokens.values())]))
    contexts.update({name: np.searchsorted(used, a).astype(np.int32) for name, a in tokens.items()})
    return {**contexts, "words": np.array(["", *spellings(site.lm.tokenizer, used[1:])])}
