"""The vision study's stages."""

import logging
from collections.abc import Callable
from typing import Any

from jaxbil.data.catalog import SOURCES, load_dataset
from jaxbil.errors import DataError
from jaxbil.experiments.study import Findings
from jaxbil.experiments.vision.claims import judge
from jaxbil.experiments.vision.config import VisionConfig
from jaxbil.experiments.vision.measure import measure
from jaxbil.experiments.vision.task import make_task, members
from jaxbil.sweep.engine import Trained

_log = logging.getLogger(__name__)


class VisionStudy:
    def __init__(self, config: VisionConfig) -> None:
        self.config, self.data = config, load_dataset(config.dataset)
        if len(self.data.classes) < 2:
            raise DataError(f"{config.dataset} has a single class. A classifier needs at least two.")
        self.task = make_task(config, self.data)
        self.model_record: dict[str, Any] = {"kind": "bilinear_mlp"}
        fingerprint = self.data.fingerprint
        self.data_record: dict[str, Any] = {
            "name": self.data.name,
            "fingerprint": fingerprint,
            "recognised_as": next((n for n, source in SOURCES.items() if source.fingerprint == fingerprint), None),
            "train_examples": len(self.data.train.y),
            "test_examples": len(self.data.test.y),
            "classes": list(self.data.classes),
            "image_shape": list(self.data.image_shape),
        }

    def train(self, engine: Callable[..., Trained]) -> Trained:
        config = self.config
        _log.info("%d regimes x %d seeds on %s", len(config.regimes), len(config.seeds), self.data.name)
        return engine(self.task, members(config), (self.data.train, self.data.test))

    def measure(self, trained: Trained, progress: bool) -> Findings:
        table, arrays = measure(trained, self.data, self.config.width, progress)
        return Findings(table, arrays, judge(table, self.config, self.data_record["recognised_as"]))
