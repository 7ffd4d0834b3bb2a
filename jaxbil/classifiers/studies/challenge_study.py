"""The challenge study: label images by their likeness to one target, train, and look for it in the weights."""

import numpy as np

from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.challenge import measure
from jaxbil.classifiers.studies.challenge_claims import judge
from jaxbil.classifiers.studies.challenge_config import ChallengeConfig
from jaxbil.classifiers.studies.challenge_task import challenge_labels, make_task
from jaxbil.classifiers.studies.images import claim_for_data, class_number, load_examples, mlp_findings, mnist_protocol
from jaxbil.classifiers.studies.vision.study_config import members
from jaxbil.errors import ConfigError
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.steps import Findings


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
