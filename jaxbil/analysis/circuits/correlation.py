"""How well a feature's leading eigenpairs predict it on real text."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxbil import devices
from jaxbil.analysis.circuits.examples import Contexts, Samples
from jaxbil.analysis.circuits.moments import Moments
from jaxbil.analysis.circuits.prediction import Predictor
from jaxbil.analysis.circuits.site import Site, active
from jaxbil.data.tokens import Batch
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.spectrum import Spectrum

THRESHOLDS = (0.4, 0.5, 0.6, 0.75)
_RESAMPLES = 1000


def checked_ranks(ranks: Iterable[int], width: int) -> tuple[int, ...]:
    """Ascending, with 1 and 2 always among them, and none above the width."""
    ranks = ranks if isinstance(ranks, Iterable) else [ranks]
    return tuple(sorted({1, 2, *(min(as_count("A rank", rank), width) for rank in ranks)}))


class Tally:
    """All that one pass over the text collects. Its size does not grow with the text.

    `spectrum` has an output for each of `features`, which ascend. `examples` adds contexts and samples.
    """

    def __init__(
        self, site: Site, spectrum: Spectrum, ranks: tuple[int, ...], features: np.ndarray, examples: bool
    ) -> None:
        self.site, self.ranks, self.features = site, ranks, features
        self.predict = Predictor(spectrum, ranks)
        self.moments, self.tokens = Moments(len(features), len(ranks)), np.zeros(1, np.int64)
        self.samples = Samples(len(features)) if examples else None
        self.contexts = {"out": Contexts(len(features))} if examples else {}
        if examples and site.sae_in is not None:
            self.contexts["in"] = Contexts(len(site.sae_in.weights()["decoder"]))
        self._places = np.full(site.form.n_outputs, -1)
        self._places[features] = np.arange(len(features))
        self._sae_out, self._sae_in = devices.place((site.sae_out, site.sae_in), devices.WHOLE)

    def add(self, batch: Batch) -> None:
        reading = self.site.read(batch)
        pairs = active(self._sae_out, reading.mlp_out, batch)
        pairs = pairs._replace(feature=self._places[pairs.feature])
        pairs = pairs.only(pairs.feature >= 0)
        predicted = self.predict(reading.mlp_in, pairs)
        self.moments.add(pairs.feature, pairs.value, predicted)
        self.tokens += batch.counted.sum()
        if self.samples is not None:
            self.samples.add(batch, pairs, predicted[:, self.ranks.index(2)])
            self.contexts["out"].add(batch, pairs)
        if self.samples is not None and self._sae_in is not None:
            self.contexts["in"].add(batch, active(self._sae_in, reading.source, batch))

    def arrays(self) -> dict[str, np.ndarray]:
        """The whole state. Writing into these arrays restores it."""
        parts = {"moments": vars(self.moments), **{f"contexts_{side}": c.arrays for side, c in self.contexts.items()}}
        parts.update({"samples": self.samples.arrays} if self.samples else {})
        return {
            "tokens": self.tokens,
            **{f"{part}_{n}": a for part, arrays in parts.items() for n, a in arrays.items()},
        }

    def table(self) -> pd.DataFrame:
        columns = dict(zip((f"r_rank_{rank}" for rank in self.ranks), self.moments.correlations().T, strict=True))
        return pd.DataFrame({"feature": self.features, "count": self.moments.count, **columns})


def threshold_table(features: pd.DataFrame) -> pd.DataFrame:
    """Per rank and statistic of r: its `value`, and a 95% bootstrap interval over the `features` that have an r."""
    names, rows = ["mean", "median", *(f"above {threshold}" for threshold in THRESHOLDS)], []
    for column in features.filter(regex=r"^r_rank_\d+$"):
        r = features[column].dropna().to_numpy()
        estimates = np.full((1 + _RESAMPLES, len(names)), np.nan)
        rng = np.random.default_rng(0)
        for draw in range(len(estimates) if len(r) else 0):
            sample = rng.choice(r, len(r)) if draw else r
            estimates[draw] = [sample.mean(), np.median(sample), *(np.mean(sample > t) for t in THRESHOLDS)]
        about = {"rank": int(column.removeprefix("r_rank_")), "features": len(r)}
        for name, value, low, high in zip(
            names, estimates[0], *np.quantile(estimates[1:], [0.025, 0.975], 0), strict=True
        ):
            rows.append({**about, "statistic": name, "value": value, "low": low, "high": high})
    return pd.DataFrame(rows)
