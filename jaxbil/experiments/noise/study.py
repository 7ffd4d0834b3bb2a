"""The noise study: the vision measures at each level of input noise."""

from jaxbil.data.loading import Data
from jaxbil.experiments import steps
from jaxbil.experiments.findings import Findings
from jaxbil.experiments.images.steps import claim_for_data, load_examples, mlp_findings, mnist_protocol
from jaxbil.experiments.images.task import mlp_task
from jaxbil.experiments.noise.claims import judge
from jaxbil.experiments.noise.config import NoiseConfig
from jaxbil.experiments.vision.config import Regime, members
from jaxbil.experiments.vision.measure import measure_sweep
from jaxbil.workspace.writer import Workspace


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
