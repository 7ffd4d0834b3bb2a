"""The stages of a circuit analysis, in order. `jaxbil circuits`, language.py and `Circuits` all go through them.

Each is computed once, and stored runs know it by the name that is spelt out here. Of the keys that a finished run may
change, only the tokens and directions bear on them, and each choice of those has a folder of stages to itself.
"""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxbil.language.circuits.eigenpairs import decompose_in_stages, output_stages
from jaxbil.language.circuits.faithfulness import EXACT_ENOUGH, Faithfulness, FitCheck, faithfulness, fit_check
from jaxbil.language.circuits.forms import ExactForm, FittedForm
from jaxbil.language.circuits.outputs import Directions
from jaxbil.language.circuits.prediction import Eigenpairs, Refit, refit
from jaxbil.language.circuits.profiles import InputProfiles, Logits, Profiler, Profiles, output_logits
from jaxbil.language.circuits.record import RandomDirections
from jaxbil.language.circuits.sample import Sampler, TokenSample
from jaxbil.language.circuits.search import random_direction_scores
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.stages import Collector, SharedStages
from jaxbil.language.circuits.statistics import Evidence, feature_table, summary_row
from jaxbil.language.circuits.tally import Tally, TallyState
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.passes import first_rows

_log = logging.getLogger(__name__)

_MOST_RANDOM_DIRECTIONS = 8192  # as many as the features that the reproduction study searched
_DOCUMENTS_WITHOUT_SAES = 8  # then only the eigenpairs are checked, and any tokens show a fault in them


class Collected(NamedTuple):
    """From the pass over the text, of which earlier processes had read `resumed_from` documents."""

    tally: TallyState
    sample: TokenSample | None
    resumed_from: int


@dataclasses.dataclass(frozen=True)
class Measurements:
    """All that `Pipeline.run` finds. `features` has a row for each, and `row` has the layer's columns of runs.csv."""

    evidence: Evidence
    features: pd.DataFrame
    row: dict[str, Any]
    random_directions: RandomDirections | None
    resumed_from: int


@dataclasses.dataclass(frozen=True)
class _SizeLimits:
    limits: np.ndarray


