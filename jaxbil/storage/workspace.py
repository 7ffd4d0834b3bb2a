"""The right to write one run folder, from the claim to the finished results."""

import contextlib
import io
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxbil.errors import StorageError
from jaxbil.runtime import hosts
from jaxbil.storage.files import json_bytes, remove, write_atomically, write_together
from jaxbil.storage.folder import RunFolder, StoredConfig, without_header
from jaxbil.storage.identity import Identity, as_json
from jaxbil.storage.stage import Stage
from jaxbil.storage.store import FORMAT_VERSION

_log = logging.getLogger(__name__)

# May refuse to go on with a stored run. It gets that run's folder, and whether its config allows going on.
Check = Callable[[RunFolder, bool], None]


class Workspace:
    """A run folder while one run writes it. Use it as a context manager, and `claim` it before anything else.

    A run that replaces another is written in a subfolder, and takes the other's place only in `publish`.

    Attributes:
        folder: where the run is written: the run folder, or that subfolder.
        memory_budget, progress: the caller's options for the stages, which change no result.
        finished: whether the folder held this very run's results when it was claimed.
        begun: false while `folder` is empty of this run.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        memory_budget: float | None = None,
        progress: bool = True,
    ) -> None:
        self.folder = self._home = RunFolder(path)
        self.path = self.folder.path
        self.memory_budget = memory_budget
        self.progress = progress
        self.finished = False
        self.begun = False
        self.open_to_training = False
        self._overwrite = overwrite
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if hosts.several_hosts():
            # Hosts may have separate disks, and other numbers after a restart.
            hosts.choose_lead(self.folder.progress())
        return self

    def __exit__(self, *failure: Any) -> None:
        self.open_to_training = False
        self._exits.close()

    @property
    def stages(self) -> Stage:
        """Training saves here, and every other stage under its name, as in `workspace.stages / "tally"`."""
        return Stage(self.folder.checkpoints, self)

    @property
    def replaces(self) -> bool:
        return self.folder is not self._home

    def stored_values(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """The config of the run that one of these settings would go on with, if any. It is read without the lock."""

        def read() -> dict[str, Any] | None:
            draft, home = (
                f.read_config().values if f.holds_run else None for f in (self._home.replacement, self._home)
            )
            return draft if draft is not None and draft | as_json(settings) == draft else home

        return None if self._overwrite else hosts.from_lead(read)

    def claim(
        self, identity: Identity, *, custom_sweep: bool = False, outputs: Sequence[str] = (), check: Check | None = None
    ) -> None:
        """Lock the folder, which must be new, or hold this run or one that this one extends. Nothing changes yet."""
        self.identity = identity
        self._check = check
        self._config = StoredConfig(identity.values, custom_sweep, outputs)
        settings = {key: value for key, value in identity.values.items() if key not in identity.paths}
        hosts.require_same(settings, "settings or data")
        replaces, self.begun, self.finished = hosts.from_lead(self._lock_and_compare)
        if replaces:
            self.folder = self._home.replacement
            if not custom_sweep:  # whose caller may write files of their own under this path
                self.path = self.folder.path
        self.open_to_training = True

    def begin(self) -> None:
        """Make `folder` this run's. Its first stage calls this, so that a run that is refused leaves no trace."""
        self.open_to_training = False  # a second sweep would take this one's checkpoints for its own
        if not self.begun:
            hosts.from_lead(self._clear_and_start)
            self.begun = True

    def leave_other_hosts(self) -> None:
        """Work on this host's devices alone until the workspace is closed."""
        self._exits.enter_context(hosts.alone())

    def finish(self, results: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        """Store the numbers. Until now, a run that was growing has kept its earlier config and results."""
        self.begin()
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **arrays)
        folder = self.folder
        files = {
            folder.analysis: archive.getvalue(),
            folder.config: self._config.encoded(),
            folder.results: json_bytes({"format_version": FORMAT_VERSION, **results}),
        }
        if folder.report.exists():  # from which alone the figures of format 1 are known
            folder.list_views(folder.views())
        if folder.results.exists() and self.identity.asks_otherwise(folder.read_config().values):
            _log.info("The earlier command's page, tables and numbers are kept in %s.", folder.keep_results())
        # So that no page, table or figure shows numbers other than the stored ones.
        write_together(files, outdated=folder.showing_numbers())

    def publish(self) -> None:
        """End a run that has new results. If it replaces another, that one goes now, and no sooner."""
        if self.replaces:
            hosts.from_lead(self._home.adopt_replacement)
            self.folder = self._home
            self.path = self._home.path
            _log.info("The new run has replaced the earlier one in %s.", self.path)
        else:
            self.drop_replacement()  # nobody has asked to replace these results

    def drop_replacement(self) -> None:
        def drop() -> None:
            if (draft := self._home.replacement.path).exists():
                _log.info("Giving up the replacement in %s.", draft)
                remove(draft)

        hosts.from_lead(drop)

    def _lock_and_compare(self) -> tuple[bool, bool, bool]:
        """Whether this run replaces the folder's, whether there is a run to go on with, and whether it is finished."""
        self._refuse_other_files()  # before the lock, which would leave a trace
        self._exits.enter_context(self.folder.locked())
        if not self.folder.holds_run:
            return False, False, False
        stored = self.folder.read_config()
        draft = self.folder.replacement
        resumes = not self._overwrite and draft.holds_run and self.identity.equals(draft.read_config().values)
        if self._config.custom_sweep:  # only its checkpoint tells which members and task it is of
            resumes = resumes and bool(draft.stages.steps())
        if self._overwrite or resumes:
            self._refuse_to_delete_inputs(stored)
            if resumes:
                _log.warning("Going on with %s. To keep the run it replaces, stop and delete that folder.", draft.path)
            return True, resumes, resumes and draft.results.exists()
        studies = [values.get("experiment") for values in (stored.values, self.identity.values)]
        if all(studies) and studies[0] != studies[1] and not (stored.custom_sweep or self._config.custom_sweep):
            raise StorageError(
                f"{self.path} holds a run with another config: it is a {studies[0]} run, and this is a {studies[1]} "
                "run. Choose another folder with --out, or replace that run with --overwrite."
            )
        conflicts = self.identity.conflicts(stored.values)
        if self._check is not None:
            self._check(self.folder, not conflicts)
        if conflicts:
            growth = (
                f" You may only add to these keys: {', '.join(self.identity.growing)}." if self.identity.growing else ""
            )
            raise StorageError(
                f"{self.path} holds a run with another config ({'; '.join(conflicts)}).{growth} "
                "Choose another folder with --out, or replace that run with --overwrite."
            )
        return False, True, self.folder.results.exists() and self.identity.equals(stored.values)

    def _refuse_other_files(self) -> None:
        folder = self.folder
        in_the_way = [path for path in folder.reserved_paths(self._config) if path.exists()]
        if folder.holds_run:
            about = "holds"
            stored = folder.read_config()
            if stored.custom_sweep and not self._config.custom_sweep:
                its_paths = [*folder.written_paths(stored), folder.figures]
            else:
                its_paths = folder.reserved_paths(stored)
            in_the_way = [path for path in in_the_way if path not in its_paths]
        else:
            about = "is not a jaxbil run, yet it holds"
            # A sweep of format 1 that was stopped before its first checkpoint left only this config.
            if folder.config.exists() and not self.identity.equals(folder.read_config().values):
                in_the_way.insert(0, folder.config)
        if in_the_way:
            names = ", ".join(path.name for path in in_the_way)
            raise StorageError(
                f"{self.path} {about} {names}, which a run would replace. Choose another folder with --out."
            )

    def _refuse_to_delete_inputs(self, stored: StoredConfig) -> None:
        doomed = [path.resolve() for path in (*self.folder.written_paths(stored), self.folder.replacement.path)]
        for name in self.identity.paths.values():
            if isinstance(name, str) and any(map(Path(name).expanduser().resolve().is_relative_to, doomed)):
                raise StorageError(
                    f"Replacing the run in {self.path} would delete {name}. Choose another folder with --out."
                )

    def _clear_and_start(self) -> None:
        if self.replaces:
            self.drop_replacement()
        write_atomically(self.folder.config, self._config.encoded())


@contextlib.contextmanager
def claim(path: str | os.PathLike[str], config: Mapping[str, Any], *, overwrite: bool = False) -> Iterator[Workspace]:
    """Lock a folder for the sweep that `config` identifies: a new one, or one that this sweep began.

    With `overwrite`, whichever run is there is replaced once `sweep.train` has finished.
    """
    identity = Identity(without_header(as_json(config)))
    with Workspace(path, overwrite=overwrite) as workspace:
        workspace.claim(identity, custom_sweep=True)
        yield workspace
