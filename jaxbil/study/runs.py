"""Opening a finished run folder as `Runs`: its models, and what was measured on them."""

import dataclasses
import functools
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxbil.errors import InputError, StorageError, suggest
from jaxbil.runtime.resources import format_bytes
from jaxbil.storage import records
from jaxbil.storage.files import read_json
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.store import Arrays, check_version
from jaxbil.study import custom_sweep
from jaxbil.study.migration import upgraded
from jaxbil.study.models import EXTERNAL, StoredModel
from jaxbil.sweep.growth import CohortRecord, cohort_stage
from jaxbil.sweep.snapshot import Snapshot, from_checkpoint, merged

R = TypeVar("R")

_RESULT_KEYS = {"experiment", "steps", "data", "model", "claims", "runs"}
_MOST_INFLATION = 200_000_000  # bytes. jaxbil compresses nothing, so its archives unpack to their own size
_REMEASURE = "To compute it again, delete results.json and repeat the command, which reuses what the run has saved."


class Runs:
    """The models of one run and what was measured on them.

    The methods choose one model by the values in its row of `table`, as in `regime="full", seed=42`.

    Attributes:
        path: the run folder.
        config: the settings that made it.
        results: results.json, with versions, device, times, the data's fingerprint and the claims.
        table: a DataFrame with a row per model, as in runs.csv.
    """

    def __init__(self, path: Path, config: dict[str, Any], results: dict[str, Any]) -> None:
        self.path = path
        self.config = config
        self.results = upgraded(results)
        self.table = self.stored_table()
        self._folder = RunFolder(path)
        self._cohorts = [CohortRecord(**cohort) for cohort in self.results["cohorts"]]
        self._checksums_when_opened = self._checksums()

    def __len__(self) -> int:
        return len(self.results["runs"])

    def __repr__(self) -> str:
        return f"Runs({str(self.path)!r}, models={len(self)})"

    def model(self, /, **where: Any) -> Any:
        """That model. For a sweep of your own task, it is the dict of its weights."""
        index = self._find(where)
        stored = StoredModel(**self.results["models"][index])
        if stored.kind == EXTERNAL:
            raise InputError(f"{self.path} holds an analysis, not its model. Load {self.config['model']} itself.")
        if stored.folder is None:
            return stored.from_weights(self.snapshot.weights(index))
        if self.results["runs"][index].get("diverged"):
            raise InputError(f"The model with {where} diverged, so it was not saved. Choose another.")
        self._require_same_models()
        return stored.from_folder(self.path)

    def weights(self, /, **where: Any) -> Arrays:
        """That model's final weights, by name."""
        if self._cohorts:
            return self.snapshot.weights(self._find(where))
        return {name: np.asarray(array) for name, array in self.model(**where).weights().items()}

    def history(self, /, **where: Any) -> pd.DataFrame:
        """That model's training loss and test metrics, with a row per epoch from 1."""
        index = self._find(where)
        history = pd.DataFrame(self.snapshot.history(index) if self._cohorts else {})
        return history.set_axis(pd.RangeIndex(1, len(history) + 1, name="epoch"))

    def kept(self, /, **where: Any) -> Arrays:
        """That model's weights at each epoch in `Task.keep`, along the first axis. Empty if its task kept none."""
        index = self._find(where)
        return self.snapshot.kept(index) if self._cohorts else {}

    def kept_epochs(self, /, **where: Any) -> list[int]:
        """The epochs of the weights in `kept`."""
        index = self._find(where)
        return self.snapshot.kept_epochs(index) if self._cohorts else []

    @functools.cached_property
    def analysis(self) -> Arrays:
        """The arrays behind the figures; docs/runs.md lists them."""
        path = self._folder.analysis
        try:
            with zipfile.ZipFile(path) as index, np.load(path) as archive:
                size = sum(entry.file_size for entry in index.infolist())
                if size > path.stat().st_size + _MOST_INFLATION:
                    raise ValueError(f"it unpacks to {format_bytes(size)}, far more than its own size")
                arrays = dict(archive)
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise StorageError(f"Cannot read {path}: {error}. {_REMEASURE}") from error
        self._require_same_results()
        return arrays

    @functools.cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The study's further tables, by name; docs/runs.md lists them."""
        return records.tables_in(self.analysis)

    def record(self, kind: type[R]) -> R:
        """`analysis` as the typed result that the study returned."""
        try:
            return records.from_arrays(kind, self.analysis)
        except records.IncompleteRecord as missing:
            raise StorageError(f"{self._folder.analysis} is damaged: it lacks {missing}. {_REMEASURE}") from None
        except KeyError as missing:
            experiment = self.results["experiment"].replace("_", " ")
            raise InputError(
                f"{self.path} holds a run of another kind ({experiment}), with no {missing}. If the kind is right, "
                f"its {self._folder.analysis.name} is damaged. {_REMEASURE}"
            ) from None

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """The trained members, in the order of the stored table."""
        if not self._cohorts:
            raise InputError(f"The model in {self.path} was trained elsewhere, so it has no training curves.")
        self._require_same_models()
        # The recorded step only: an earlier checkpoint would pass off half-trained weights as the result.
        snapshots = [
            cohort_stage(self._folder.stages, number).read(cohort.step, from_checkpoint)
            for number, cohort in enumerate(self._cohorts)
        ]
        self._require_same_models()
        sweep = merged(snapshots, [cohort.places for cohort in self._cohorts])
        # A cohort that was stored before a setting existed lacks it, but its rows of the table have it.
        keys = max(sweep.members, key=len)
        rows = zip(sweep.members, self.results["runs"], strict=True)
        return dataclasses.replace(sweep, members=[{key: (row | one)[key] for key in keys} for one, row in rows])

    def stored_table(self) -> pd.DataFrame:
        """A fresh copy of `table`, which the caller may have sorted or filtered."""
        rows = self.results["runs"]
        return pd.DataFrame([{key: np.nan if cell is None else cell for key, cell in row.items()} for row in rows])

    def _checksums(self) -> list[int | None]:
        stages = self._folder.stages
        return [cohort_stage(stages, number).checksum(cohort.step) for number, cohort in enumerate(self._cohorts)]

    # Files are read on first use, by when the folder may hold another run.
    def _require_same_results(self) -> None:
        if not self._folder.results.exists() or upgraded(read_json(self._folder.results)) != self.results:
            raise self._replaced()

    def _require_same_models(self) -> None:
        """A run that has grown since it was opened still has these."""
        self._folder.require_stages()
        if not self._cohorts:
            self._require_same_results()
        elif self._checksums() != self._checksums_when_opened:
            raise self._replaced()

    def _replaced(self) -> StorageError:
        return StorageError(f"The run in {self.path} was replaced or grew after it was opened. Call load_runs again.")

    def _find(self, where: dict[str, Any]) -> int:
        rows = self.stored_table()
        for column, value in where.items():
            if column not in rows:
                raise InputError(f"The table has no column {column!r}. {suggest(column, rows.columns)}")
            options = rows[column].unique().tolist()
            if not np.isscalar(value) or value not in options:
                raise InputError(f"No model has {column}={value!r}. Choose from: {options}.")
            rows = rows[rows[column] == value]
        if len(rows) > 1:
            columns = self.snapshot.members[0] if self._cohorts else rows.columns[:1]
            open_keys = [column for column in columns if rows[column].nunique() > 1]
            keys = ", ".join(open_keys) or "a measure in the table"
            remedy = f"Narrow it down by {keys}; for `jaxbil export`, with --where KEY=VALUE."
            raise InputError(f"{len(rows)} models match {where or 'when none is chosen'}. {remedy}")
        return int(rows.index[0])


