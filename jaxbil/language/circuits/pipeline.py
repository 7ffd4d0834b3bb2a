"""The stages of a circuit analysis, in order. `jaxbil circuits`, language.py and `Circuits` all go through them.

Each is computed once, and stored runs know it by the name that is spelt out here. Of the keys that a finished run may
change, the directions bear on most of them, and the positions and the precision on those that read the text. Each
choice of those has a folder of stages to itself.
"""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxbil.language.circuits.direction_shares import shares_of
from jaxbil.language.circuits.eigenpairs import decompose_in_stages, output_stages
from jaxbil.language.circuits.faithfulness import EXACT_ENOUGH, Faithfulness, FitCheck, faithfulness, fit_check
from jaxbil.language.circuits.forms import Activations, ExactForm, FittedForm
from jaxbil.language.circuits.outputs import Directions
from jaxbil.language.circuits.positions import ALL, LIKELY, LIKELY_SHARE, Positions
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
from jaxbil.language.circuits.views import Views, choose_views
from jaxbil.language.passes import first_rows

_log = logging.getLogger(__name__)

_MOST_RANDOM_DIRECTIONS = 8192  # as many as the features that the reproduction study searched
_DOCUMENTS_WITHOUT_SAES = 8  # then only the eigenpairs are checked, and any tokens show a fault in them
_TOKENS_FOR_FLOORS = 2048
FEWEST_TO_STOP = 1000  # positions of each output. With fewer, an interval may be narrow by luck


class Collected(NamedTuple):
    """From the pass over the `text`, or as much as was needed. Earlier processes had read up to `resumed_from`."""

    tally: TallyState
    sample: TokenSample | None
    text: AnalysedText
    resumed_from: int


@dataclasses.dataclass(frozen=True)
class Measurements:
    """All that `Pipeline.run` finds. `features` has a row for each, and `row` has the layer's columns of runs.csv.

    `text` has the documents that were read, in that order.
    """

    evidence: Evidence
    features: pd.DataFrame
    row: dict[str, Any]
    random_directions: RandomDirections | None
    text: AnalysedText
    resumed_from: int


@dataclasses.dataclass(frozen=True)
class _SizeLimits:
    limits: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Floors:
    floors: np.ndarray


