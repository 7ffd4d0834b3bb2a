"""How a sweep grows. The members that were started together are a cohort, and each cohort has its own stage.

A finished cohort is never written again, so its members stay bit for bit.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence

from jaxbil.errors import StorageError
from jaxbil.storage.stage import Stage
from jaxbil.storage.store import NewerFormatError
from jaxbil.sweep.snapshot import Snapshot, from_checkpoint
from jaxbil.sweep.task import Member

_ADDED = "added-"


@dataclasses.dataclass(frozen=True)
class CohortRecord:
    """Where a finished cohort is: the step of its last checkpoint, and its members' places in the sweep."""

    step: int
    places: list[int]


def cohort_stage(stage: Stage, number: int) -> Stage:
    return stage / f"{_ADDED}{number}" if number else stage


def saved_cohorts(stage: Stage, reported_steps: Sequence[int] = ()) -> list[Snapshot]:
    """Each cohort's latest checkpoint, oldest cohort first.

    `reported_steps` are the last steps of the cohorts that finished results rest on. Those are never trained again.
    """
    try:
        cohorts = [
            cohort_stage(stage, number).read(step, from_checkpoint) for number, step in enumerate(reported_steps)
        ]
    except NewerFormatError:
        raise
    except StorageError as error:
        raise StorageError(
            f"The run cannot grow, since its finished weights cannot be read. {error} "
            "To train what is missing again, delete the run's results.json."
        ) from error
    while (snapshot := cohort_stage(stage, len(cohorts)).latest(from_checkpoint)) is not None:
        cohorts.append(snapshot)

    expected = {cohort_stage(stage, number).path.name for number in range(1, len(cohorts))}
    if stranded := [name for name in stage.names() if name.startswith(_ADDED) and name not in expected]:
        raise StorageError(
            f"{cohort_stage(stage, len(cohorts)).path} has no checkpoint, though the later {stranded[0]} has. "
            "Restore it from a copy, or number the later folders without a gap."
        )
    return cohorts


def cohort_places(
    members: Sequence[Member],
    saved: Sequence[Snapshot],
    stage: Stage,
    reported: int,
    if_absent: Callable[[Snapshot], Member],
) -> list[list[int]]:
    """The places in `members` of each saved cohort, and last of the new members, if there are any.

    Finished results rest on the first `reported` cohorts. A saved member takes the settings that it lacks `if_absent`.
    """
    # A sweep may list one member twice, each time with other data.
    unclaimed: dict[frozenset, collections.deque[int]] = collections.defaultdict(collections.deque)
    for place, member in enumerate(members):
        unclaimed[frozenset(member.items())].append(place)

    places: list[list[int]] = []
    for number, cohort in enumerate(saved):
        places.append([])
        defaults = if_absent(cohort)
        for member in ({**defaults, **stored} for stored in cohort.members):
            if not (candidates := unclaimed[frozenset(member.items())]):
                is_pending = number > 0 and (not cohort.finished or 0 < reported <= number)
                raise _dropped(member, stage, cohort_stage(stage, number) if is_pending else None)
            places[-1].append(candidates.popleft())
    new = sorted(itertools.chain.from_iterable(unclaimed.values()))
    return [*places, new] if new else places


def _dropped(member: Member, stage: Stage, pending: Stage | None) -> StorageError:
    remedy = "List them again, choose another folder, or overwrite that run."
    if pending is not None:
        remedy = f"They were added but never finished. List them again, or give them up by deleting {pending.path}."
    return StorageError(f"{stage.path} has other members, which this sweep lacks, such as {member}. {remedy}")
