"""The vision study: train each regime and seed, decompose every model, and judge the claims."""

from jaxbil.data.catalog import describe
from jaxbil.data.loading import Data
from jaxbil.experiments import steps
from jaxbil.experiments.findings import Findings
from jaxbil.experiments.images.steps import load_examples, mlp_findings
from jaxbil.experiments.images.task import mlp_task
from jaxbil.experiments.vision.claims import judge
from jaxbil.experiments.vision.config import VisionConfig, members
from jaxbil.experiments.vision.measure import measure_sweep
from jaxbil.workspace.writer import Workspace


def run(config: VisionConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data, allow_table=True)
    noisy = any(regime.noise for regime in config.regimes.values())
    # Standardised features need biases: without them a model could not tell x from -x.
    task = mlp_task(config, examples, noisy=noisy, bias=bool(examples.features))

    steps.claim(workspace, config, {"data_fingerprint": examples.fingerprint})
    trained = steps.train(workspace, task, members(config, config.regimes), (examples.train, examples.test))

    table, record = measure_sweep(trained, examples, workspace.progress)
    claims = judge(table, config, describe(examples)["recognised_as"])
    return mlp_findings(trained, examples, table, record, claims)
