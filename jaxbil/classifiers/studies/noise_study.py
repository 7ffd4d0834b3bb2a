"""The noise study: the vision measures at each level of input noise."""

from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.images import claim_for_data, load_examples, mlp_findings, mnist_protocol
from jaxbil.classifiers.studies.images_task import mlp_task
from jaxbil.classifiers.studies.noise_claims import judge
from jaxbil.classifiers.studies.noise_config import NoiseConfig
from jaxbil.classifiers.studies.vision.measure import measure_sweep
from jaxbil.classifiers.studies.vision.study_config import Regime, members
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.steps import Findings


def run(config: NoiseConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    regimes = {
        f"noise {level}": Regime(noise=level, weight_decay=config.weight_decay) for level in sorted(config.noise)
    }
    task = mlp_task(config, examples, noisy=any(config.noise))

    claim_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members(config, regimes), (examples.train, examples.test))

    table, record = measure_sweep(trained, examples, workspace.progress)
    claims = judge(table, mnist_protocol(config, NoiseConfig(), examples))
    return mlp_findings(trained, examples, table, record, claims)
