"""The results of a custom sweep: one of the user's own task. They follow from its checkpoints, so no file has them."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Container
from typing import Any

from jaxbil.storage.folder import RunFolder
from jaxbil.storage.store import FORMAT_VERSION
from jaxbil.study.models import PLAIN_WEIGHTS, StoredModel
from jaxbil.sweep.growth import CohortRecord, saved_cohorts
from jaxbil.sweep.snapshot import Snapshot, merged

_log = logging.getLogger(__name__)

CUSTOM_SWEEP = "own_sweep"  # what its results have in place of a study's name


def finished_members(folder: RunFolder) -> tuple[Snapshot, list[CohortRecord]] | None:
    """The cohorts that have finished, as one sweep, in the order in which they were trained."""
    saved = saved_cohorts(folder.stages)
    finished = list(itertools.takewhile(lambda cohort: cohort.finished, saved))
    if not finished:
        return None
    if waiting := sum(len(cohort.members) for cohort in saved[len(finished) :]):
        _log.warning("%d members that were added to %s have not finished, and are left out.", waiting, folder.path)
    places = itertools.count()
    cohorts = [CohortRecord(cohort.step, [next(places) for _ in cohort.members]) for cohort in finished]
    return merged(finished, [cohort.places for cohort in cohorts]), cohorts


def results_of(sweep: Snapshot, cohorts: list[CohortRecord]) -> dict[str, Any]:
    rows = [_row(sweep, index) for index in range(len(sweep.members))]
    return {
        "format_version": FORMAT_VERSION,
        "experiment": CUSTOM_SWEEP,
        **sweep.machine,
        "steps": sweep.step,
        "train_seconds": round(sweep.seconds, 2),
        "data": {},
        "model": {"kind": PLAIN_WEIGHTS},
        "claims": [],
        "runs": rows,
        "cohorts": [dataclasses.asdict(cohort) for cohort in cohorts],
        "models": [dataclasses.asdict(StoredModel(PLAIN_WEIGHTS)) for _ in rows],
    }


def last_metrics(sweep: Snapshot, index: int) -> dict[str, float]:
    """That member's training loss and metrics after its last epoch."""
    history = sweep.history(index)
    last_epoch = sweep.epochs(index) - 1
    return {name: float(history[name][last_epoch]) for name in dict.fromkeys(["loss", *history])}


def free_name(name: str, taken: Container[str]) -> str:
    """A column for a result, since one of the user's settings may have its name."""
    while name in taken:
        name = f"final_{name}"
    return name


def _row(sweep: Snapshot, index: int) -> dict[str, Any]:
    """The member's settings, then its results. A diverged member's metrics are empty."""
    diverged = sweep.diverged(index)
    row = dict(sweep.members[index])
    for name, value in last_metrics(sweep, index).items():
        row[free_name(name, row)] = value if math.isfinite(value) and not diverged else None
    row[free_name("epochs", row)] = sweep.epochs(index)
    row[free_name("diverged", row)] = diverged
    return row
