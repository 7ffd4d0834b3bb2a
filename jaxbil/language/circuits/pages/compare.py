"""Several circuit runs side by side: models, SAE checkpoints, or corpora."""

import os
from collections.abc import Iterable, Mapping

import pandas as pd

from jaxbil.errors import InputError
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.study.runs import Runs
from jaxbil.study.runs_loading import load_runs

Place = Runs | str | os.PathLike[str]

_EARLIER = " (earlier rules)"


def named_runs(runs: Iterable[Place] | Mapping[str, Place]) -> dict[str, Runs]:
    if isinstance(runs, Runs | str | os.PathLike):
        runs = [runs]
    if not isinstance(runs, Mapping):
        runs = {str(run.path if isinstance(run, Runs) else run): run for run in runs}
    opened = {name: run if isinstance(run, Runs) else load_runs(run) for name, run in runs.items()}
    for name, run in opened.items():
        if run.results["experiment"] not in ("circuits", "language"):
            raise InputError(
                f"{name} holds a {run.results['experiment']} run. Give runs of `jaxbil circuits` or language.py."
            )
    if not opened:
        raise InputError("Give at least one run to compare.")
    is_earlier = {name: "census" not in run.results["data"] for name, run in opened.items()}
    if all(is_earlier.values()):
        return opened
    # Such a run counted outlying tokens and repeats, so it must not pass for one of the others.
    return {name.removesuffix(_EARLIER) + _EARLIER if is_earlier[name] else name: run for name, run in opened.items()}


def compare_circuits(
    runs: Iterable[Place] | Mapping[str, Place], features: Iterable[int] | None = None
) -> pd.DataFrame:
    """The runs' threshold tables, or with `features` those features' rows, each under the name of its `run`.

    A feature's number means the same only with the same model and output SAE, so `features` needs that.
    """
    analyses = {name: run.record(CircuitAnalysis) for name, run in named_runs(runs).items()}
    if features is None:
        tables = [analysis.thresholds.assign(run=name) for name, analysis in analyses.items()]
        return pd.concat(tables, ignore_index=True)
    if len({tuple(analysis.site) for analysis in analyses.values()}) > 1:
        raise InputError(
            "These runs differ in model, layer or outputs, so their features do not match. Name no features."
        )
    wanted = list(features)
    count = len(next(iter(analyses.values())).features)
    if unknown := [feature for feature in wanted if feature not in range(count)]:
        raise InputError(f"The outputs are features 0 to {count - 1}; got {unknown[0]!r}.")
    tables = [analysis.features.iloc[wanted].assign(run=name) for name, analysis in analyses.items()]
    return pd.concat(tables).sort_values("feature", kind="stable", ignore_index=True)
