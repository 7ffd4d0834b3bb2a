"""How well a feature's leading eigenpairs predict it on real text."""

import dataclasses

import numpy as np
import pandas as pd

from jaxbil import devices
from jaxbil.analysis.circuits.examples import Contexts, Samples
from jaxbil.analysis.circuits.moments import Moments
from jaxbil.analysis.circuits.prediction import Predictor
from jaxbil.analysis.circuits.ranks import r_column, ranks_in
from jaxbil.analysis.circuits.site import Site, active
from jaxbil.data.tokens import Batch
from jaxbil.tensor.spectrum import Spectrum

THRESHOLDS = (0.4, 0.5, 0.6, 0.75)
_STATISTICS = ("mean", "median", *(f"above {threshold}" for threshold in THRESHOLDS))
_RESAMPLES = 1000


@dataclasses.dataclass(frozen=True)
class TallyState:
    """All that one pass over the text collects. Its size does not grow with the text.

    `tokens` holds one number, the count so far. The contexts and samples are None unless examples were asked for.
    """

    tokens: np.ndarray
    moments: Moments
    contexts_out: Contexts | None
    contexts_in: Contexts | None
    samples: Samples | None

    @property
    def alive_inputs(self) -> np.ndarray | None:
        """The input features that fired. A dead one's decoder was never trained, and says nothing of the model."""
        return None if self.contexts_in is None else self.contexts_in.fired

    def table(self, features: np.ndarray, ranks: tuple[int, ...]) -> pd.DataFrame:
        correlations = pd.DataFrame(self.moments.correlations(), columns=[r_column(rank) for rank in ranks])
        return pd.DataFrame({"feature": features, "count": self.moments.count}).join(correlations)


class Tally:
    """Adds batches of text to its `state`, which a saved one may replace.

    `spectrum` has an output for each of `features`, which ascend. `examples` adds contexts and samples.
    """

    def __init__(
        self, site: Site, spectrum: Spectrum, ranks: tuple[int, ...], features: np.ndarray, examples: bool
    ) -> None:
        self.site = site
        self.ranks = ranks
        self.features = features
        contexts_in = None
        if examples and site.sae_in is not None:
            contexts_in = Contexts.empty(len(site.sae_in.weights()["decoder"]))
        self.state = TallyState(
            tokens=np.zeros(1, np.int64),
            moments=Moments.empty(len(features), len(ranks)),
            contexts_out=Contexts.empty(len(features)) if examples else None,
            contexts_in=contexts_in,
            samples=Samples.empty(len(features)) if examples else None,
        )
        self._predict = Predictor(spectrum, ranks)
        self._places = np.full(site.form.n_outputs, -1)
        self._places[features] = np.arange(len(features))
        self._sae_out = devices.place(site.sae_out, devices.WHOLE)
        self._sae_in = devices.place(site.sae_in, devices.WHOLE)

    def add(self, batch: Batch) -> None:
        state = self.state
        reading = self.site.read(batch)
        pairs = active(self._sae_out, reading.mlp_out, batch)
        pairs = pairs._replace(feature=self._places[pairs.feature])
        pairs = pairs.only(pairs.feature >= 0)
        predicted = self._predict(reading.mlp_in, pairs)
        state.moments.add(pairs.feature, pairs.value, predicted)
        state.tokens[0] += batch.counted.sum()
        if state.samples is not None:
            state.samples.add(batch, pairs, predicted[:, self.ranks.index(2)])
        if state.contexts_out is not None:
            state.contexts_out.add(batch, pairs)
        if state.contexts_in is not None and self._sae_in is not None:
            state.contexts_in.add(batch, active(self._sae_in, reading.source, batch))

    def table(self) -> pd.DataFrame:
        return self.state.table(self.features, self.ranks)


def threshold_table(features: pd.DataFrame) -> pd.DataFrame:
    """Per rank and statistic of r: its `value`, and a 95% bootstrap interval over the `features` that have an r."""
    tables = []
    for rank in ranks_in(features):
        r = features[r_column(rank)].dropna().to_numpy()
        rng = np.random.default_rng(0)
        resampled = [_statistics(rng.choice(r, len(r))) for _ in range(_RESAMPLES)]
        low, high = np.quantile(resampled, [0.025, 0.975], 0)
        about = {"rank": rank, "features": len(r), "statistic": _STATISTICS}
        tables.append(pd.DataFrame({**about, "value": _statistics(r), "low": low, "high": high}))
    return pd.concat(tables, ignore_index=True)


def _statistics(r: np.ndarray) -> list[float]:
    if not len(r):
        return [np.nan] * len(_STATISTICS)
    shares = [float(np.mean(r > threshold)) for threshold in THRESHOLDS]
    return [float(r.mean()), float(np.median(r)), *shares]