class Pipeline:
    """One site on one text. `memory_budget` is the eigensolvers'."""

    def __init__(
        self, site: Site, text: AnalysedText, stages: SharedStages, memory_budget: float | None = None
    ) -> None:
        self.text = text
        self._memory_budget = memory_budget
        self._any_outputs = stages
        self._stages = stages
        if isinstance(site.outputs, Directions):  # which may change within one run
            self._stages = dataclasses.replace(stages, folder=output_stages(stages.folder, site.outputs.fingerprints()))
        self.site = site.with_limits(self._size_limits(site))

    def run(self, ranks: tuple[int, ...], *, explore: bool = True) -> Measurements:
        """Every stage, for every feature."""
        fit_errors = self.check_fit()
        faithfulness = self.check_faithfulness()
        eigenpairs = self.decompose(ranks)
        collected = self.read_text(eigenpairs, examples=True, sample=explore or self.site.outputs.is_dense)
        profiles = self.profile(eigenpairs, collected.sample) if explore and collected.sample else None
        evidence = Evidence(self.site, eigenpairs, collected.tally, collected.sample, profiles)
        features = feature_table(evidence, self._stages)
        control = self.score_random_directions()

        row = {
            "layer": self.site.layer,
            "tokens": int(collected.tally.tokens[0]),
            **summary_row(features),
            **faithfulness,
        }
        if isinstance(self.site.mlp, FittedForm):
            row.update(fit_tokens=self.site.mlp.fit.tokens, **fit_errors)
        return Measurements(evidence, features, row, control, collected.resumed_from)

    def _size_limits(self, site: Site) -> np.ndarray:
        """A fit has its own. For an exact form, the first documents set them."""
        if isinstance(site.mlp, FittedForm):
            return site.limits

        def measure() -> _SizeLimits:
            return _SizeLimits(
                site.forward.limits(first_rows(self.text.stream(), site.lm, site.mlp.context), site.layer)
            )

        return self._stages.once("size-limits", _SizeLimits, measure).limits

    def check_fit(self) -> dict[str, float]:
        """How far a fit is from the real MLP on this text. An exact form has no such errors."""
        if isinstance(mlp := self.site.mlp, ExactForm):
            return {}

        def measure() -> FitCheck:
            _log.info("Measuring the fit's error on this text.")
            return fit_check(self.site, mlp, list(self.text.for_checks(self.site)))

        return self._any_outputs.once("fit-check", FitCheck, measure).as_dict()

    def check_faithfulness(self) -> dict[str, float]:
        """Whether the eigenpairs and the SAEs describe the model that runs."""

        def measure() -> Faithfulness:
            _log.info("Checking the eigenpairs against the model.")
            enough = None if self.site.dictionaries else _DOCUMENTS_WITHOUT_SAES
            return faithfulness(self.site, self.text.for_checks(self.site, enough), self._memory_budget)

        checks = self._stages.once("faithfulness", Faithfulness, measure)
        if checks.eigenpair_error > EXACT_ENOUGH:
            _log.warning("The eigenpairs miss the true pre-activations by %.1e.", checks.eigenpair_error)
        return checks.as_dict()

    def decompose(self, ranks: tuple[int, ...], features: np.ndarray | None = None) -> Eigenpairs:
        """Of all features or of these ascending ones, and for a fit the linear term that suits each rank."""
        form = self.site.form if features is None else self.site.form.select(features)
        features = np.arange(form.n_outputs) if features is None else features
        spectrum = decompose_in_stages(form, ranks[-1], self._stages, self._memory_budget)
        if isinstance(mlp := self.site.mlp, ExactForm):
            return Eigenpairs(spectrum, ranks, features)

        def of_some(some: slice) -> Refit:
            return refit(jax.tree.map(lambda array: array[some], spectrum), ranks, mlp.inputs, self._stages.progress)

        linear_terms = self._stages.in_shares("refit", Refit, len(features), of_some, Refit.joined)
        return Eigenpairs(spectrum, ranks, features, linear_terms)

    def read_text(self, eigenpairs: Eigenpairs, *, examples: bool = False, sample: bool = False) -> Collected:
        """The one pass of the model over the whole text."""
        collectors: dict[str, Collector] = {"tally": Tally(self.site, eigenpairs, examples)}
        if sample:
            collectors["sample"] = Sampler(self.site)
        resumed_from = self._stages.over_text(self.site, self.text, collectors)
        results = {name: self._stages.result(collector) for name, collector in collectors.items()}
        return Collected(results["tally"], results.get("sample"), resumed_from["tally"])

    def profile(self, eigenpairs: Eigenpairs, sample: TokenSample) -> Profiles:
        """The explorer's account of every feature, from the sample."""
        site, stages = self.site, self._stages
        profiler = Profiler(site, sample, eigenpairs)
        outputs = profiler.all_outputs(stages)
        inputs = None if site.inputs is None else stages.once("input-profiles", InputProfiles, profiler.all_inputs)
        logits = stages.once("logits", Logits, lambda: output_logits(site))
        return Profiles.of(site, sample, outputs, logits, inputs)

    def score_random_directions(self) -> RandomDirections | None:
        """The control of the search for circuits. Only the claims need it, and a run with a fit judges none."""
        if isinstance(self.site.mlp, FittedForm):
            return None

        def measure() -> RandomDirections:
            """Each is as long as one of the features' rows, since a longer row makes a feature stronger."""
            lengths = np.linalg.norm(np.asarray(self.site.raw_readout), axis=1)
            longest = np.sort(lengths)[::-1][:_MOST_RANDOM_DIRECTIONS]
            return RandomDirections(np.array(len(longest)), random_direction_scores(self.site.mlp.interaction, longest))

        return self._stages.once("random-directions", RandomDirections, measure)
