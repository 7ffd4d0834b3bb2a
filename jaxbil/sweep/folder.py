"""A run folder, and the rules for who may write it."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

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
        self.claimed = False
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
        folder._refuse_foreign()
        with folder.locked():
            if overwrite or not folder.config.exists():
                folder._new_config = config
            elif changes := _changes(folder.read_config(), config):
                raise StorageError(
                    f"{folder.path} holds a run with another config ({'; '.join(changes)}). "
                    "Choose another folder with --out, or replace that run with --overwrite."
                )
            folder.claimed = True
            try:
                yield folder
            finally:
                folder.claimed = False

    def latest(self) -> Snapshot | None:
        """The checkpoint to go on from."""
        return load_latest(self.checkpoints) if self._new_config is None else None

    def begin(self) -> None:
        """Make way for a new run. The engine calls this after the last check that could refuse the run."""
        self.claimed = False  # a second sweep would take this one's checkpoints for its own
        if self._new_config is not None:
            self._clear()
            write_json(self.config, {"format_version": FORMAT_VERSION, **self._new_config})
            self._new_config = None

    def _refuse_foreign(self) -> None:
        if self.config.exists():
            self.read_config()
        elif taken := [path.name for path in self._outputs() if path.exists()]:
            raise StorageError(
                f"{self.path} is not a jaxbil run, yet it holds {', '.join(taken)}, which a run would "
                "replace. Choose another folder with --out."
            )

    def _outputs(self) -> list[Path]:
        # results.json first and the checkpoints next: an interrupted clearing never looks finished.
        return [self.results, self.checkpoints, self.table, self.analysis, self.report, self.figures]

    def _clear(self) -> None:
        for path in self._outputs():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def _as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return np.asarray(value).tolist() if hasattr(value, "__array__") else os.fspath(value)

    try:
        return json.loads(json.dumps(dict(config), default=plain, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"A run's config must be a dict of text, finite numbers, lists and dicts: {error}") from error


def _changes(saved: Mapping[str, Any], wanted: Mapping[str, Any], prefix: str = "") -> list[str]:
    changes = []
    # The fingerprint identifies the data, however its path is spelt.
    same_data = saved.get("data_fingerprint", 0) == wanted.get("data_fingerprint")
    for key in {**saved, **wanted}:
        old, new = saved.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            changes += _changes(old, new, f"{prefix}{key}.")
        elif old != new and not (key == "dataset" and same_data):
            changes.append(f"{prefix}{key} is {json.dumps(old)} there and {json.dumps(new)} here")
    return changes
