"""The vision study's analysis of a classifier that was trained elsewhere. Its runs store the name "classifier"."""

import functools
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pydantic

from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.datasets.loading import load_dataset
from jaxbil.classifiers.models.loading import load_classifier, save_classifier
from jaxbil.classifiers.models.tensor_names import parse_names
from jaxbil.classifiers.studies.images import data_facts, lock_for_data
from jaxbil.classifiers.studies.images_page import example_noun, notes_pointer, notes_sections
from jaxbil.classifiers.studies.models import Models
from jaxbil.classifiers.studies.vision.columns import LINEAR_ACCURACY
from jaxbil.classifiers.studies.vision.study import kind_of, kind_of_run
from jaxbil.errors import ConfigError, InputError
from jaxbil.report.page import Page, provenance, short_name
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.config import PathText, Settings
from jaxbil.study.models import StoredModel
from jaxbil.study.runs import Runs
from jaxbil.study.steps import Findings
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.chains.centred import require_finite
from jaxbil.tensor.chains.chain import Chain

_CLEAR = 3  # standard deviations in McNemar's test


def _typed_names(value: Any) -> Any:
    if value is None:
        return {}
    return parse_names([value]) if isinstance(value, str) else value


class ClassifierConfig(Settings):
    """`checkpoint`, `residual`, `names` and `state_dict` are as for `load_classifier`. `dataset` has the test images.

    Without `residual`, a model that the test images show to need the other reading is refused.
    """

    FREE = ("names", "state_dict")  # the fingerprint of the weights tells whether two choices give the same model

    checkpoint: PathText
    dataset: PathText
    encoding: str | None = None
    residual: bool | None = None
    names: Annotated[dict[str, str], pydantic.BeforeValidator(_typed_names)] = pydantic.Field(default_factory=dict)
    state_dict: str | None = None


def run(config: ClassifierConfig, workspace: Workspace) -> Findings:
    name = Path(config.checkpoint).stem
    model = load_classifier(
        config.checkpoint, residual=bool(config.residual), names=config.names, state_dict=config.state_dict
    )
    chain = model.chain()
    require_finite(chain, name)  # before anything is written
    data = load_dataset(config.dataset, encoding=config.encoding)
    _require_same_sizes(config, chain, data)
    kind = kind_of(len(chain.layers))
    kind.check_memory(data, 1)

    other = other_reading(model, data.test)
    _require_settled_reading(config, model.residual, other)

    settled = config.replace(residual=model.residual)
    lock_for_data(workspace, settled, data, weights_fingerprint=fingerprint(model.weights()))
    steps.go_on_alone(workspace)
    workspace.begin()
    copy = (workspace.stages / "model").path
    if not copy.exists():  # an interrupted run may have saved it, whole
        save_classifier(model, copy)

    weights = {key: np.asarray(array) for key, array in model.weights().items()}
    row = pd.DataFrame({"regime": [name], "diverged": False})
    rebuild = functools.partial(BilinearMLP.from_weights, residual=model.residual)
    table, record = kind.measure(Models(row, {0: weights}, workspace, rebuild, pictured=[0]), data)
    return Findings(
        table=table,
        models=[StoredModel("bilinear_mlp", folder=copy.relative_to(workspace.path).as_posix())],
        record=record,
        data_facts=data_facts(data),
        model_facts={
            "kind": "bilinear_mlp",
            "layers": len(chain.layers),
            "residual": model.residual,
            "other_reading": other,
        },
    )


def _require_same_sizes(config: ClassifierConfig, chain: Chain, data: Dataset) -> None:
    inputs = data.test.x.shape[1]
    classes = len(data.classes)
    if (chain.n_inputs, chain.n_outputs) != (inputs, classes):
        raise ConfigError(
            f"{config.checkpoint} maps {chain.n_inputs} inputs to {chain.n_outputs} classes, but {config.dataset} "
            f"has {inputs} and {classes}. Give the data set that it was trained on."
        )


def other_reading(model: BilinearMLP, test: Split) -> dict[str, Any] | None:
    """The accuracy with `residual` the other way, or None if the widths rule that out."""
    try:
        other = BilinearMLP.from_weights(model.weights(), residual=not model.residual, gate=model.gate)
    except InputError:
        return None
    right, other_right = (np.asarray(reading(test.x)).argmax(-1) == test.y for reading in (model, other))
    gained = np.sum(other_right & ~right)
    lost = np.sum(right & ~other_right)
    is_clear = gained - lost > _CLEAR * np.sqrt(gained + lost)
    return {"accuracy": float(other_right.mean()), "clearly_better": bool(is_clear)}


def _require_settled_reading(config: ClassifierConfig, residual: bool, other: dict[str, Any] | None) -> None:
    if residual and config.residual is False:
        raise ConfigError(f"{config.checkpoint} says that it has a residual connection. Leave out --no-residual.")
    if not residual and config.residual is None and other is not None and other["clearly_better"]:
        raise ConfigError(
            f"{config.checkpoint} seems to have been trained with a residual connection: read that way it is clearly "
            f"more accurate, with {other['accuracy']:.1%}. Add --residual, or --no-residual if it has none."
        )


def make_page(runs: Runs) -> Page:
    kind = kind_of_run(runs)
    data = runs.results["data"]
    residual, layers = runs.results["model"]["residual"], runs.results["model"].get("layers", 1)
    inputs = "standardised columns" if "features" in data else "pixels from 0 to 1"
    reading = (
        f"It was read as a model {'with' if residual else 'without'} a residual connection, on {inputs}. "
        "The weights show neither: if the accuracy is lower than in training, one of them is wrong."
    )
    tested = f"Tested on {data['test_examples']:,} {example_noun(data)} of {short_name(data['name'])}."
    return Page(
        title=f"The bilinear classifier {runs.table['regime'][0]}" + f", of {layers} layers" * (layers > 1),
        subtitle=f"{tested} {reading}{notes_pointer(data)}",
        opening=kind.opening(runs),
        warnings=paragraphs(runs),
        sections=[*kind.sections(runs, summary(runs)), *notes_sections(data)],
        facts={
            "Checkpoint": runs.config["checkpoint"],
            "Weights fingerprint": runs.config["weights_fingerprint"],
            "Data": data["name"],
            **provenance(runs.results),
        },
    )


def summary(runs: Runs) -> pd.DataFrame:
    table = runs.table.drop(columns=LINEAR_ACCURACY, errors="ignore")  # which has a section of its own
    return pd.DataFrame([{"Model": table["regime"][0], **kind_of_run(runs).scores(table)}])


def paragraphs(runs: Runs) -> list[str]:
    """A warning if the model is clearly more accurate with `residual` the other way."""
    model = runs.results["model"]
    other = model.get("other_reading")  # which earlier runs lack
    if other is None or not other["clearly_better"]:
        return []
    read, better = ("with", "without") if model["residual"] else ("without", "with")
    remedy = f"Repeat the command with --{'no-' if model['residual'] else ''}residual and --overwrite."
    return [
        f"Warning: this model was probably trained {better} a residual connection. Read that way, it gets "
        f"{other['accuracy']:.1%} of the test {example_noun(runs.results['data'])} right. This report reads it "
        f"{read} one, where it gets {runs.table['accuracy'][0]:.1%}. {remedy}"
    ]
