"""The mask study: train with and without noise, then attack each model with masks made from its weights."""

from jaxbil.data.loading import Data
from jaxbil.experiments import steps
from jaxbil.experiments.findings import Findings
from jaxbil.experiments.images.steps import (
    claim_for_data,
    class_number,
    load_examples,
    member_table,
    mlp_findings,
    mnist_protocol,
)
from jaxbil.experiments.images.task import mlp_task
from jaxbil.experiments.masks.claims import judge
from jaxbil.experiments.masks.config import MaskConfig
from jaxbil.experiments.masks.measure import attack
from jaxbil.experiments.vision.config import Regime, members
from jaxbil.workspace.writer import Workspace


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
