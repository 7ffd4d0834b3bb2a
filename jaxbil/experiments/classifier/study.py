"""The stages for a classifier that needs no training."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxbil.convert.classifier import load_classifier
from jaxbil.data.catalog import describe
from jaxbil.data.loading import load_dataset
from jaxbil.errors import ConfigError
from jaxbil.experiments.classifier.config import ClassifierConfig
from jaxbil.experiments.study import Findings, fingerprint
from jaxbil.experiments.vision.measure import measure
from jaxbil.sweep import checkpoint
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.folder import RunFolder
from jaxbil.tensor.factors import unit_factors


class ClassifierStudy:
    def __init__(self, config: ClassifierConfig) -> None:
        self.name = Path(config.checkpoint).stem
        model = load_classifier(config.checkpoint, residual=config.residual)
        form, self.data = model.interaction(), load_dataset(config.dataset)
        unit_factors(form, self.name)  # refuses NaN before anything is written
        inputs, classes = self.data.test.x.shape[1], len(self.data.classes)
        if (form.n_inputs, form.n_outputs) != (inputs, classes):
            raise ConfigError(
                f"{config.checkpoint} maps {form.n_inputs} inputs to {form.n_outputs} classes, but {config.dataset} "
                f"has {inputs} and {classes}. Give the data set that it was trained on."
            )
        self.weights = {name: np.asarray(array) for name, array in sorted(model.weights().items())}
        self.residual = model.residual
        self.model_record: dict[str, Any] = {"kind": "bilinear_mlp", "residual": self.residual}
        self.data_record = describe(self.data)
        self.identity = {"data_fingerprint": self.data.fingerprint, "weights_fingerprint": fingerprint(self.weights)}

    def train(self, folder: RunFolder, memory_budget: float | None, progress: bool) -> Trained:
        arrays = {f"weights/{name}": array[None] for name, array in self.weights.items()}
        group = checkpoint.SavedGroup([0], 0, {**arrays, "diverged": np.zeros(1, bool)})
        trained = Trained([{"regime": self.name}], {}, [group], step=0, seconds=0.0)
        folder.begin()
        checkpoint.save(folder.checkpoints, trained)
        return trained

    def measure(self, trained: Trained, progress: bool) -> Findings:
        return Findings(*measure(trained, self.data, progress, self.residual), claims=[])
