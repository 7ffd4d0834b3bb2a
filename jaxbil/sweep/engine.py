"""Train every member of a sweep that is not trained yet, saving along the way."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from jaxbil.errors import InputError
from jaxbil.runtime import hosts
from jaxbil.runtime.interrupts import interruptible
from jaxbil.runtime.resources import resolve_budget
from jaxbil.storage.files import remove
from jaxbil.storage.stage import Stage
from jaxbil.storage.workspace import Workspace
from jaxbil.sweep import growth
from jaxbil.sweep.cohort import Cohort
from jaxbil.sweep.feed import Feed
from jaxbil.sweep.snapshot import Snapshot, merged
from jaxbil.sweep.task import Member, Task, check_members

_log = logging.getLogger(__name__)

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} model-epochs, {elapsed} gone, {remaining} left"


@dataclasses.dataclass(frozen=True)
class Trained(Snapshot):
    """A finished sweep. `resumed_from_step` is 0 unless this call took over from a checkpoint."""

    resumed_from_step: int = 0
    resumed_from_seconds: float = 0.0
    compile_seconds: float = 0.0
    devices: int = 1
    cohorts: Sequence[growth.CohortRecord] = dataclasses.field(default=(), repr=False)


def train(
    task: Task | Callable[..., Task],
    members: Sequence[Mapping[str, Any]],
    data: Any,
    *,
    shapes: Sequence[str] = (),
    member_data: Sequence[Any] | None = None,
    folder: Workspace | None = None,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Trained:
    """Train all `members`: dicts with a `seed`, numeric settings and text labels.

    Args:
        task: the Task, or with `shapes` a function that takes those settings by name and returns one.
        data: any pytree of arrays. It is moved to each device once. Or a function `epoch -> pytree`, for data
            that is too large to hold: it is called as each epoch starts, and must keep the same shapes.
        shapes: the settings that change array shapes. Members that agree on them share one program.
        member_data: a pytree for each member. The task's `data` is then `(data, that member's)`.
        folder: from `claim`, to save checkpoints in. The members that it holds are resumed or reused.
        memory_budget: bytes on each device for the data, the members and their steps; by default half of its memory.
    """
    if folder is not None and not (isinstance(folder, Workspace) and folder.open_to_training):
        raise InputError("folder must come from `with sweep.claim(path, config) as folder`, and serves one sweep.")
    trained = train_stage(
        None if folder is None else folder.stages,
        task,
        members,
        data,
        shapes=shapes,
        member_data=member_data,
        check_data=folder is None or "data_fingerprint" not in folder.identity.values,
        check_code=folder is not None,
        memory_budget=memory_budget,
        progress=progress,
    )
    if folder is None:
        return trained
    refuse_diverged_replacement(folder, trained)
    if folder.replaces or trained.step > trained.resumed_from_step:
        hosts.from_lead(lambda: remove(*folder.folder.views()))  # they lack the new members
        folder.publish()
    elif progress:
        _log.warning(
            "%s is finished, so nothing was trained. To train again, pass overwrite=True to claim.", folder.path
        )
    return trained


def refuse_diverged_replacement(workspace: Workspace, trained: Trained) -> None:
    """A sweep in which every member diverged may be stored, but not in another run's place."""
    if workspace.replaces and all(map(trained.diverged, range(len(trained.members)))):
        workspace.drop_replacement()
        raise InputError("Every model diverged, so the run that was to be replaced stays. Lower the learning rate.")


@interruptible()
def train_stage(
    stage: Stage | None,
    task: Task | Callable[..., Task],
    members: Sequence[Mapping[str, Any]],
    data: Any,
    *,
    shapes: Sequence[str] = (),
    member_data: Sequence[Any] | None = None,
    reported_steps: Sequence[int] = (),
    if_absent: Callable[[Snapshot], Member] = lambda saved: {},
    check_data: bool,
    check_code: bool = False,
    memory_budget: float | None,
    progress: bool,
) -> Trained:
    """`train`, as any stage of a run.

    Turn `check_data` off for data computed from fingerprinted files, which may round otherwise on other hardware.
    Turn `check_code` on for a user's task, which no config describes.
    `reported_steps` are the last steps of the cohorts on which the run's finished results rest.
    `if_absent` tells from a saved cohort what each setting was, if its members were stored before that existed.
    """
    if isinstance(task, Task) == bool(shapes):
        raise InputError("Pass a Task and no shapes, or shapes and a function that makes a Task from those settings.")
    if member_data is not None and len(member_data) != len(members):
        raise InputError(f"member_data needs an entry for each of the {len(members)} members; got {len(member_data)}.")
    make_task = (lambda: task) if isinstance(task, Task) else task
    wanted = check_members(members, shapes)
    hosts.require_same(wanted, "members, data or batches")
    budget = hosts.from_lead(lambda: resolve_budget(memory_budget))

    started = time.perf_counter()
    saved: list[Snapshot] = []
    places = [list(range(len(wanted)))]
    if stage is not None:
        saved = hosts.from_lead(lambda: growth.saved_cohorts(stage, reported_steps))
        places = growth.cohort_places(wanted, saved, stage, len(reported_steps), if_absent)
    feed = Feed(data)
    cohorts = [
        Cohort(
            make_task,
            shapes,
            [wanted[index] for index in indices],
            feed,
            None if member_data is None else [member_data[index] for index in indices],
            None if stage is None else growth.cohort_stage(stage, number),
            check_code,
        )
        for number, indices in enumerate(places)
    ]
    for cohort in cohorts:
        cohort.check_hosts_agree(check_data)
        cohort.check_rows()
    for cohort, snapshot in zip(cohorts, saved, strict=False):  # the last cohort may be new
        cohort.resume(snapshot, check_data)
    resumed_from_step = sum(cohort.step for cohort in cohorts)
    resumed_from_seconds = sum(cohort.seconds for cohort in cohorts)
    if stage is not None:
        _log_reuse(stage, saved, len(wanted))
    del saved  # the groups hold the unfinished members' arrays now

    waiting = [group for cohort in cohorts for group in cohort.groups if group.epochs_left]
    for group in waiting:
        group.compile(budget)
    compile_seconds = time.perf_counter() - started
    if stage is not None:
        stage.begin()
    _train_cohorts([cohort for cohort in cohorts if any(group.epochs_left for group in cohort.groups)], progress)

    trained = Trained(
        **vars(merged([cohort.snapshot() for cohort in cohorts], places)),
        resumed_from_step=resumed_from_step,
        resumed_from_seconds=resumed_from_seconds,
        compile_seconds=compile_seconds,
        devices=max((len(group.devices) for group in waiting), default=1),
        cohorts=[growth.CohortRecord(cohort.step, indices) for cohort, indices in zip(cohorts, places, strict=True)],
    )
    for index, member in enumerate(trained.members):
        if trained.diverged(index):
            _log.warning("Diverged: %s. Try a lower learning rate.", member)
    return trained


def _train_cohorts(cohorts: Sequence[Cohort], progress: bool) -> None:
    groups = [group for cohort in cohorts for group in cohort.groups]
    total = sum(len(group.seeds) * group.task.epochs for group in groups)
    done = sum(len(group.seeds) * group.epochs_done for group in groups)
    hidden = not (cohorts and progress and hosts.is_lead())
    with tqdm(desc="Training", total=total, initial=done, bar_format=_BAR, smoothing=0, disable=hidden) as bar:
        for cohort in cohorts:
            cohort.train(bar.update)


def _log_reuse(stage: Stage, saved: Sequence[Snapshot], members: int) -> None:
    if finished := sum(len(snapshot.members) for snapshot in saved if snapshot.finished):
        _log.info("%d of the %d members are trained already, and stay as they are.", finished, members)
    if not all(snapshot.finished for snapshot in saved):
        _log.info("Resuming %s from step %d.", stage.path, sum(snapshot.step for snapshot in saved))
