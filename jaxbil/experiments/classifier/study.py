"""The vision analysis of a classifier that was trained elsewhere."""

from pathlib import Path

import pandas as pd

from jaxbil.convert.classifier import load_classifier
from jaxbil.convert.stored import save_model
from jaxbil.data.dataset import Dataset
from jaxbil.data.loading import load_dataset
from jaxbil.errors import ConfigError
from jaxbil.experiments import steps
from jaxbil.experiments.classifier.config import ClassifierConfig
from jaxbil.experiments.classifier.residual import other_reading
from jaxbil.experiments.findings import Findings
from jaxbil.experiments.images.steps import data_facts
from jaxbil.experiments.vision.measure import measure
from jaxbil.runs.models import StoredModel
from jaxbil.tensor.factors import unit_factors
from jaxbil.tensor.interaction import Interaction
from jaxbil.workspace.fingerprints import fingerprint
from jaxbil.workspace.writer import Workspace


def run(config: ClassifierConfig, workspace: Workspace) -> Findings:
    name = Path(config.checkpoint).stem
    model = load_classifier(config.checkpoint, residual=config.residual, names=config.names)
    form = model.interaction()
    unit_factors(form, name)  # refuses NaN before anything is written
    data = load_dataset(config.dataset)
    _require_same_sizes(config, form, data)

    fingerprints = {"data_fingerprint": data.fingerprint, "weights_fingerprint": fingerprint(model.weights())}
    steps.claim(workspace, config, fingerprints)
    steps.go_on_alone(workspace)
    workspace.begin()
    copy = (workspace.stages / "model").path
    if not copy.exists():  # an interrupted run may have saved it, whole
        save_model(model, copy)

    width = len(model.embed[...])
    table, record = measure(pd.DataFrame({"regime": [name]}), {0: model}, width, data, workspace.progress)
    return Findings(
        table=table,
        models=[StoredModel("bilinear_mlp", folder=copy.relative_to(workspace.path).as_posix())],
        record=record,
        data_facts=data_facts(data),
        model_facts={
            "kind": "bilinear_mlp",
            "residual": model.residual,
            "other_reading": other_reading(model, data.test),
        },
    )


def _require_same_sizes(config: ClassifierConfig, form: Interaction, data: Dataset) -> None:
    inputs = data.test.x.shape[1]
    classes = len(data.classes)
    if (form.n_inputs, form.n_outputs) != (inputs, classes):
        raise ConfigError(
            f"{config.checkpoint} maps {form.n_inputs} inputs to {form.n_outputs} classes, but {config.dataset} "
            f"has {inputs} and {classes}. Give the data set that it was trained on."
        )
