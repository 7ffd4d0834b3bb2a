"""How a sweep grows. The members that were started together are a cohort, and each cohort has its own stage.

A finished cohort is never written again, so its members stay bit for bit.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from jaxbil.errors import StorageError
from jaxbil.sweep.snapshot import Snapshot, from_checkpoint
from jaxbil.sweep.task import Member
from jaxbil.workspace.stage import Stage


@dataclasses.dataclass(frozen=True)
class CohortRecord:
    """Where a finished cohort is: the step of its last checkpoint, and its members' places in the sweep."""

    step: int
    places: list[int]


def cohort_stage(stage: Stage, number: int) -> Stage:
    return stage / f"added-{number}" if number else stage


def saved_cohorts(stage: Stage) -> list[Snapshot]:
    """Each cohort's latest checkpoint, oldest cohort first."""
    cohorts: list[Snapshot] = []
    while (snapshot := cohort_stage(stage, len(cohorts)).latest(from_checkpoint)) is not None:
        cohorts.append(snapshot)
    return cohorts


def cohort_places(members: Sequence[Member], saved: Sequence[Snapshot], stage: Stage | None) -> list[list[int]]:
    """The places in `members` of each saved cohort, and last of the new members, if there are any."""
    # A sweep may list one member twice, each time with other data.
    unclaimed: dict[frozenset, collections.deque[int]] = collections.defaultdict(collections.deque)
    for place, member in enumerate(members):
        unclaimed[frozenset(member.items())].append(place)

    places: list[list[int]] = []
    for number, cohort in enumerate(saved):
        places.append([])
        for member in cohort.members:
            if not (candidates := unclaimed[frozenset(member.items())]):
                assert stage is not None
                raise _dropped(member, cohort, stage, number)
            places[-1].append(candidates.popleft())
    new = sorted(itertools.chain.from_iterable(unclaimed.values()))
    return [*places, new] if new else places


def _dropped(member: Member, cohort: Snapshot, stage: Stage, number: int) -> StorageError:
    remedy = "List them again, choose another folder, or overwrite that run."
    if number and not cohort.finished:
        path = cohort_stage(stage, number).path
        remedy = f"List them again, or give up their unfinished training by deleting {path}."
    return StorageError(f"{stage.path} has other members, which this sweep lacks, such as {member}. {remedy}")
