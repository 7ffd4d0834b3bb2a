"""From a config to a finished run folder."""

import contextlib
import dataclasses
import inspect
import logging
import math
import os
import time
from typing import Any

import numpy as np

from jaxbil.errors import ConfigError
from jaxbil.runtime import hosts
from jaxbil.runtime.interrupts import interruptible
from jaxbil.runtime.resources import machine_record
from jaxbil.storage import records
from jaxbil.storage.workspace import Workspace
from jaxbil.study.config import Settings
from jaxbil.study.registry import run_function, study_of
from jaxbil.study.runs import load_runs
from jaxbil.study.steps import Findings, NothingToDo
from jaxbil.study.views import write_views

_log = logging.getLogger(__name__)

_MOST_COMBINATIONS = 100_000


@interruptible()
def run_experiment(
    config: Settings,
    out: str | os.PathLike[str],
    *,
    data: Any = None,
    overwrite: bool = False,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Any:
    """Train, measure and report into the folder `out`, and return the `Runs`.

    An interrupted run of the same config resumes, and a finished one is opened as it is. With more seeds, regimes
    or grid values, only the new models are trained. Any other change is refused unless `overwrite` is set,
    which replaces the folder's run once the new one has finished.

    For an image study, `data` replaces the config's data set by anything that `load_dataset` takes or returns.
    On several hosts, all but the one that writes the folder return None.
    """
    started = time.perf_counter()
    study = study_of(config)
    config = config.replace()  # validates again, in case a nested value was edited in place
    config.refuse_idle_keys()
    _refuse_huge_grid(config)
    run_study = run_function(study)
    given = {} if data is None else {"data": data}
    if given and "data" not in inspect.signature(run_study).parameters:
        raise ConfigError(f"`data` is for the image studies. A {study} run takes its data from its config.")

    with Workspace(out, overwrite=overwrite, memory_budget=memory_budget, progress=progress) as workspace:
        is_lead = hosts.is_lead()
        with contextlib.suppress(NothingToDo):
            findings = run_study(config, workspace, **given)
            results = _results(study, findings, time.perf_counter() - started)
            workspace.finish(results, records.to_arrays(findings.record))
        if not is_lead:
            return None
        stays = workspace.finished and not workspace.replaces
        if stays:
            _log.info("%s is already finished and stays as it is. To run it again, pass --overwrite.", out)
        if not workspace.folder.report.exists():
            write_views(load_runs(workspace.path))
        if not stays:
            with hosts.alone():
                workspace.publish()
        return load_runs(out)


def _refuse_huge_grid(config: Settings) -> None:
    """Before the study lists its members."""
    sizes = {key: size for key, size in config.axis_sizes().items() if size > 1}
    if (combinations := math.prod(sizes.values())) > _MOST_COMBINATIONS:
        raise ConfigError(
            f"The values of {', '.join(sizes)} make {combinations:,} combinations, and a run has at most "
            f"{_MOST_COMBINATIONS:,}. Give fewer, or split them over several runs."
        )


def _results(study: str, findings: Findings, seconds: float) -> dict[str, Any]:
    work = findings.work
    table = findings.table.replace([np.inf, -np.inf], np.nan)
    return {
        "experiment": study,
        **machine_record(work.devices),
        **work.machine,
        "products": list(work.products),
        "steps": work.steps,
        "resumed_from_step": work.resumed_from_step,
        "wall_seconds": round(seconds + work.earlier_seconds, 2),
        "train_seconds": round(work.train_seconds, 2),
        "compile_seconds": round(work.compile_seconds, 2),
        "data": findings.data_facts,
        "model": findings.model_facts,
        "claims": [claim.record() for claim in findings.claims],
        "runs": table.astype(object).where(table.notna(), None).to_dict("records"),
        "cohorts": [dataclasses.asdict(cohort) for cohort in work.cohorts],
        "models": [dataclasses.asdict(model) for model in findings.models],
    }
