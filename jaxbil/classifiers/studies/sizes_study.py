"""The size study: train each width and seed, then compare eigenvectors across seeds and truncate."""

from jaxbil import sweep
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.images import claim_for_data, load_examples, mlp_findings, mnist_protocol
from jaxbil.classifiers.studies.images_config import ImageSettings
from jaxbil.classifiers.studies.images_task import mlp_task
from jaxbil.classifiers.studies.sizes_claims import judge
from jaxbil.classifiers.studies.sizes_config import SizeConfig
from jaxbil.classifiers.studies.sizes_measure import measure
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.steps import Findings


def run(config: SizeConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data)
    members = sweep.grid(
        width=sorted(config.width),
        seed=config.seeds,
        noise=[config.noise],
        weight_decay=[config.weight_decay],
        learning_rate=[config.learning_rate],
    )
    shared = config.model_dump(include=set(ImageSettings.model_fields) - {"width"})
    tasks = {
        width: mlp_task(ImageSettings(**shared, width=width), examples, noisy=config.noise > 0)
        for width in config.width
    }

    claim_for_data(workspace, config, examples)
    splits = (examples.train, examples.test)
    trained = steps.train(workspace, lambda width: tasks[width], members, splits, shapes=["width"])

    table, record = measure(trained, examples.test, workspace.progress)
    claims = judge(table, record.similarity, mnist_protocol(config, SizeConfig(), examples))
    return mlp_findings(trained, examples, table, record, claims)
