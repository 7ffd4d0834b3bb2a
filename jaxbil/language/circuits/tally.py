"""How well a feature's leading eigenpairs predict it on real text."""

import dataclasses

import numpy as np
import pandas as pd

from jaxbil.language.circuits.eigenpairs_refit import Refit
from jaxbil.language.circuits.moments import Moments
from jaxbil.language.circuits.outputs import Directions
from jaxbil.language.circuits.prediction import Predictor
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.site_observation import Observation
from jaxbil.language.circuits.statistics_ranks import R_FIT, R_LINEAR, r_column, ranks_in
from jaxbil.language.circuits.tally_ends import Ends, Signals
from jaxbil.language.circuits.tally_examples import Contexts, Samples
from jaxbil.language.outliers import Outliers
from jaxbil.language.text.tokens import Batch
from jaxbil.tensor.spectrum import Spectrum

THRESHOLDS = (0.4, 0.5, 0.6, 0.75)
_STATISTICS = ("mean", "median", *(f"above {threshold}" for threshold in THRESHOLDS))
_RESAMPLES = 1000


@dataclasses.dataclass(frozen=True)
class TallyState:
    """All that one pass over the text collects. Its size does not grow with the text.

    `tokens` holds one number, the count so far. The contexts and samples are None unless examples were asked for,
    and the `ends` unless the outputs are directions too. A stored tally from before the `outliers` lacks those.
    """

    tokens: np.ndarray
    moments: Moments
    contexts_out: Contexts | None
    contexts_in: Contexts | None
    samples: Samples | None
    ends: Ends | None = None
    outliers: Outliers | None = None

    @property
    def alive_inputs(self) -> np.ndarray | None:
        """The input features that fired. A dead one's decoder was never trained, and says nothing of the model."""
        return None if self.contexts_in is None else self.contexts_in.fired

    def merge(self, later: "TallyState") -> None:
        """Add what was collected on later documents."""
        self.tokens[:] += later.tokens
        for name in ("moments", "contexts_out", "contexts_in", "samples", "ends", "outliers"):
            if (own := getattr(self, name)) is not None:
                own.merge(getattr(later, name))

    def table(self, features: np.ndarray, ranks: tuple[int, ...]) -> pd.DataFrame:
        r = self.moments.correlations()
        correlations = pd.DataFrame(r, columns=[*map(r_column, ranks), R_LINEAR, R_FIT][: r.shape[1]])
        return pd.DataFrame({"feature": features, "count": self.moments.count}).join(correlations)


class Tally:
    """Adds batches of text to its `state`, which a saved one may replace.

    `spectrum` has an output for each of `features`, which ascend. A site with a fit needs its `refit`.
    `examples` adds contexts and samples.
    """

    def __init__(
        self,
        site: Site,
        spectrum: Spectrum,
        ranks: tuple[int, ...],
        features: np.ndarray,
        examples: bool,
        refit: Refit | None = None,
    ) -> None:
        self.site = site
        self.ranks = ranks
        self.features = features
        self._examples = examples
        with_ends = examples and isinstance(site.outputs, Directions) and site.fit is not None
        self._signals = Signals(site, spectrum, features) if with_ends else None
        self.state = self._empty()
        self._predict = Predictor(site, spectrum, ranks, features, refit)
        self._places = np.full(site.form.n_outputs, -1)
        self._places[features] = np.arange(len(features))

    def _empty(self) -> TallyState:
        site = self.site
        count = len(self.features)
        with_inputs = self._examples and site.inputs is not None
        return TallyState(
            tokens=np.zeros(1, np.int64),
            moments=Moments.empty(count, len(self.ranks) + (0 if site.fit is None else len((R_LINEAR, R_FIT)))),
            contexts_out=Contexts.empty(count) if self._examples else None,
            contexts_in=Contexts.empty(site.input_features) if with_inputs else None,
            samples=Samples.empty(count) if self._examples else None,
            ends=None if self._signals is None else Ends.empty(self._signals.shape, site.lm.config.n_vocab),
            outliers=Outliers.none_yet(site.limits, site.lm.config.n_vocab),
        )

    def add(self, batch: Batch, seen: Observation | None = None) -> None:
        site = self.site
        state = self.state
        seen = seen or Observation(site, batch)
        assert state.outliers is not None
        state.outliers.note(batch.tokens, batch.counted, seen.batch.counted)
        batch = seen.batch
        reading = seen.reading
        pairs = seen.outputs.only(self._places[seen.outputs.feature] >= 0)
        true = site.outputs.true_values(reading, pairs)
        pairs = pairs._replace(feature=self._places[pairs.feature])
        predicted = self._predict(reading, pairs)
        state.moments.add(pairs.feature, true, predicted)
        state.tokens[0] += batch.counted.sum()
        if state.samples is not None:
            state.samples.add(batch, pairs._replace(value=true), predicted[:, self.ranks.index(2)])
        if state.contexts_out is not None:
            state.contexts_out.add(batch, pairs)
        if state.contexts_in is not None:
            state.contexts_in.add(batch, seen.inputs)
        if state.ends is not None and self._signals is not None:
            state.ends.add(batch, self._signals(reading))

    def brief(self) -> np.ndarray | None:
        """The centre of the ends, which every part must share. It is None until a first batch has set it."""
        if (ends := self.state.ends) is None:
            return np.zeros(0)
        return ends.centre if ends.centre.any() else None

    def begin_part(self, brief: np.ndarray) -> None:
        self.state = self._empty()
        if self.state.ends is not None:
            self.state.ends.centre[:] = brief

    def part(self) -> TallyState:
        return self.state

    def merge(self, part: TallyState) -> None:
        self.state.merge(part)

    def table(self) -> pd.DataFrame:
        return self.state.table(self.features, self.ranks)


def threshold_table(features: pd.DataFrame) -> pd.DataFrame:
    """Per rank and statistic of r: its `value`, and a 95% bootstrap interval over the `features` that have an r.

    With a fit, the same statistic follows for the linear baseline and for the whole fit.
    """
    baselines = {
        name: _statistics(features[name].dropna().to_numpy()) for name in (R_LINEAR, R_FIT) if name in features
    }
    tables = []
    for rank in ranks_in(features):
        r = features[r_column(rank)].dropna().to_numpy()
        rng = np.random.default_rng(0)
        resampled = [_statistics(rng.choice(r, len(r))) for _ in range(_RESAMPLES)]
        low, high = np.quantile(resampled, [0.025, 0.975], 0)
        about = {"rank": rank, "features": len(r), "statistic": _STATISTICS}
        tables.append(pd.DataFrame({**about, "value": _statistics(r), "low": low, "high": high, **baselines}))
    return pd.concat(tables, ignore_index=True)


def _statistics(r: np.ndarray) -> list[float]:
    if not len(r):
        return [np.nan] * len(_STATISTICS)
    shares = [float(np.mean(r > threshold)) for threshold in THRESHOLDS]
    return [float(r.mean()), float(np.median(r)), *shares]
