"""A topic's checks as claims, judged on the nets at the paper's values whose seeds finished."""

import dataclasses

import pandas as pd

from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.boolean.study.topics import TOPICS
from jaxbil.boolean.study.topics.topic import Check
from jaxbil.study.claims import Claim, Protocol, finished_seeds

_NOT_MEASURED = (KeyError, pd.errors.UndefinedVariableError)


def judge(
    config: BooleanConfig, table: pd.DataFrame, emergence: pd.DataFrame | None, untrained: pd.DataFrame | None = None
) -> list[Claim]:
    """Each row of `emergence` and of `untrained` has the index of its net in `table`."""
    if config.formula is not None:
        return []
    paper = BooleanConfig.of_topic(config.topic)
    # The paper trains with and without an embedding.
    ignored = [] if set(paper.embedding) <= set(config.embedding) else ["embedding"]
    protocol = Protocol(config, paper, ignored)
    checks = TOPICS[config.topic].checks
    return [_claim(check, protocol, protocol.select(table), emergence, untrained) for check in checks]


def _claim(
    check: Check,
    protocol: Protocol,
    table: pd.DataFrame,
    emergence: pd.DataFrame | None,
    untrained: pd.DataFrame | None,
) -> Claim:
    rows = _rows(check, table, emergence)
    control = check.control
    replaced = {key: getattr(control, key) or getattr(check, key) for key in ("nets", "where", "value")}
    control_check = dataclasses.replace(check, **replaced)
    if control.untrained:
        control_values = None if untrained is None else _values(control_check, untrained.loc[rows.index])
    else:
        control_values = _values(control_check, _rows(control_check, table, emergence))
    return protocol.claim(
        _nets(check, table),
        values=_values(check, rows),
        control=control.about,
        control_values=control_values,
        pooled=check.pooled,
        label=check.label,
        statement=check.statement,
        measure=check.measure,
        published=check.published,
        above=check.above,
        below=check.below,
    )


def _nets(check: Check, table: pd.DataFrame) -> pd.DataFrame:
    return finished_seeds(table.query(check.nets) if check.nets else table)


def _rows(check: Check, table: pd.DataFrame, emergence: pd.DataFrame | None) -> pd.DataFrame:
    """Those that the check is about; none if this grid did not measure what picks them."""
    rows = _nets(check, table)
    if check.during_training:
        rows = rows[:0] if emergence is None else emergence[emergence.index.isin(rows.index)]
    try:
        return rows.query(check.where) if check.where else rows
    except _NOT_MEASURED:
        return rows[:0]


def _values(check: Check, rows: pd.DataFrame) -> list[float]:
    try:
        values = rows.eval(check.value).astype(float)
    except _NOT_MEASURED:
        return []
    return [values.mean()] if check.pooled else values.tolist()
