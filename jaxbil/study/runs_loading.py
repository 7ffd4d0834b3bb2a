"""`load_runs`."""

import os

from jaxbil.errors import StorageError
from jaxbil.storage.arrays import check_version
from jaxbil.storage.files import read_json
from jaxbil.storage.folder import RunFolder
from jaxbil.study import own_sweep
from jaxbil.study.runs import Runs

_RESULT_KEYS = {"experiment", "steps", "data", "model", "claims", "runs"}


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
    if config.own_sweep:
        if (finished := own_sweep.finished_members(folder)) is None:
            return None
        runs = Runs(folder.path, config.values, own_sweep.results_of(*finished))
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
