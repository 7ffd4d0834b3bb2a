"""The vision study's stages."""

from jaxbil.data.dataset import Dataset
from jaxbil.experiments.images.study import ImageStudy
from jaxbil.experiments.images.task import mlp_task
from jaxbil.experiments.study import Findings
from jaxbil.experiments.vision.claims import judge
from jaxbil.experiments.vision.config import VisionConfig, members
from jaxbil.experiments.vision.features import feature_tables
from jaxbil.experiments.vision.measure import measure
from jaxbil.sweep.engine import Trained


class VisionStudy(ImageStudy):
    takes_tables = True

    def __init__(self, config: VisionConfig, data: Dataset) -> None:
        super().__init__(config, data)
        self.config, self.members = config, members(config, config.regimes)
        # Standardised features need biases: without them a model could not tell x from -x.
        self.task = mlp_task(
            config, data, noisy=any(member["noise"] for member in self.members), bias=bool(data.features)
        )

    def measure(self, trained: Trained, progress: bool) -> Findings:
        table, arrays = measure(trained, self.data, progress)
        claims = judge(table, self.config, self.data_record["recognised_as"])
        return Findings(table, arrays, claims, feature_tables(trained, self.data) if self.data.features else {})
