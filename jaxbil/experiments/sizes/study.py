"""The size sweep's members, measurements and claims."""

import functools
import itertools
from collections import defaultdict

import numpy as np
import pandas as pd

from jaxbil import sweep
from jaxbil.analysis.claims import Claim
from jaxbil.analysis.eigenimages import mapped_back
from jaxbil.analysis.likeness import eigenvector_similarity
from jaxbil.analysis.truncation import truncation_accuracy
from jaxbil.data.dataset import Dataset
from jaxbil.experiments.images.config import ImageSettings
from jaxbil.experiments.images.study import ImageStudy, member_table, sound_members
from jaxbil.experiments.images.task import mlp_task
from jaxbil.experiments.sizes.config import SizeConfig
from jaxbil.experiments.study import Findings
from jaxbil.experiments.vision.measure import KEPT
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import Spectrum, effective_rank

_MOST_KEPT = 50


class SizeStudy(ImageStudy):
    shapes = ("width",)

    def __init__(self, config: SizeConfig, data: Dataset) -> None:
        super().__init__(config, data)
        fixed = {key: [getattr(config, key)] for key in ("noise", "weight_decay", "learning_rate")}
        self.members = sweep.grid(width=sorted(config.width), seed=config.seeds, **fixed)
        shared = config.model_dump(include=set(ImageSettings.model_fields) - {"width"})
        self.task = lambda width: mlp_task(ImageSettings(**shared, width=width), data, noisy=config.noise > 0)

    def measure(self, trained: sweep.Trained, progress: bool) -> Findings:
        measures, truncations, (x, y) = {}, [], self.data.test
        pictures: dict[int, list[Spectrum]] = defaultdict(list)
        for index, member, weights in sound_members(trained, progress):
            spectrum = decompose(BilinearMLP.from_weights(weights).interaction("embed"), progress=False)
            curve = truncation_accuracy(
                spectrum.truncate(min(_MOST_KEPT, spectrum.k)), x @ weights["embed.weight"].T, y
            )
            truncations.append(
                pd.DataFrame({"width": member["width"], "k": 1 + np.arange(len(curve)), "accuracy": curve})
            )
            measures[index] = {
                "effective_rank_embed": np.nanmean(effective_rank(spectrum)),
                f"accuracy_top{KEPT}": curve[:KEPT][-1],
            }
            pictures[member["width"]].append(
                mapped_back(spectrum.truncate(min(KEPT, spectrum.k)), weights["embed.weight"])
            )
        rows = [
            (width, pair, rank + 1, float(value))
            for width, spectra in pictures.items()
            for pair, both in enumerate(itertools.combinations(spectra, 2))
            for (_, rank), value in np.ndenumerate(eigenvector_similarity(*both))
        ]
        similarity = pd.DataFrame(rows, columns=["width", "pair", "rank", "cosine"]).astype(float)
        table = member_table(trained, measures)
        tables = {"truncation": pd.concat(truncations, ignore_index=True), "similarity": similarity}
        return Findings(table, {}, self._claims(table, similarity), tables)

    def _claims(self, table: pd.DataFrame, similarity: pd.DataFrame) -> list[Claim]:
        claim = functools.partial(
            Claim, differences=self.differences(), note="The study plots it; the threshold is jaxbil's."
        )
        small, large = (similarity[similarity["width"] == width] for width in table["width"].agg(["min", "max"]))
        lost = 100 * (table["accuracy"] - table[f"accuracy_top{KEPT}"])
        return [
            claim(
                label="Fig. 2a",
                statement="Seeds learn the same top eigenvectors",
                measure="|cos| of the first pixel pictures at the largest width, by pair of seeds",
                values=large[large["rank"] == 1].groupby("pair")["cosine"].mean(),
                above=0.8,
            ),
            claim(
                label="Fig. 2a",
                statement="Larger models agree more",
                measure=f"mean |cos| over the top {KEPT}, largest width minus smallest, by pair of seeds",
                values=large.groupby("pair")["cosine"].mean() - small.groupby("pair")["cosine"].mean(),
                above=0,
            ),
            claim(
                label="Fig. 2b",
                statement=f"{KEPT} eigenvectors a class keep nearly the full accuracy at every size",
                measure="points of accuracy lost, at the worst width",
                values=lost.groupby(table["seed"]).max(),
                below=0.3,
            ),
        ]
