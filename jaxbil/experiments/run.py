"""From a config to a finished run folder."""

import importlib
import io
import logging
import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from types import ModuleType
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxbil import sweep
from jaxbil.errors import ConfigError, StorageError
from jaxbil.experiments.classifier.config import ClassifierConfig
from jaxbil.experiments.classifier.study import ClassifierStudy
from jaxbil.experiments.config import Settings
from jaxbil.experiments.study import Study
from jaxbil.experiments.vision.config import VisionConfig
from jaxbil.experiments.vision.study import VisionStudy
from jaxbil.files import write_atomically, write_csv, write_json
from jaxbil.runs import Runs, load_runs
from jaxbil.store import FORMAT_VERSION
from jaxbil.sweep.folder import RunFolder

_log = logging.getLogger(__name__)

# By stored name, which is also the name of the study's package.
_STUDIES: dict[str, tuple[type[Settings], Callable[[Any], Study]]] = {
    "vision": (VisionConfig, VisionStudy),
    "classifier": (ClassifierConfig, ClassifierStudy),
}
_LIBRARIES = ("jaxbil", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def run_experiment(
    config: Settings,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Runs:
    """Train, measure and report into the folder `out`.

    An interrupted run of the same config resumes, and a finished one is opened as it is.
    A run of another config is refused unless `overwrite` is set.
    """
    started = time.perf_counter()
    name = next((name for name, (kind, _) in _STUDIES.items() if isinstance(config, kind)), None)
    if name is None:
        raise ConfigError(f"Expected a config, such as load_config('vision.py'); got {type(config).__name__}.")
    config = config.replace()  # validates again, in case a nested value was edited in place
    study = _STUDIES[name][1](config)
    identity = {
        "experiment": name,
        **config.model_dump(),
        **study.fingerprints,
    }

    with RunFolder.claim(out, identity, overwrite=overwrite) as folder:
        if folder.finished:
            _log.info("%s is already finished and stays as it is. To train again, pass --overwrite.", out)
            if not folder.report.exists():
                _write_views(folder, load_runs(out))
            return load_runs(out)
        trained = study.train(folder, memory_budget, progress)
        findings = study.measure(trained, progress)
        finite = findings.table.replace([np.inf, -np.inf], np.nan)
        results = {
            "format_version": FORMAT_VERSION,
            "experiment": name,
            **_provenance(trained, time.perf_counter() - started),
            "data": study.data_record,
            "model": study.model_record,
            "claims": [claim.record() for claim in findings.claims],
            "runs": finite.astype(object).where(finite.notna(), None).to_dict("records"),
        }
        _write_arrays(folder, findings.arrays)
        runs = Runs(folder.path, folder.read_config(), results)
        runs.analysis = findings.arrays
        _write_views(folder, runs)
        write_json(folder.results, results)
    return load_runs(out)


def rebuild_report(path: str | os.PathLike[str]) -> Runs:
    """Write runs.csv, the figures and the page again from the saved numbers."""
    load_runs(path)  # refuses what is no finished run, before the lock would create a folder
    folder = RunFolder(path)
    with folder.locked():
        runs = load_runs(path)
        _write_views(folder, runs)
    return runs


def summary(runs: Runs) -> pd.DataFrame:
    """The run's main figures as a small table of text."""
    return _page_module(runs).summary(runs)


def _page_module(runs: Runs) -> ModuleType:
    if runs.results["experiment"] not in _STUDIES:
        raise StorageError(f"{runs.path} holds a {runs.results['experiment']!r} run, which needs a newer jaxbil.")
    # Imported late, because `import jaxbil` must not load matplotlib.
    return importlib.import_module(f"jaxbil.experiments.{runs.results['experiment']}.page")


def _provenance(trained: sweep.Trained, seconds: float) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        "device": jax.local_devices()[0].device_kind,
        "devices": 1,
        "steps": trained.step,
        "resumed_from_step": trained.resumed_from_step,
        "wall_seconds": round(seconds + trained.resumed_from_seconds, 2),
        "train_seconds": round(trained.seconds, 2),
        "compile_seconds": round(trained.compile_seconds, 2),
    }


def _write_arrays(folder: RunFolder, arrays: dict[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    write_atomically(folder.analysis, buffer.getvalue())


def _write_views(folder: RunFolder, runs: Runs) -> None:
    from jaxbil.report.html import write_report

    page = _page_module(runs).make_page(runs)
    write_csv(folder.table, runs.table)
    write_report(page, folder.report, folder.figures)
