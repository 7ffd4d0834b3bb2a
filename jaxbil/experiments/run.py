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

from jaxbil import devices, sweep
from jaxbil.data.loading import Data, load_dataset
from jaxbil.errors import ConfigError, StorageError
from jaxbil.experiments.boolean.config import BooleanConfig
from jaxbil.experiments.boolean.study import BooleanStudy
from jaxbil.experiments.challenge.config import ChallengeConfig
from jaxbil.experiments.challenge.study import ChallengeStudy
from jaxbil.experiments.circuits.config import CircuitsConfig
from jaxbil.experiments.circuits.study import CircuitsStudy
from jaxbil.experiments.classifier.config import ClassifierConfig
from jaxbil.experiments.classifier.study import ClassifierStudy
from jaxbil.experiments.config import Settings
from jaxbil.experiments.cp.config import CPConfig
from jaxbil.experiments.cp.study import CPStudy
from jaxbil.experiments.images.config import ImageSettings
from jaxbil.experiments.language.config import LanguageConfig
from jaxbil.experiments.language.study import LanguageStudy
from jaxbil.experiments.masks.config import MaskConfig
from jaxbil.experiments.masks.study import MaskStudy
from jaxbil.experiments.noise.config import NoiseConfig
from jaxbil.experiments.noise.study import NoiseStudy
from jaxbil.experiments.sizes.config import SizeConfig
from jaxbil.experiments.sizes.study import SizeStudy
from jaxbil.experiments.study import Findings, Study
from jaxbil.experiments.transfer.config import TransferConfig
from jaxbil.experiments.transfer.study import TransferStudy
from jaxbil.experiments.vision.config import VisionConfig
from jaxbil.experiments.vision.study import VisionStudy
from jaxbil.files import write_atomically, write_csv, write_json
from jaxbil.runs import Runs, load_runs, table_arrays
from jaxbil.store import FORMAT_VERSION
from jaxbil.sweep.folder import RunFolder

_log = logging.getLogger(__name__)

# By stored name, which is also the name of the study's package.
_STUDIES: dict[str, tuple[type[Settings], Callable[..., Study]]] = {
    "vision": (VisionConfig, VisionStudy),
    "noise": (NoiseConfig, NoiseStudy),
    "sizes": (SizeConfig, SizeStudy),
    "challenge": (ChallengeConfig, ChallengeStudy),
    "masks": (MaskConfig, MaskStudy),
    "transfer": (TransferConfig, TransferStudy),
    "cp": (CPConfig, CPStudy),
    "boolean": (BooleanConfig, BooleanStudy),
    "classifier": (ClassifierConfig, ClassifierStudy),
    "circuits": (CircuitsConfig, CircuitsStudy),
    "language": (LanguageConfig, LanguageStudy),
}
_LIBRARIES = ("jaxbil", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def run_experiment(
    config: Settings,
    out: str | os.PathLike[str],
    *,
    data: Data | None = None,
    overwrite: bool = False,
    memory_budget: float | None = None,
    progress: bool = True,
) -> Any:
    """Train, measure and report into the folder `out`, and return the `Runs`.

    An interrupted run of the same config resumes, and a finished one is opened as it is.
    A run of another config is refused unless `overwrite` is set. For an image study, `data` replaces the config's
    data set by anything that `load_dataset` takes or returns. On several hosts, all but the first return None.
    """
    started = time.perf_counter()
    names = {kind: name for name, (kind, _) in _STUDIES.items()}
    name = next((names[kind] for kind in type(config).__mro__ if kind in names), None)
    if name is None:
        raise ConfigError(f"Expected a config, such as load_config('vision.py'); got {type(config).__name__}.")
    config = config.replace()  # validates again, in case a nested value was edited in place
    if isinstance(config, ImageSettings):
        loaded = load_dataset(
            config.dataset if data is None else data, label=config.label, image_size=config.image_size
        )
        config = config.replace(dataset=loaded.name)
        study = _STUDIES[name][1](config, loaded)
    elif data is None:
        study = _STUDIES[name][1](config)
    else:
        raise ConfigError(f"`data` is for the image studies. A {name} run takes its data from its config.")
    identity = {"experiment": name, **config.model_dump(), **study.identity}

    with RunFolder.claim(out, identity, overwrite=overwrite) as folder:
        finished = devices.from_lead(lambda: folder.finished)
        trained = None if finished else study.train(folder, memory_budget, progress)
        if not devices.is_lead():
            return None
        if trained is not None:
            with devices.alone():
                findings = study.measure(trained, progress)
            record = {"experiment": name, **_provenance(trained, time.perf_counter() - started)}
            _finish(folder, {**record, "data": study.data_record, "model": study.model_record}, findings)
        else:
            _log.info("%s is already finished and stays as it is. To run it again, pass --overwrite.", out)
            if not folder.report.exists():
                _write_views(folder, load_runs(out))
    return load_runs(out)


def _finish(folder: RunFolder, record: dict[str, Any], findings: Findings) -> None:
    finite = findings.table.replace([np.inf, -np.inf], np.nan)
    results = {
        "format_version": FORMAT_VERSION,
        **record,
        "claims": [claim.record() for claim in findings.claims],
        "runs": finite.astype(object).where(finite.notna(), None).to_dict("records"),
    }
    runs = Runs(folder.path, folder.read_config(), results)
    runs.analysis = {**findings.arrays, **table_arrays(findings.tables)}
    _write_arrays(folder, runs.analysis)
    _write_views(folder, runs)
    write_json(folder.results, results)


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
        "devices": trained.devices,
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
    if "features.csv" in runs.config.get("outputs", ()):
        write_csv(folder.path / "features.csv", runs.tables["features"])
    write_report(page, folder.report, folder.figures)
