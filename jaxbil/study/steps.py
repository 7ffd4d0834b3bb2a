"""The steps that a study's `run` is made of: `lock_folder`, `train` a sweep in it, and return `Findings`."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import pandas as pd

from jaxbil import sweep
from jaxbil.errors import ConfigError, StorageError
from jaxbil.runtime import hosts
from jaxbil.storage.identity import Identity, as_json
from jaxbil.storage.workspace import Check, Workspace
from jaxbil.study import migration
from jaxbil.study.claims import Claim
from jaxbil.study.config import Settings
from jaxbil.study.models import StoredModel
from jaxbil.study.registry import study_of
from jaxbil.study.runs import finished_runs, load_runs
from jaxbil.sweep.engine import Trained, refuse_diverged_replacement, train_stage
from jaxbil.sweep.growth import CohortRecord
from jaxbil.sweep.snapshot import Snapshot
from jaxbil.sweep.task import Member

_MOST_SHAPES = 1000  # each takes seconds to compile


class NothingToDo(Exception):
    """Ends a study early, as no failure: its results are stored already, or they are another host's to compute."""


def lock_folder(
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
    if workspace.begun and study_of(config) in migration.WITHOUT_STAGES:
        hosts.from_lead(lambda: _migrate(workspace))


def _migrate(workspace: Workspace) -> None:
    with contextlib.suppress(StorageError):  # the stored run is unfinished or damaged, and is computed again
        runs = load_runs(workspace.path)
        if runs.results["format_version"] == 1 and runs.tables:
            migration.save_as_stages(runs.results, runs.analysis, workspace.stages)


def checked_shapes(members: Sequence[Member], keys: Sequence[str], noun: str = "models") -> set[tuple[Any, ...]]:
    """The members' distinct values of the `keys` that change shapes. Refuses more than a run can compile."""
    shapes = {tuple(member[key] for key in keys) for member in members}
    if len(shapes) > _MOST_SHAPES:
        raise ConfigError(
            f"These {noun} have {len(shapes):,} combinations of {', '.join(keys)}, and a run has at most "
            f"{_MOST_SHAPES:,}, since each is compiled on its own. Give fewer values, or split them over several runs."
        )
    return shapes


def train(
    workspace: Workspace,
    task: sweep.Task | Callable[..., sweep.Task],
    members: Sequence[Member],
    data: Any,
    *,
    shapes: Sequence[str] = (),
    member_data: Sequence[Any] | None = None,
    if_absent: Callable[[Snapshot], Member] = lambda saved: {},
    check_data: bool = False,
    stay_together: bool = False,
) -> sweep.Trained:
    """Train the members that the workspace lacks, on all hosts. The study then goes on on the lead host alone.

    With `stay_together`, all hosts go on until the study calls `go_on_alone`.
    Set `check_data` if the run's fingerprints do not settle the data. It must then be the same on any hardware.
    `if_absent` tells from a saved cohort what each setting was, if its members were stored before that existed.
    """
    checked_shapes(members, shapes)
    trained = train_stage(
        workspace.stages,
        task,
        members,
        data,
        shapes=shapes,
        member_data=member_data,
        reported_steps=hosts.from_lead(lambda: _reported_steps(workspace)),
        if_absent=if_absent,
        check_data=check_data,
        memory_budget=workspace.memory_budget,
        progress=workspace.progress,
    )
    refuse_diverged_replacement(workspace, trained)
    if not stay_together:
        go_on_alone(workspace)
    return trained


def _reported_steps(workspace: Workspace) -> list[int]:
    """The last step of each cohort in the finished run that this one extends, if there is one."""
    earlier = finished_runs(workspace.path) if workspace.begun else None
    return [] if earlier is None else [cohort["step"] for cohort in earlier.results["cohorts"]]


def go_on_alone(workspace: Workspace) -> int:
    """End the study on every host but the lead, which alone measures and writes. Returns the devices of all."""
    devices = len(hosts.visible())
    if not hosts.is_lead():
        raise NothingToDo
    workspace.leave_other_hosts()
    return devices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """How much was computed. `steps` are optimiser steps, or the units of whichever stage resumes."""

    steps: int = 0
    resumed_from_step: int = 0
    devices: int = 1
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    earlier_seconds: float = 0.0  # of training, by the processes that this one took over from
    cohorts: Sequence[CohortRecord] = ()
    machine: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # if an earlier process did all the training
    products: Sequence[str] = ("float32",)  # the types in which the models' matrices were really multiplied

    @classmethod
    def of(cls, trained: Trained) -> Self:
        return cls(
            steps=trained.step,
            resumed_from_step=trained.resumed_from_step,
            devices=trained.devices,
            train_seconds=trained.seconds,
            compile_seconds=trained.compile_seconds,
            earlier_seconds=trained.resumed_from_seconds,
            cohorts=trained.cohorts,
            products=trained.machine["products"],
            machine=trained.machine if trained.resumed_from_step == trained.step else {},
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Findings:
    """The numbers of a run.

    Attributes:
        table: a row per model, in the order of the sweep's members.
        models: for each row, its kind of model and where the weights are.
        record: the typed result behind the figures, which `runs.record` gives back to the page.
        data_facts, model_facts: JSON about the data and about the models, for the page.
    """

    table: pd.DataFrame
    models: Sequence[StoredModel]
    record: Any
    data_facts: dict[str, Any]
    model_facts: dict[str, Any]
    claims: Sequence[Claim] = ()
    work: Work = dataclasses.field(default_factory=Work)
