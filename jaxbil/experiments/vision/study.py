"""The vision study's stages."""

import logging
from typing import Any

from jaxbil.data.catalog import describe, load_dataset
from jaxbil.errors import DataError
from jaxbil.experiments.study import Findings
from jaxbil.experiments.vision.claims import judge
from jaxbil.experiments.vision.config import VisionConfig
from jaxbil.experiments.vision.measure import measure
from jaxbil.experiments.vision.task import make_task, members
from jaxbil.sweep.engine import Trained, train
from jaxbil.sweep.folder import RunFolder

_log = logging.getLogger(__name__)


class VisionStudy:
    def __init__(self, config: VisionConfig) -> None:
        self.config, self.data = config, load_dataset(config.dataset)
        if len(self.data.classes) < 2:
            raise DataError(f"{config.dataset} has a single class. A classifier needs at least two.")
        self.task = make_task(config, self.data)
        self.model_record: dict[str, Any] = {"kind": "bilinear_mlp"}
        self.data_record = describe(self.data)
        self.fingerprints = {"data_fingerprint": self.data.fingerprint}

    def train(self, folder: RunFolder, memory_budget: float | None, progress: bool) -> Trained:
        config, splits = self.config, (self.data.train, self.data.test)
        _log.info("%d regimes x %d seeds on %s", len(config.regimes), len(config.seeds), self.data.name)
        return train(self.task, members(config), splits, folder=folder, memory_budget=memory_budget, progress=progress)

    def measure(self, trained: Trained, progress: bool) -> Findings:
        table, arrays = measure(trained, self.data, progress)
        return Findings(table, arrays, judge(table, self.config, self.data_record["recognised_as"]))
