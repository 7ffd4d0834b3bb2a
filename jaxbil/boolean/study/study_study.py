"""The Boolean study: sample each net's formula and data, train, measure the codes, and judge the claims."""

import functools
import logging

from jaxbil.boolean.study import study, study_grid, task
from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.boolean.study.measure_record import BooleanRecord
from jaxbil.boolean.study.measure_tables import emergence_table, net_table, untrained_table
from jaxbil.boolean.study.problems import TEST_EXAMPLES
from jaxbil.boolean.study.problems_data import sample_data
from jaxbil.boolean.study.study_shown import shown_nets
from jaxbil.boolean.study.topics.topic_claims import judge
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.steps import Findings, Work

_log = logging.getLogger(__name__)


def run(config: BooleanConfig, workspace: Workspace) -> Findings:
    config = config.resolved()
    members = study_grid.members(config)
    study.check(config, members)
    data = sample_data(config, members, workspace.progress)

    steps.claim(workspace, config, {"data_fingerprint": data.fingerprint})
    _log.info("%d nets", len(members))
    make_task = functools.partial(task.make_task, config)
    trained = steps.train(
        workspace, make_task, members, None, shapes=task.SHAPES, member_data=data.splits, check_data=True
    )

    table = net_table(config, trained, data, workspace.progress)
    emergence = emergence_table(config, trained, data)
    record = BooleanRecord(shown_nets(trained, data, table), emergence)
    return Findings(
        table=table,
        models=[task.stored_model(member["model"]) for member in members],
        record=record.by_stored_name(),
        data_facts={"name": "sampled", "fingerprint": data.fingerprint, "test_examples": TEST_EXAMPLES},
        model_facts={"kind": "boolean"},
        claims=judge(config, table, emergence, untrained_table(config, trained, data)),
        work=Work.of(trained),
    )
