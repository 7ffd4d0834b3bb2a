"""The challenge study: label images by their likeness to one target, train, and look for it in the weights."""

import numpy as np

from jaxbil.data.dataset import Split
from jaxbil.data.loading import Data
from jaxbil.errors import ConfigError
from jaxbil.experiments import steps
from jaxbil.experiments.challenge.claims import judge
from jaxbil.experiments.challenge.config import ChallengeConfig
from jaxbil.experiments.challenge.measure import measure
from jaxbil.experiments.challenge.task import challenge_labels, make_task
from jaxbil.experiments.findings import Findings
from jaxbil.experiments.images.steps import claim_for_data, class_number, load_examples, mlp_findings, mnist_protocol
from jaxbil.experiments.vision.config import members
from jaxbil.workspace.writer import Workspace


def run(config: ChallengeConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    target_class = class_number(examples, "target", config.target)
    target = examples.train.x[np.argmax(examples.train.y == target_class)]
    train, test = (Split(x, challenge_labels(x, target, config.threshold)) for x, _ in (examples.train, examples.test))
    if train.y.all():
        raise ConfigError(f"With a threshold of {config.threshold}, every image counts as similar. Raise it.")
    task = make_task(config, train)

    claim_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members(config, config.regimes), (train, test))

    table, record = measure(trained, target, test, config.clamp, workspace.progress)
    # Only the reproduction study's code clamps, and its text does not say so. Either reading follows the paper.
    claims = judge(table, mnist_protocol(config, ChallengeConfig(), examples, "clamp"))
    return mlp_findings(trained, examples, table, record, claims)
