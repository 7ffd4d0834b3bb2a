"""A run folder, and the rules for who may write it."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from jaxbil.devices import from_lead, require_same
from jaxbil.errors import InputError, StorageError
from jaxbil.files import read_json, write_json
from jaxbil.store import FORMAT_VERSION, check_version
from jaxbil.sweep.checkpoint import Snapshot, load_latest


class RunFolder:
    """The files of one run. `results.json` is written last, and marks the run as finished."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.checkpoints = self.path / "checkpoint"
        self.table = self.path / "runs.csv"
        self.analysis = self.path / "analysis.npz"
        self.figures = self.path / "figures"
        self.report = self.path / "report.html"
        self.results = self.path / "results.json"
        self.models = self.path / "models"
        self.claimed = self.names_its_data = False
        self._new_config: Mapping[str, Any] | None = None

    @property
    def finished(self) -> bool:
        return self._new_config is None and self.results.exists()

    @property
    def holds_run(self) -> bool:
        return self.config.is_file() and b'"format_version"' in self.config.read_bytes()

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise StorageError(f"{self.path} is not a run folder: it has no config.json. Check the path.")
        config = read_json(self.config)
        check_version(config, self.config)
        return {key: value for key, value in config.items() if key != "format_version"}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock when its process dies, however it dies."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise StorageError(
                f"Another process is writing {self.path}. Wait for it, or choose another folder with --out."
            ) from None
        except OSError as error:
            raise StorageError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from error
        try:
            yield
        finally:
            lock.release()

    @classmethod
    @contextlib.contextmanager
    def claim(
        cls, path: str | os.PathLike[str], config: Mapping[str, Any], *, overwrite: bool = False
    ) -> Iterator[Self]:
        """Lock a folder for the run that `config` identifies: a new one, or one that this run began.

        With `overwrite`, whichever run is there is removed once training is ready to start.
        """
        folder, config = cls(path), _as_json(config)
        folder.names_its_data = "data_fingerprint" in config
        require_same(
            {key: value for key, value in config.items() if _fingerprint_key(key) not in config}, "settings or data"
        )
        with contextlib.ExitStack() as stack:

            def take() -> bool:
                folder._refuse_foreign(config)
                stack.enter_context(folder.locked())
                is_new = overwrite or not folder.config.exists()
                if not is_new and (changes := _changes(folder.read_config(), config)):
                    raise StorageError(
                        f"{folder.path} holds a run with another config ({'; '.join(changes)}). "
                        "Choose another folder with --out, or replace that run with --overwrite."
                    )
                return is_new

            folder._new_config = config if from_lead(take) else None
            folder.claimed = True
            try:
                yield folder
            finally:
                folder.claimed = False

    def refuse_to_replace(self, inputs: Iterable[str]) -> None:
        """For a run that reads these paths, which may be the outputs of the run that it would replace."""
        doomed = self._outputs(self.read_config()) if self._new_config is not None and self.config.exists() else []
        for name in inputs:
            if any(Path(name).expanduser().resolve().is_relative_to(path.resolve()) for path in doomed):
                raise StorageError(
                    f"Replacing the run in {self.path} would delete {name}. Choose another folder with --out."
                )

    def latest(self) -> Snapshot | None:
        """The checkpoint to go on from."""
        return from_lead(lambda: load_latest(self.checkpoints)) if self._new_config is None else None

    def begin(self) -> None:
        """Make way for a new run. The engine calls this after the last check that could refuse the run."""
        self.claimed = False  # a second sweep would take this one's checkpoints for its own
        if (config := self._new_config) is not None:
            from_lead(lambda: self._start(config))
            self._new_config = None

    def _start(self, config: Mapping[str, Any]) -> None:
        for path in self._outputs(self.read_config()) if self.config.exists() else ():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        write_json(self.config, {"format_version": FORMAT_VERSION, **config})

    def _refuse_foreign(self, config: Mapping[str, Any]) -> None:
        ours = self._outputs(self.read_config()) if self.config.exists() else []
        if taken := [path.name for path in self._outputs(config) if path.exists() and path not in ours]:
            about = "holds" if ours else "is not a jaxbil run, yet it holds"
            raise StorageError(
                f"{self.path} {about} {', '.join(taken)}, which a run would replace. Choose another folder with --out."
            )

    def _outputs(self, config: Mapping[str, Any]) -> list[Path]:
        extras = [path for path in (self.models, self.path / "features.csv") if path.name in config.get("outputs", ())]
        # results.json first and the checkpoints next: an interrupted clearing never looks finished.
        return [self.results, self.checkpoints, self.table, self.analysis, self.report, self.figures, *extras]


def _as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return np.asarray(value).tolist() if hasattr(value, "__array__") else os.fspath(value)

    try:
        return json.loads(json.dumps(dict(config), default=plain, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"A run's config must be a dict of text, finite numbers, lists and dicts: {error}") from error


def _fingerprint_key(key: str) -> str:
    """The key that identifies the files named under `key`, however their path is spelt."""
    return {"dataset": "data", "model": "weights"}.get(key, key) + "_fingerprint"


def _changes(saved: Mapping[str, Any], wanted: Mapping[str, Any], prefix: str = "") -> list[str]:
    changes = []
    for key in {**saved, **wanted}:
        old, new = saved.get(key), wanted.get(key)
        same_files = saved.get(_fingerprint_key(key), 0) == wanted.get(_fingerprint_key(key))
        if isinstance(old, dict) and isinstance(new, dict):
            changes += _changes(old, new, f"{prefix}{key}.")
        # A switch that a later release added is off in the runs from before it.
        elif old != new and not (key not in saved and new is False) and not same_files:
            changes.append(f"{prefix}{key} is {json.dumps(old)} there and {json.dumps(new)} here")
    return changes
