"""A topic's checks as claims, judged on the nets at the paper's values whose seeds finished."""

import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.boolean.config import BooleanConfig
from jaxbil.experiments.boolean.topics import TOPICS
from jaxbil.experiments.boolean.topics.parts import Check
from jaxbil.experiments.protocol import Protocol, finished_seeds


def judge(config: BooleanConfig, table: pd.DataFrame, emergence: pd.DataFrame | None) -> list[Claim]:
    """Each row of `emergence` has the index of its net in `table`."""
    if config.formula is not None:
        return []
    topic = TOPICS[config.topic]
    paper = BooleanConfig(**topic.protocol)
    ignored = ["topic"]
    if not set(paper.embedding) <= set(config.embedding):
        ignored.append("embedding")  # the paper trains with and without one
    protocol = Protocol(config, paper, ignored)
    return [_claim(check, protocol, protocol.select(table), emergence) for check in topic.checks]


def _claim(check: Check, protocol: Protocol, table: pd.DataFrame, emergence: pd.DataFrame | None) -> Claim:
    nets = finished_seeds(table.query(check.nets) if check.nets else table)
    if not check.during_training:
        values = _values(check, nets)
    elif emergence is not None:
        values = _values(check, emergence[emergence.index.isin(nets.index)])
    else:
        values = []
    return protocol.claim(
        nets,
        values=values,
        pooled=check.pooled,
        label=check.label,
        statement=check.statement,
        measure=check.measure,
        published=check.published,
        above=check.above,
        below=check.below,
    )


def _values(check: Check, rows: pd.DataFrame) -> list[float]:
    try:
        rows = rows.query(check.where) if check.where else rows
        values = rows.eval(check.value).astype(float)
    except (KeyError, pd.errors.UndefinedVariableError):  # this grid did not measure it
        return []
    return [values.mean()] if check.pooled else values.tolist()
