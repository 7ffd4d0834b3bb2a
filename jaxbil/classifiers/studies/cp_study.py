"""The CP study: train each variant and rank beside dense baselines, then compare factors with eigenvectors."""

import dataclasses
import functools

from jaxbil import sweep
from jaxbil.classifiers.datasets.assemble import held_out
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.cp import measure, stored_model
from jaxbil.classifiers.studies.cp_claims import judge
from jaxbil.classifiers.studies.cp_config import CPConfig
from jaxbil.classifiers.studies.cp_task import make_task
from jaxbil.classifiers.studies.images import claim_for_data, data_facts, load_examples, mnist_protocol
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.steps import Findings, Work
from jaxbil.sweep.task import Member


def run(config: CPConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    training, validation = _hold_out(examples, config.validation)
    members = _members(config)
    task = functools.partial(make_task, config, training)

    claim_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members, (training.train, training.test), shapes=["variant", "rank"])

    table, record = measure(trained, examples, validation, workspace.progress)
    return Findings(
        table=table,
        models=[stored_model(member) for member in members],
        record=record,
        data_facts=data_facts(examples),
        model_facts={"kind": "cp"},
        claims=judge(table, mnist_protocol(config, CPConfig(), examples)),
        work=Work.of(trained),
    )


def _hold_out(data: Dataset, share: float) -> tuple[Dataset, Split | None]:
    """The data without that share of its training examples, and those examples."""
    if not share:
        return data, None
    held = held_out(data.train.y, share, data.name)
    rest = Split(data.train.x[~held], data.train.y[~held])
    return dataclasses.replace(data, train=rest), Split(data.train.x[held], data.train.y[held])


def _members(config: CPConfig) -> list[Member]:
    grid = functools.partial(sweep.grid, seed=config.seeds, learning_rate=[config.learning_rate])
    decays = sorted(set(config.dense))
    members = grid(variant=["dense"], rank=[config.width], penalty=[0.0], noise=[0.0], weight_decay=decays)
    for variant in config.variants:
        penalties = [0.0] if variant == "fixed" else config.penalty
        members += grid(
            variant=[variant],
            rank=config.ranks,
            penalty=penalties,
            noise=config.noise,
            weight_decay=config.weight_decay,
        )
    return members
