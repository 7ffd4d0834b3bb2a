"""A finished run, opened for analysis."""

import functools
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxbil.convert.transformer import load_transformer
from jaxbil.errors import InputError, StorageError, suggest
from jaxbil.files import read_json
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.models.boolean_net import BooleanNet
from jaxbil.models.cp import CPModel
from jaxbil.store import check_version
from jaxbil.sweep import checkpoint
from jaxbil.sweep.folder import RunFolder

T = TypeVar("T")

_RESULT_KEYS = {"experiment", "steps", "data", "model", "claims", "runs"}
_MODELS: dict[str, Callable[..., Any]] = {
    "bilinear_mlp": BilinearMLP.from_weights,
    "cp": lambda weights: (CPModel if "left" in weights else BilinearMLP).from_weights(weights),  # with its baselines
    "boolean": lambda weights: BooleanNet(weights) if "w1" in weights else BilinearMLP.from_weights(weights),
}


class Runs:
    """The models of one sweep and what was measured on them.

    Attributes:
        path: the run folder.
        config: the settings that made it.
        results: results.json, with versions, device, times, the data's fingerprint and the claims.
        table: a DataFrame with a row per model, as in runs.csv.
    """

    def __init__(self, path: Path, config: dict[str, Any], results: dict[str, Any]) -> None:
        self.path, self.config, self.results = path, config, results
        self.table = self._table()

    def __len__(self) -> int:
        return len(self.results["runs"])

    def __repr__(self) -> str:
        return f"Runs({str(self.path)!r}, models={len(self)})"

    def model(self, **where: Any) -> Any:
        """The one model whose row in `table` has these values, such as `regime="full", seed=42`."""
        index = self._find(where)
        options = dict(self.results["model"])
        kind = options.pop("kind")
        if kind == "external":
            raise InputError(f"{self.path} holds an analysis, not its model. Load {self.config['model']} itself.")
        if kind == "transformer":
            seed = self._snapshot.members[index]["seed"]
            return load_transformer(RunFolder(self.path).models / f"seed-{seed}" / "transformer")
        if kind not in _MODELS:
            raise StorageError(f"{self.path} holds a {kind!r} model, which this jaxbil lacks. Upgrade jaxbil.")
        return _MODELS[kind](self._snapshot.weights(index), **options)

    def history(self, **where: Any) -> pd.DataFrame:
        """That model's training loss and test metrics, with a row per epoch from 1."""
        history = pd.DataFrame(self._snapshot.history(self._find(where)))
        return history.set_axis(pd.RangeIndex(1, len(history) + 1, name="epoch"))

    @functools.cached_property
    def analysis(self) -> dict[str, np.ndarray]:
        """The arrays behind the figures; docs/formats.md lists them."""
        path = RunFolder(self.path).analysis
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return self._if_still_ours(dict(arrays))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise StorageError(
                f"Cannot read {path}: {error}. To compute it again, delete results.json and repeat the "
                "training command, which reuses the trained weights."
            ) from error

    @functools.cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The study's further tables, by name; docs/formats.md lists them."""
        columns: dict[str, dict[str, np.ndarray]] = {}
        for key, values in self.analysis.items():
            if key.startswith("table/"):
                _, name, column = key.split("/", 2)
                columns.setdefault(name, {})[column] = values
        return {name: pd.DataFrame(table) for name, table in columns.items()}

    @functools.cached_property
    def _snapshot(self) -> checkpoint.Snapshot:
        # The last step only: an earlier checkpoint would pass off half-trained weights as the result.
        self._if_still_ours(None)
        return self._if_still_ours(checkpoint.load(RunFolder(self.path).checkpoints / str(self.results["steps"])))

    def _if_still_ours(self, loaded: T) -> T:
        """Files are read on first use, by when the folder may hold another run."""
        folder = RunFolder(self.path)
        if not folder.finished or read_json(folder.results) != self.results:
            raise StorageError(f"The run in {self.path} was replaced after it was opened. Call load_runs again.")
        return loaded

    def _table(self) -> pd.DataFrame:
        rows = self.results["runs"]
        return pd.DataFrame([{key: np.nan if v is None else v for key, v in row.items()} for row in rows])

    def _find(self, where: dict[str, Any]) -> int:
        table = self._table()  # not self.table, which the caller may have sorted or filtered
        rows = table
        for column, value in where.items():
            if column not in table:
                raise InputError(f"The table has no column {column!r}. {suggest(column, table.columns)}")
            options = rows[column].unique().tolist()
            if not np.isscalar(value) or value not in options:
                raise InputError(f"No model has {column}={value!r}. Choose from: {options}.")
            rows = rows[rows[column] == value]
        if len(rows) > 1:
            open_keys = [column for column in self._snapshot.members[0] if rows[column].nunique() > 1]
            raise InputError(f"{len(rows)} models match {where}. Narrow it down by {', '.join(open_keys)}.")
        return int(rows.index[0])


def table_arrays(tables: dict[str, pd.DataFrame]) -> dict[str, np.ndarray]:
    """The arrays from which `Runs.tables` rebuilds these tables."""
    return {
        f"table/{name}/{column}": values.to_numpy(None if pd.api.types.is_numeric_dtype(values) else str)
        for name, table in tables.items()
        for column, values in table.items()
    }


def load_runs(path: str | os.PathLike[str]) -> Runs:
    """Open a finished run folder. Weights are read when the first model is asked for."""
    folder = RunFolder(Path(path).expanduser().absolute())
    config = folder.read_config()
    if "experiment" not in config:
        raise StorageError(f"{path} holds a sweep of your own task. Repeat its sweep.train call to get the weights.")
    if not folder.finished:
        raise StorageError(f"The run in {path} has not finished. Wait for it, or repeat its command to resume it.")
    results = read_json(folder.results)
    check_version(results, folder.results)
    if missing := sorted(_RESULT_KEYS - results.keys()):
        raise StorageError(f"{folder.results} lacks {', '.join(missing)}. Delete it and repeat the training command.")
    return Runs(folder.path, config, results)
