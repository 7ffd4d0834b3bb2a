"""The measurements of a whole sweep. Its tables are indexed by the net's place in it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.boolean.net import BooleanNet
from jaxbil.boolean.net_oracle import Oracle
from jaxbil.boolean.study import task
from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.boolean.study.measure import Row, answers, code_measures, measure
from jaxbil.boolean.study.problems import TEST_EXAMPLES
from jaxbil.boolean.study.problems_data import SampledData, unpacked
from jaxbil.boolean.study.topics import TOPICS
from jaxbil.errors import InputError
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Member


def net_table(config: BooleanConfig, trained: Trained, data: SampledData, progress: bool) -> pd.DataFrame:
    """A row per net. That of a diverged net has only its settings."""
    indices = range(len(trained.members))
    if all(map(trained.diverged, indices)):
        raise InputError("Every net diverged. Lower learning_rate, and pass --overwrite.")
    with threadpool_limits(1, "blas"):
        rows = in_threads(lambda index: _net_row(config, trained, data, index), indices, cpu_cores())
        return pd.DataFrame(list(tqdm(rows, "Measuring", len(indices), unit="net", disable=not progress)))


def emergence_table(config: BooleanConfig, trained: Trained, data: SampledData) -> pd.DataFrame | None:
    """A row for each kept copy of each finished net with one ReLU layer, or None if there is no such copy."""
    if not config.track_emergence:
        return None
    courses = [
        _course(config, trained, data, index)
        for index, member in enumerate(trained.members)
        if member["model"] == "relu" and not trained.diverged(index)
    ]
    return pd.concat(courses) if courses else None


def untrained_table(config: BooleanConfig, trained: Trained, data: SampledData) -> pd.DataFrame | None:
    """The control of the claims: for each net, the measures of one drawn as it was before training."""
    if config.formula is not None or not TOPICS[config.topic].checks:
        return None
    rows = []
    for index, member in enumerate(trained.members):
        shape = [member[key] for key in ("model", "inputs", "hidden", "outputs")]
        weights = task.initial_weights(config, jax.random.key(member["seed"]), *shape)
        rows.append(_measured({**member, "embedding": "identity"}, weights, data, index, recover=False))
    return pd.DataFrame(rows)


def _net_row(config: BooleanConfig, trained: Trained, data: SampledData, index: int) -> Row:
    member = trained.members[index]
    if trained.diverged(index):
        return {**member, "diverged": True}
    recover = TOPICS[config.topic].recovers or config.formula is not None
    row = _measured(member, trained.weights(index), data, index, recover)
    return {**member, "diverged": False, **row, "epochs": trained.epochs(index) / task.parts_per_epoch(config)}


def _measured(member: Member, weights: Mapping[str, Any], data: SampledData, index: int, recover: bool) -> Row:
    model = task.build(member["model"], weights)
    row = measure(model, data.problems[index], member, recover)
    x, y = unpacked(data.splits[index]["train"], member["inputs"], member["outputs"])
    row["train_error"] = (answers(model, x) != y).any(1).mean()
    return {key: value.item() if isinstance(value, np.ndarray | np.generic) else value for key, value in row.items()}


def _course(config: BooleanConfig, trained: Trained, data: SampledData, index: int) -> pd.DataFrame:
    problem = data.problems[index]
    x, y = problem.draw("test", TEST_EXAMPLES)
    kept = trained.kept(index)
    rows = []
    for place, part in enumerate(task.kept_parts(config)):
        weights = {name: copies[place] for name, copies in kept.items()}
        net = Oracle(BooleanNet(weights), 0)
        row = {
            "seed": trained.members[index]["seed"],
            "epoch": part / task.parts_per_epoch(config),
            "error": np.mean(net(x) != y[:, 0]),
        }
        row |= {name: float(value) for name, value in code_measures(net, problem.formulas[0]).items()}
        rows.append(row)
    return pd.DataFrame(rows, index=[index] * len(rows))