class Pipeline:
    """One site on one text. `memory_budget` is the eigensolvers'.

    With a `precision`, directions are read until each one's nonlinear share is known that well, so the text should be
    shuffled. An SAE's features always get the whole text, since some are rare.
    """

    def __init__(
        self,
        site: Site,
        text: AnalysedText,
        stages: SharedStages,
        memory_budget: float | None = None,
        positions: Positions | None = None,
        precision: float = 0,
    ) -> None:
        positions = positions or Positions()
        self._precision = precision if site.mlp.has_views else 0
        self.text = text
        self._memory_budget = memory_budget
        self._any_outputs = self._stages = stages
        if isinstance(site.outputs, Directions):  # which may change within one run
            self._stages = dataclasses.replace(stages, folder=output_stages(stages.folder, site.outputs.fingerprints()))
        self._reading = self._stages
        if site.mlp.has_views or positions.kind != ALL:
            name = f"reading-{positions.kind}-{self._precision:g}"
            self._reading = dataclasses.replace(stages, folder=self._stages.folder / name)
        limits = self._size_limits(site)
        self.site = site.counting(limits, self._with_floors(site, positions))

    def run(self, ranks: tuple[int, ...], *, explore: bool = True) -> Measurements:
        """Every stage, for every feature."""
        if isinstance(mlp := self.site.mlp, FittedForm) and mlp.has_views:  # so that other outputs need not read it
            mlp.activations = self._any_outputs.once("fit-activations", Activations, lambda: mlp.activations)
        eigenpairs = self.decompose(ranks)
        views = self.choose_views(eigenpairs)
        collected = self.read_text(eigenpairs, views, examples=True, sample=explore)
        fit_errors = self.check_fit()  # after the pass, whose layers below the site they then reuse
        faithfulness = self.check_faithfulness()
        profiles = self.profile(eigenpairs, collected.sample) if explore and collected.sample else None
        evidence = Evidence(self.site, eigenpairs, collected.tally, collected.sample, profiles, views)
        features = feature_table(evidence, self._reading)
        control = self.score_random_directions()

        row = {
            "layer": self.site.layer,
            "tokens": int(collected.tally.tokens[0]),
            **summary_row(features),
            **faithfulness,
        }
        if isinstance(mlp, FittedForm):
            row.update(fit_tokens=mlp.fit.tokens, **fit_errors)
        return Measurements(evidence, features, row, control, collected.text, collected.resumed_from)

    def _with_floors(self, site: Site, positions: Positions) -> Positions:
        """Documents from all over the text set the probability from which each token is likely."""
        if positions.kind != LIKELY:
            return positions

        def measure() -> _Floors:
            found: list[np.ndarray] = []
            for batch in site.counting(site.limits, positions).batches(self.text.shuffled().stream()):
                found.extend(positions.likelihoods(site.forward, batch)[batch.counted.ravel()])
                if len(found) >= _TOKENS_FOR_FLOORS:
                    break
            likelihoods = np.array(found or [np.zeros(len(positions.logits))], np.float64)
            return _Floors(np.quantile(likelihoods, 1 - LIKELY_SHARE, axis=0))

        return dataclasses.replace(positions, floors=self._stages.once("likely", _Floors, measure).floors)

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
            return fit_check(self.site, mlp, list(self.text.for_checks(self.site)), self.text.kl_tokens)

        return self._any_outputs.once("fit-check", FitCheck, measure).as_dict()

    def check_faithfulness(self) -> dict[str, float]:
        """Whether the eigenpairs and the SAEs describe the model that runs."""

        def measure() -> Faithfulness:
            _log.info("Checking the eigenpairs against the model.")
            enough = None if self.site.dictionaries else _DOCUMENTS_WITHOUT_SAES
            return faithfulness(self.site, self.text.for_checks(self.site, enough), self._memory_budget)

        checks = self._reading.once("faithfulness", Faithfulness, measure)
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

    def choose_views(self, eigenpairs: Eigenpairs) -> Views | None:
        """For directions with a fit, on whose text the pairs are chosen."""
        if not self.site.mlp.has_views:
            return None
        count = len(eigenpairs.features)

        def of_some(some: slice) -> Views:
            with self._stages.bar("Refining", len(range(count)[some]), "output") as bar:
                return choose_views(self.site, eigenpairs, some, bar.update)

        return self._stages.in_shares("views", Views, count, of_some, Views.joined)

    def read_text(
        self, eigenpairs: Eigenpairs, views: Views | None = None, *, examples: bool = False, sample: bool = False
    ) -> Collected:
        """The one pass of the model over the text. The `views` are scored on a sample, so they get one."""
        tally, sampler = Tally(self.site, eigenpairs, examples), Sampler(self.site)
        collectors: dict[str, Collector] = {"tally": tally}
        if sample or views is not None:
            collectors["sample"] = sampler

        def is_enough() -> bool:
            assert views is not None
            if tally.state.moments.count.min() < FEWEST_TO_STOP:
                return False
            so_far = sampler.state
            shares = (shares_of(self.site, views, *one, so_far) for one in enumerate(eigenpairs.features))
            return not any(one.high - one.low > 2 * self._precision for one in shares)

        before, read = self._reading.over_text(self.site, self.text, collectors, is_enough if self._precision else None)
        results = {name: self._reading.result(collector) for name, collector in collectors.items()}
        return Collected(results["tally"], results.get("sample"), self.text.first(read), before["tally"])

    def profile(self, eigenpairs: Eigenpairs, sample: TokenSample) -> Profiles:
        """The explorer's account of every feature, from the sample."""
        site, stages = self.site, self._reading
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
