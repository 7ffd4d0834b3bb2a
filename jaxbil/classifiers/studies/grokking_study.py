"""The grokking study: train on a share of all sums, and follow the weights' structure over training."""

from threadpoolctl import threadpool_limits

from jaxbil import sweep
from jaxbil.classifiers.studies.grokking import measure
from jaxbil.classifiers.studies.grokking_config import GrokkingConfig
from jaxbil.classifiers.studies.grokking_task import addition_task, split_pairs
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.models import CENTRED_LAYER, StoredModel
from jaxbil.study.steps import Findings, Work


def run(config: GrokkingConfig, workspace: Workspace) -> Findings:
    p = config.modulus
    # The Fourier measures hold several sets of p matrices, each 2p by 2p, in float64.
    needed = 256 * p**3 + 32 * p**2 * config.width
    require_memory(needed, f"Measuring modulus {p} at width {config.width}", "Lower modulus or width.")
    data = split_pairs(config)
    sizes = {f"{name}_examples": len(y) for name, (_, y) in data.items()}
    task = addition_task(config, sizes["train_examples"])
    members = sweep.grid(weight_decay=sorted(config.weight_decay), seed=config.seeds)
    data_fingerprint = fingerprint({name: x for name, (x, _) in data.items()})

    steps.claim(workspace, config, {"data_fingerprint": data_fingerprint})
    trained = steps.train(workspace, task, members, data)

    with threadpool_limits(1, "blas"):  # on small matrices, threads mostly wait for one another
        table, record = measure(trained, data["train"], workspace.progress)
    return Findings(
        table=table,
        models=[StoredModel(CENTRED_LAYER)] * len(table),
        record=record,
        data_facts={"name": f"addition modulo {p}", **sizes, "fingerprint": data_fingerprint},
        model_facts={"kind": CENTRED_LAYER},
        work=Work.of(trained),
    )
