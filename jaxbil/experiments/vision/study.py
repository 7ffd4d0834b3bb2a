"""The vision study: train each regime and seed, decompose every model, and judge the claims."""

import dataclasses

import pandas as pd

from jaxbil.data.catalog import describe
from jaxbil.data.dataset import Dataset
from jaxbil.data.loading import Data
from jaxbil.errors import ConfigError
from jaxbil.experiments import steps
from jaxbil.experiments.deep import measure as deep
from jaxbil.experiments.findings import Findings
from jaxbil.experiments.images.seeds import with_seed_similarity
from jaxbil.experiments.images.steps import load_examples, mlp_findings
from jaxbil.experiments.images.task import deep_task, mlp_task
from jaxbil.experiments.vision.claims import judge
from jaxbil.experiments.vision.config import VisionConfig, members
from jaxbil.experiments.vision.measure import measure_sweep, with_training
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.runs.models import StoredModel
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Task
from jaxbil.workspace.writer import Workspace


def run(config: VisionConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data, allow_table=True)
    task = _task(config, examples)

    steps.claim(workspace, config, {"data_fingerprint": examples.fingerprint})
    trained = steps.train(workspace, task, members(config, config.regimes), (examples.train, examples.test))

    if config.layers > 1:
        return _deep_findings(trained, config.layers, examples, workspace.progress)
    table, record = measure_sweep(trained, examples, workspace.progress)
    table = with_seed_similarity(table, _finished_models(trained, residual=False), examples)
    claims = judge(table, config, describe(examples)["recognised_as"])
    return mlp_findings(trained, examples, table, record, claims)


def _deep_findings(trained: Trained, layers: int, examples: Dataset, progress: bool) -> Findings:
    """The study's claims are all about one layer, so there are none."""
    models = _finished_models(trained, residual=True)
    table, record = deep.measure(pd.DataFrame(trained.members), models, layers, examples, progress)
    table, record = with_training(trained, with_seed_similarity(table, models, examples), record)
    return dataclasses.replace(
        mlp_findings(trained, examples, table, record, claims=()),
        models=[StoredModel("bilinear_mlp", {"residual": True})] * len(table),
        model_facts={"kind": "bilinear_mlp", "layers": layers, "residual": True},
    )


def _finished_models(trained: Trained, residual: bool) -> dict[int, BilinearMLP]:
    finished = [index for index in range(len(trained.members)) if not trained.diverged(index)]
    return {index: BilinearMLP.from_weights(trained.weights(index), residual=residual) for index in finished}


def _task(config: VisionConfig, examples: Dataset) -> Task:
    if late := [epoch for epoch in config.keep if epoch > config.epochs]:
        raise ConfigError(f"keep lists epoch {late[0]}, but epochs is {config.epochs}. Keep epochs from 0 to that.")
    noisy = any(regime.noise for regime in config.regimes.values())
    # Standardised features need biases: without them a model could not tell x from -x.
    bias = bool(examples.features)
    if config.layers == 1:
        task = mlp_task(config, examples, noisy=noisy, bias=bias)
    else:
        task = deep_task(config, examples, config.layers, noisy=noisy, bias=bias)
    return dataclasses.replace(task, keep=sorted(set(config.keep)))
