"""The mask study: train with and without noise, then attack each model with masks made from its weights."""

from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.images import (
    claim_for_data,
    class_number,
    load_examples,
    member_table,
    mlp_findings,
    mnist_protocol,
)
from jaxbil.classifiers.studies.images_task import mlp_task
from jaxbil.classifiers.studies.masks import attack
from jaxbil.classifiers.studies.masks_claims import judge
from jaxbil.classifiers.studies.masks_config import MaskConfig
from jaxbil.classifiers.studies.vision.study_config import Regime, members
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.steps import Findings


def run(config: MaskConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    target = class_number(examples, "target", config.target)
    regimes = {"noise": Regime(noise=config.noise), "none": Regime()}
    task = mlp_task(config, examples, noisy=config.noise > 0)

    claim_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members(config, regimes), (examples.train, examples.test))

    record = attack(trained, examples, target, config, workspace.progress)
    table = member_table(trained, {})
    claims = judge(table, record.effects, mnist_protocol(config, MaskConfig(), examples))
    return mlp_findings(trained, examples, table, record, claims)
