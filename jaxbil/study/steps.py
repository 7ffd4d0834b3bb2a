"""The steps that most studies share: claiming the workspace, and training a sweep in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxbil import sweep
from jaxbil.errors import ConfigError
from jaxbil.runtime import hosts
from jaxbil.storage.identity import Identity, as_json
from jaxbil.storage.workspace import Check, Workspace
from jaxbil.study.config import Settings
from jaxbil.study.registry import study_of
from jaxbil.study.runs_loading import finished_runs
from jaxbil.sweep.engine import refuse_diverged_replacement, train_stage
from jaxbil.sweep.task import Member

MOST_SHAPES = 1000  # each takes seconds to compile


class NothingToDo(Exception):
    """Ends a study early, as no failure: its results are stored already, or they are another host's to compute."""


def claim(
    workspace: Workspace,
    config: Settings,
    fingerprints: Mapping[str, Any],
    outputs: Sequence[str] = (),
    if_absent: Mapping[str, Any] | None = None,
    check: Check | None = None,
) -> None:
    """Lock the folder for this run, or end the study if the folder has its results. Make every check before this.

    `fingerprints` identify the files that the config only names, under keys such as "data_fingerprint".
    `outputs` are the names of the files or folders that this study writes beyond the usual ones.
    `if_absent` has what is known of a stored run whose config lacks some of the `fingerprints`.
    """
    values = {"experiment": study_of(config), **config.model_dump(), **fingerprints}
    if outputs:  # part of the config since format 1
        values["outputs"] = outputs
    defaults = as_json({**config.values_if_absent(), **(if_absent or {})})
    identity = Identity(as_json(values), config.GROWING, config.FREE, defaults, config.uncompared_keys())
    workspace.claim(identity, outputs=outputs, check=check)
    if workspace.finished:
        raise NothingToDo


def train(
    workspace: Workspace,
    task: sweep.Task | Callable[..., sweep.Task],
    members: Sequence[Member],
    data: Any,
    *,
    shapes: Sequence[str] = (),
    member_data: Sequence[Any] | None = None,
    check_data: bool = False,
    stay_together: bool = False,
) -> sweep.Trained:
    """Train the members that the workspace lacks, on all hosts. The study then goes on on the lead host alone.

    With `stay_together`, all hosts go on until the study calls `go_on_alone`.
    Set `check_data` if the run's fingerprints do not settle the data. It must then be the same on any hardware.
    """
    if (programs := len({tuple(member[key] for key in shapes) for member in members})) > MOST_SHAPES:
        raise ConfigError(
            f"These models have {programs:,} combinations of {', '.join(shapes)}, and a run has at most "
            f"{MOST_SHAPES:,}, since each is compiled on its own. Give fewer values, or split them over several runs."
        )
    trained = train_stage(
        workspace.stages,
        task,
        members,
        data,
        shapes=shapes,
        member_data=member_data,
        reported_steps=hosts.from_lead(lambda: _reported_steps(workspace)),
        check_data=check_data,
        memory_budget=workspace.memory_budget,
        progress=workspace.progress,
    )
    refuse_diverged_replacement(workspace, trained)
    if not stay_together:
        go_on_alone(workspace)
    return trained


def go_on_alone(workspace: Workspace) -> None:
    """End the study on every host but the lead, which alone measures and writes."""
    if not hosts.is_lead():
        raise NothingToDo
    workspace.leave_other_hosts()


def _reported_steps(workspace: Workspace) -> list[int]:
    """The last step of each cohort in the finished run that this one extends, if there is one."""
    earlier = finished_runs(workspace.path) if workspace.begun else None
    return [] if earlier is None else [cohort["step"] for cohort in earlier.results["cohorts"]]
