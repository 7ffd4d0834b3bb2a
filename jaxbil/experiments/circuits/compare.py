"""Several circuit runs side by side: models, SAE checkpoints, or corpora."""

import os
from collections.abc import Iterable, Mapping

import pandas as pd

from jaxbil.errors import InputError
from jaxbil.runs import Runs, load_runs

Place = Runs | str | os.PathLike[str]


def named_runs(runs: Iterable[Place] | Mapping[str, Place]) -> dict[str, Runs]:
    if isinstance(runs, Runs | str | os.PathLike):
        runs = [runs]
    given = runs if isinstance(runs, Mapping) else {str(r.path if isinstance(r, Runs) else r): r for r in runs}
    opened = {name: run if isinstance(run, Runs) else load_runs(run) for name, run in given.items()}
    for name, run in opened.items():
        if "thresholds" not in run.tables:
            raise InputError(
                f"{name} holds a {run.results['experiment']} run. Give runs of `jaxbil circuits` or language.py."
            )
    if not opened:
        raise InputError("Give at least one run to compare.")
    return opened


def compare_circuits(
    runs: Iterable[Place] | Mapping[str, Place], features: Iterable[int] | None = None
) -> pd.DataFrame:
    """The runs' threshold tables, or with `features` those features' rows, each under the name of its `run`.

    A feature's number means the same only with the same model and output SAE, so `features` needs that.
    """
    opened = named_runs(runs)
    if features is None:
        return pd.concat([run.tables["thresholds"].assign(run=name) for name, run in opened.items()], ignore_index=True)
    if len({tuple(run.analysis["site"]) for run in opened.values()}) > 1:
        raise InputError(
            "These runs differ in model, layer or output SAE, so their features do not match. Name no features."
        )
    wanted, count = list(features), len(next(iter(opened.values())).tables["features"])
    if unknown := [feature for feature in wanted if feature not in range(count)]:
        raise InputError(f"The output SAE has features 0 to {count - 1}; got {unknown[0]!r}.")
    rows = pd.concat(run.tables["features"].iloc[wanted].assign(run=name) for name, run in opened.items())
    return rows.sort_values("feature", kind="stable", ignore_index=True)
