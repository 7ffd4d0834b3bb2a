"""The noise sweep's members and claims."""

import functools

from jaxbil.analysis.claims import Claim
from jaxbil.data.dataset import Dataset
from jaxbil.experiments.images.study import ImageStudy
from jaxbil.experiments.images.task import mlp_task
from jaxbil.experiments.noise.config import NoiseConfig
from jaxbil.experiments.study import Findings
from jaxbil.experiments.vision.claims import ACCURACY, RANK
from jaxbil.experiments.vision.config import Regime, members
from jaxbil.experiments.vision.measure import measure
from jaxbil.sweep.engine import Trained


class NoiseStudy(ImageStudy):
    def __init__(self, config: NoiseConfig, data: Dataset) -> None:
        super().__init__(config, data)
        regimes = {f"noise {n}": Regime(noise=n, weight_decay=config.weight_decay) for n in sorted(config.noise)}
        self.members, self.task = members(config, regimes), mlp_task(config, data, noisy=any(config.noise))

    def measure(self, trained: Trained, progress: bool) -> Findings:
        table, arrays = measure(trained, self.data, progress)
        least, most = (table[table["noise"] == n].set_index("seed") for n in table["noise"].agg(["min", "max"]))
        claim = functools.partial(Claim, differences=self.differences())
        claims = [
            claim(
                label="Fig. 3",
                statement="Noise spreads the weight over more eigenvectors",
                measure="effective rank, most noise ÷ least, embedding basis",
                published=RANK["noise"] / RANK["none"],
                values=most["effective_rank_embed"] / least["effective_rank_embed"],
                above=1,
            ),
            claim(
                label="Fig. 3",
                statement="Noise improves accuracy",
                measure="accuracy, most noise minus least, in points",
                published=ACCURACY["noise"] - ACCURACY["none"],
                values=100 * (most["accuracy"] - least["accuracy"]),
                above=0,
            ),
            claim(
                label="Fig. 7",
                statement="Noise makes the top eigenvectors smoother",
                measure="roughness, most noise ÷ least",
                values=most["roughness"] / least["roughness"],
                below=1,
                note="The study judges by eye; this measure is jaxbil's.",
            ),
        ]
        return Findings(table, arrays, claims)
