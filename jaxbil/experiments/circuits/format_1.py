"""A run of format 1 keeps some long results only in its finished files. Saved as stages, they can be reused."""

import contextlib
import dataclasses
import functools

import pandas as pd

from jaxbil.analysis.circuits.faithfulness import Faithfulness
from jaxbil.errors import StorageError
from jaxbil.experiments.circuits.measure import FAITHFULNESS_STAGE, FEATURES_STAGE, FeatureTable
from jaxbil.runs import Runs, load_runs
from jaxbil.workspace.stage import Stage
from jaxbil.workspace.writer import Workspace


def earlier_run(workspace: Workspace) -> Runs | None:
    """The finished run that this one extends, if it is of format 1 and can be read."""
    if workspace.begun:
        with contextlib.suppress(StorageError):  # unfinished or damaged, so its numbers are computed again
            runs = load_runs(workspace.path)
            if runs.results["format_version"] == 1 and runs.tables:
                return runs
    return None


def adopt_stages(workspace: Workspace) -> None:
    """Of a run of `jaxbil circuits`."""
    if (runs := earlier_run(workspace)) is not None:
        adopt_checks(runs.table.iloc[0], workspace.stages)
        adopt_features(runs, workspace.stages)


def adopt_checks(row: pd.Series, stages: Stage) -> None:
    values = [float(row[field.name]) for field in dataclasses.fields(Faithfulness)]
    (stages / FAITHFULNESS_STAGE).once(Faithfulness, functools.partial(Faithfulness, *values))


def adopt_features(runs: Runs, stages: Stage) -> None:
    (stages / FEATURES_STAGE).once(FeatureTable, lambda: runs.record(FeatureTable))
