"""The vision study: train each regime and seed, decompose every model, and judge the claims."""

import dataclasses

import pandas as pd

from jaxbil.classifiers.analyses.narrowing import UNIT_VARIANCE
from jaxbil.classifiers.analyses.over_training_over_training import spectra_over_training
from jaxbil.classifiers.analyses.similarity_seed_similarity import less_mean_logit
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.images import claim_for_data, data_facts, load_examples, mlp_findings
from jaxbil.classifiers.studies.images_page_seeds import with_seed_similarity
from jaxbil.classifiers.studies.images_task import deep_task, mlp_task
from jaxbil.classifiers.studies.vision import deep_measure
from jaxbil.classifiers.studies.vision.claims import judge
from jaxbil.classifiers.studies.vision.columns import require_room
from jaxbil.classifiers.studies.vision.deep_record import DeepRecord
from jaxbil.classifiers.studies.vision.measure import measure_sweep, with_training
from jaxbil.classifiers.studies.vision.measure_classifier_record import ClassifierRecord
from jaxbil.classifiers.studies.vision.study_config import VisionConfig, members
from jaxbil.errors import ConfigError
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.models import StoredModel
from jaxbil.study.steps import Findings
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Task


def run(config: VisionConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data, allow_table=True)
    task = _task(config, examples)

    claim_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members(config, config.regimes), (examples.train, examples.test))
    return _findings(config, trained, examples, workspace.progress)


def _findings(config: VisionConfig, trained: Trained, examples: Dataset, progress: bool) -> Findings:
    is_deep = config.layers > 1
    stored = StoredModel("bilinear_mlp", {"residual": True} if is_deep else {})
    indices = range(len(trained.members))
    models = {index: stored.from_weights(trained.weights(index)) for index in indices if not trained.diverged(index)}

    record: ClassifierRecord | DeepRecord
    if is_deep:
        table, record = deep_measure.measure(pd.DataFrame(trained.members), models, config.layers, examples, progress)
        table, record = with_training(trained, table, record)
        claims = []  # the reproduction study's are all about one layer
    else:
        table, record = measure_sweep(trained, examples, progress)
        facts = data_facts(examples)
        claims = judge(table, config, facts["recognised_as"], facts["majority"])
    table = with_seed_similarity(table, models, examples)
    if config.keep and models:
        spectra = spectra_over_training(
            trained,
            lambda weights: less_mean_logit(stored.from_weights(weights).chain()),
            covariance=UNIT_VARIANCE,
            progress=progress,
        )
        record = dataclasses.replace(record, over_training=spectra)

    return dataclasses.replace(
        mlp_findings(trained, examples, table, record, claims),
        models=[stored] * len(table),
        model_facts={"kind": stored.kind, **({"layers": config.layers, **stored.options} if is_deep else {})},
    )


def _task(config: VisionConfig, examples: Dataset) -> Task:
    if late := [epoch for epoch in config.keep if epoch > config.epochs]:
        raise ConfigError(f"keep lists epoch {late[0]}, but epochs is {config.epochs}. Keep epochs from 0 to that.")
    noisy = any(regime.noise for regime in config.regimes.values())
    # Standardised features need biases: without them a model could not tell x from -x.
    bias = bool(examples.features)
    if config.layers == 1:
        require_room(examples, len(config.seeds))
        task = mlp_task(config, examples, noisy=noisy, bias=bias)
    else:
        task = deep_task(config, examples, config.layers, noisy=noisy, bias=bias)
    return dataclasses.replace(task, keep=sorted(set(config.keep)))
