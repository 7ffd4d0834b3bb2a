"""The vision analysis of a classifier that was trained elsewhere."""

from pathlib import Path
from typing import Any

import pandas as pd

from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.datasets.loading import load_dataset
from jaxbil.classifiers.models.loading import load_classifier, save_classifier
from jaxbil.classifiers.studies.checkpoint_config import ClassifierConfig
from jaxbil.classifiers.studies.checkpoint_residual import other_reading
from jaxbil.classifiers.studies.images import claim_for_data, data_facts
from jaxbil.classifiers.studies.vision import deep_measure
from jaxbil.classifiers.studies.vision.columns import require_room
from jaxbil.classifiers.studies.vision.deep_record import DeepRecord
from jaxbil.classifiers.studies.vision.measure import measure
from jaxbil.classifiers.studies.vision.measure_classifier_record import ClassifierRecord
from jaxbil.errors import ConfigError
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.models import StoredModel
from jaxbil.study.steps import Findings
from jaxbil.tensor.chains.centred import require_finite
from jaxbil.tensor.chains.chain import Chain


def run(config: ClassifierConfig, workspace: Workspace) -> Findings:
    name = Path(config.checkpoint).stem
    model = load_classifier(config.checkpoint, residual=bool(config.residual), names=config.names)
    chain = model.chain()
    require_finite(chain, name)  # before anything is written
    data = load_dataset(config.dataset, encoding=config.encoding)
    _require_same_sizes(config, chain, data)
    if len(chain.layers) == 1:
        require_room(data, seeds=1)

    other = other_reading(model, data.test)
    _require_settled_reading(config, model.residual, other)

    settled = config.replace(residual=model.residual)
    claim_for_data(workspace, settled, data, weights_fingerprint=fingerprint(model.weights()))
    steps.go_on_alone(workspace)
    workspace.begin()
    copy = (workspace.stages / "model").path
    if not copy.exists():  # an interrupted run may have saved it, whole
        save_classifier(model, copy)

    settings = pd.DataFrame({"regime": [name]})
    layers = len(chain.layers)
    record: ClassifierRecord | DeepRecord
    if layers == 1:
        table, record = measure(settings, {0: model}, chain.widths[0], data, workspace.progress)
    else:
        table, record = deep_measure.measure(settings, {0: model}, layers, data, workspace.progress)
    return Findings(
        table=table,
        models=[StoredModel("bilinear_mlp", folder=copy.relative_to(workspace.path).as_posix())],
        record=record,
        data_facts=data_facts(data),
        model_facts={
            "kind": "bilinear_mlp",
            "layers": layers,
            "residual": model.residual,
            "other_reading": other,
        },
    )


def _require_settled_reading(config: ClassifierConfig, residual: bool, other: dict[str, Any] | None) -> None:
    if residual and config.residual is False:
        raise ConfigError(f"{config.checkpoint} says that it has a residual connection. Leave out --no-residual.")
    if not residual and config.residual is None and other is not None and other["clearly_better"]:
        raise ConfigError(
            f"{config.checkpoint} seems to have been trained with a residual connection: read that way it is clearly "
            f"more accurate, with {other['accuracy']:.1%}. Add --residual, or --no-residual if it has none."
        )


def _require_same_sizes(config: ClassifierConfig, chain: Chain, data: Dataset) -> None:
    inputs = data.test.x.shape[1]
    classes = len(data.classes)
    if (chain.n_inputs, chain.n_outputs) != (inputs, classes):
        raise ConfigError(
            f"{config.checkpoint} maps {chain.n_inputs} inputs to {chain.n_outputs} classes, but {config.dataset} "
            f"has {inputs} and {classes}. Give the data set that it was trained on."
        )