def load_runs(path: str | os.PathLike[str]) -> Runs:
    """Open a finished run folder: a study's, or that of your own sweep."""
    runs = finished_runs(path)
    if runs is None:
        raise StorageError(f"The run in {path} has not finished. Wait for it, or repeat its command to resume it.")
    return runs


def finished_runs(path: str | os.PathLike[str]) -> Runs | None:
    """None if the run has not finished."""
    folder = RunFolder(RunFolder(path).path.absolute())
    config = folder.read_config()
    if folder.is_being_replaced:
        return None
    if config.custom_sweep:
        if (finished := custom_sweep.finished_members(folder)) is None:
            return None
        runs = Runs(folder.path, config.values, custom_sweep.results_of(*finished))
        runs.snapshot = finished[0]
        runs.analysis = {}
        return runs
    if not folder.results.exists():
        return None
    results = read_json(folder.results)
    check_version(results, folder.results)
    needed = _RESULT_KEYS if results["format_version"] == 1 else {*_RESULT_KEYS, "cohorts", "models"}
    if missing := sorted(needed - results.keys()):
        raise StorageError(f"{folder.results} lacks {', '.join(missing)}. Delete it and repeat the training command.")
    try:
        return Runs(folder.path, config.values, results)
    except (KeyError, TypeError) as error:
        raise StorageError(
            f"{folder.results} is damaged ({error}). Delete it and repeat the training command."
        ) from error


def require_runs(runs: object) -> None:
    if not isinstance(runs, Runs):
        raise InputError(f"Expected a Runs; got {type(runs).__name__}. Pass load_runs(folder).")
