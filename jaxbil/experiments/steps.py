"""The steps that most studies share: claiming the workspace, and training a sweep in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxbil import devices, sweep
from jaxbil.errors import StorageError
from jaxbil.experiments.config import Settings
from jaxbil.experiments.studies import study_of
from jaxbil.sweep.task import Member
from jaxbil.workspace.identity import Identity, as_json
from jaxbil.workspace.writer import Workspace


class NothingToDo(Exception):
    """Ends a study early, as no failure: its results are stored already, or they are another host's to compute."""


def claim(
    workspace: Workspace, config: Settings, fingerprints: Mapping[str, str | None], outputs: Sequence[str] = ()
) -> None:
    """Lock the folder for this run, or end the study if the folder has its results. Make every check before this.

    `fingerprints` identify the files that the config only names, under keys such as "data_fingerprint".
    `outputs` are the names of the files or folders that this study writes beyond the usual ones.
    """
    values = {"experiment": study_of(config), **config.model_dump(), **fingerprints}
    if outputs:
        values["outputs"] = outputs
    workspace.claim(Identity(as_json(values), config.GROWING, config.FREE, as_json(config.values_if_absent())))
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
) -> sweep.Trained:
    """Train the members that the workspace lacks, on all hosts. The study then goes on on the first host alone."""
    devices.from_lead(lambda: _require_finished_weights(workspace))
    trained = sweep.train(
        task,
        members,
        data,
        shapes=shapes,
        member_data=member_data,
        folder=workspace,
        memory_budget=workspace.memory_budget,
        progress=workspace.progress,
    )
    go_on_alone(workspace)
    return trained


def go_on_alone(workspace: Workspace) -> None:
    """End the study on every host but the first, which alone measures and writes."""
    if not devices.is_lead():
        raise NothingToDo
    workspace.leave_other_hosts()


def _require_finished_weights(workspace: Workspace) -> None:
    if workspace.begun and workspace.folder.results.exists() and not workspace.stages.steps():
        raise StorageError(
            f"{workspace.path} cannot grow, since the weights in {workspace.folder.checkpoints} are gone. "
            "Restore them, choose another folder with --out, or train everything again with --overwrite."
        )
